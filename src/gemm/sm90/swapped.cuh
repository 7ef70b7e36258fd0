/* What the tilings with swapped operands share. Each consumer warpgroup has a piece of b
 * as wgmma's M side, and the tile's 16 to 128 rows of a are its N side. Where tiles are too few,
 * the CTAs of a cluster split K, and combine their partials in rank order. */
#ifndef FM_GEMM_SM90_SWAPPED_CUH
#define FM_GEMM_SM90_SWAPPED_CUH

#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/scales.cuh"

namespace fm_gemm_on_sm90 {

/* In fp32, at a time. */
template <int ROWS> constexpr int STAGED_ROWS = ROWS < 64 ? ROWS : 64;

/* Self::multiply_stage adds a stage to the accumulators. */
template <class Self, fm_format A, fm_format B, int ROWS, int CONSUMERS, int BLOCKS, class Scales>
struct swapped : tiling<A, B, ROWS, CONSUMERS * PIECE, BLOCKS, CONSUMERS,
                        STAGED_ROWS<ROWS> * WARP_ROWS * sizeof(float), Scales> {
  using shared_layout = typename swapped::tiling::shared_layout;
  using state = consumer_state<swapped::STAGES>;
  static constexpr int EIGHTS = STAGED_ROWS<ROWS> / 8;
  using accumulators = float[ROWS / 2];
  static constexpr bool CAN_PAIR = false, CAN_SPLIT = true;

  /* In the tile, the first of this lane's two rows of b, 8 apart. */
  FM_DEVICE int column_of(int warp) { return warp * WARP_ROWS + fm_lane() / 4; }

  FM_DEVICE float2 scales_of_rows(const float *of_rows, int eight) {
    return *(const float2 *)&of_rows[8 * eight + fm_lane() % 4 * 2];
  }

  /* ALIKE promises that the two columns have one scale. */
  template <bool ALIKE = false>
  FM_DEVICE void promote(accumulators &acc, const accumulators &partial, const float *of_rows,
                         const float (&of_columns)[2]) {
#pragma unroll
    for (int i = 0; i < ROWS / 2; i += 4) {
      const float2 pair = scales_of_rows(of_rows, i / 4);
#pragma unroll
      for (int j = 0; j < 4; j++)
        acc[i + j] = fmaf(partial[i + j], (j % 2 ? pair.y : pair.x) * of_columns[ALIKE ? 0 : j / 2],
                          acc[i + j]);
    }
  }

  FM_DEVICE void mainloop(const call &c, accumulators &acc, shared_layout &shared, state &at,
                          const tile &, int warp) {
#pragma unroll
    for (float &sum : acc)
      sum = 0;
#pragma unroll 1
    for (int step = c.plan.own_steps(); step > 0; step--) {
      const int stage = at.pipeline.stage;
      at.pipeline.advance();
      const bool next_landed = shared.full[at.pipeline.stage].test(at.pipeline.parity);
      Self::multiply_stage(c, acc, shared, stage, warp);
      shared.empty[stage].arrive();
      if (!next_landed)
        shared.full[at.pipeline.stage].wait(at.pipeline.parity);
    }
  }

  /* Replaces every SPLITS-th of a lane's vectors with the sum of the cluster's partials. */
  template <int SPLITS> FM_DEVICE void combine_split_k(float4 *vectors, int first) {
    constexpr int ROUNDS = (EIGHTS + SPLITS - 1) / SPLITS;
    float4 partials[ROUNDS][SPLITS];
#pragma unroll
    for (int i = 0; i < ROUNDS * SPLITS; i++)
      partials[i / SPLITS][i % SPLITS] = fm_load_from_cta(
          vectors[min(first + i / SPLITS * SPLITS, EIGHTS - 1) * FM_WARP_SIZE], i % SPLITS);
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      float4 sum = partials[round][0];
#pragma unroll
      for (int rank = 1; rank < SPLITS; rank++) {
        const float4 &partial = partials[round][rank];
        sum = {sum.x + partial.x, sum.y + partial.y, sum.z + partial.z, sum.w + partial.w};
      }
      if (first + round * SPLITS < EIGHTS)
        vectors[(first + round * SPLITS) * FM_WARP_SIZE] = sum;
    }
  }

  /* Transposes the accumulators in shared memory, so that a lane has four columns of one row in
   * every eight. Under split-K the cluster's CTAs share out those rows. Such a cluster has only one
   * tile, so its producers have exited. */
  FM_DEVICE void store_vectors(const call &c, const accumulators &acc, shared_layout &shared,
                               const tile &t, int warp, int first_row) {
    const int lane = fm_lane();
    const int splits = c.plan.splits;
    float *staging = (float *)shared.staging[warp];
    if (first_row && splits > 1) /* the others have read the rows before */
      fm_cluster_sync();
    fm_warp_sync();
#pragma unroll
    for (int i = 0; i < 4 * EIGHTS; i++)
      staging[i * FM_WARP_SIZE + lane % 4 * 8 + lane / 4] = acc[first_row / 2 + i];
    float4 *vectors = (float4 *)staging + lane;
    const int first = fm_cluster_rank();
    const int row = lane / 2 % 4 * 2 + lane / 8 % 2;
    const four_columns columns(c, t, first_row + row + 8 * first,
                               warp * WARP_ROWS + lane / 16 * 8 + lane % 2 * 4);
    if (splits > 1) {
      fm_cluster_sync();
      if (splits == 2)
        combine_split_k<2>(vectors, first);
      else if (splits == 3)
        combine_split_k<3>(vectors, first);
      else
        combine_split_k<MOST_SPLITS>(vectors, first);
    }
    fm_warp_sync();
    columns.store<(EIGHTS < 4 ? EIGHTS : 4)>(c, t, &vectors[first * FM_WARP_SIZE], EIGHTS - first,
                                             splits);
  }

  /* The warpgroup stages whole rows of its piece, which leave while the next tile begins. */
  FM_DEVICE void store_by_tma(const call &c, const accumulators &acc, shared_layout &shared,
                              const tile &t, int warp) {
    constexpr int BOXES = ROWS / WARP_ROWS;
    const fm_warpgroup group = {warp / 4};
    uint8_t *staging = shared.staging[4 * group.index];
    const int lane = fm_unhoisted(fm_lane());
    const uint32_t first = fm_shared_address(staging) +
                           fm_swizzle<FM_BOX_BYTES>((lane % 8 + lane / 16 * 8) * FM_BOX_BYTES +
                                                    warp % 4 * 32 + (lane & 8) * 2);
    fm_tma_store_wait();
    group.sync();
#pragma unroll
    for (int i = 0; i < BOXES; i++)
      fm_stmatrix_transposed(first + i * PIECE_BYTES, fm_pack_fragment(&acc[i * 8]));
    fm_fence_async_proxy();
    group.sync();
#pragma unroll 1
    for (int i = warp % 4; i < BOXES; i += 4) {
      const uint32_t rows = fm_uniform(rows_of_warp(t, i));
      const fm_tma_coord coord = {fm_uniform(t.slab), fm_uniform(t.first_row) + i * WARP_ROWS,
                                  2 * (fm_uniform(t.first_column) + group.index * PIECE)};
      if (rows == 0xffff && fm_elect_one()) {
        fm_tma_store(c.desc_out, coord, staging + i * PIECE_BYTES,
                     fm_cache_policy(c.plan.streams_out));
        fm_tma_store_commit();
      }
      if (rows && rows != 0xffff)
        copy_box_rows(c, staging + i * PIECE_BYTES, 1, coord, rows);
    }
  }

  FM_DEVICE void epilogue(const call &c, const accumulators &acc, shared_layout &shared,
                          const tile &t, int warp) {
    if (ROWS >= LEAST_TMA_STORE_ROWS && c.plan.use_tma_store)
      return store_by_tma(c, acc, shared, t, warp);
#pragma unroll
    for (int row = 0; row < ROWS; row += STAGED_ROWS<ROWS>)
      store_vectors(c, acc, shared, t, warp, row);
  }
};

} // namespace fm_gemm_on_sm90

#endif
