/* What the tilings with swapped operands share. Each consumer warpgroup has a piece of b
 * as wgmma's M side, and the tile's 16 to 256 rows of a are its N side. Where tiles are too few,
 * the CTAs of a cluster split K, and combine their partials in rank order. */
#ifndef FM_GEMM_SM90_SWAPPED_CUH
#define FM_GEMM_SM90_SWAPPED_CUH

#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/scales.cuh"

namespace fm_gemm_on_sm90 {

/* In fp32, at a time. */
template <int ROWS>
constexpr int STAGED_ROWS = is_tall(ROWS) ? 128
                            : ROWS > 128  ? 96
                            : ROWS < 64   ? ROWS
                                          : 64;
template <int ROWS> constexpr int WARP_STAGING = STAGED_ROWS<ROWS> * WARP_ROWS * sizeof(float);

/* Self::multiply_stage adds a stage to the accumulators. */
template <class Self, fm_format A, fm_format B, int ROWS, int CONSUMERS, int BLOCKS, class Scales>
struct swapped : tiling<A, B, ROWS, CONSUMERS * PIECE, BLOCKS, CONSUMERS,
                        is_tall(ROWS) ? 16 : WARP_STAGING<ROWS>, Scales> {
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
  template <bool ALIKE = false, int VALUES>
  FM_DEVICE void promote(float (&acc)[VALUES], const float (&partial)[VALUES], const float *of_rows,
                         const float (&of_columns)[2]) {
#pragma unroll
    for (int i = 0; i < VALUES; i += 4) {
      const float2 pair = scales_of_rows(of_rows, i / 4);
#pragma unroll
      for (int j = 0; j < 4; j++)
        acc[i + j] = fmaf(partial[i + j], (j % 2 ? pair.y : pair.x) * of_columns[ALIKE ? 0 : j / 2],
                          acc[i + j]);
    }
  }

  FM_DEVICE void release(int stage) {
    fm_named_barrier_arrive(swapped::FIRST_EMPTY + stage, swapped::EMPTY_THREADS);
  }

  FM_DEVICE void sync_consumers() {
    fm_named_barrier_sync(1 + CONSUMERS, CONSUMERS * FM_WARPGROUP);
  }

  /* Of the tile's first HEIGHT rows. */
  template <int HEIGHT>
  FM_DEVICE void multiply_rows(const call &c, accumulators &acc, shared_layout &shared, state &at,
                               int warp) {
#pragma unroll 1
    for (int step = c.plan.own_steps(); step > 0; step--) {
      const int stage = at.pipeline.stage;
      at.pipeline.advance();
      const bool next_landed = shared.full[at.pipeline.stage].test(at.pipeline.parity);
      Self::multiply_stage(c, *(float (*)[HEIGHT / 2]) acc, shared, stage, warp);
      at.last_stage = stage;
      if (!is_tall(ROWS) || step > 1 || c.plan.splits > 1)
        release(stage);
      if (!next_landed)
        shared.full[at.pipeline.stage].wait(at.pipeline.parity);
    }
  }

  template <int HEIGHT>
  FM_DEVICE void multiply_at_least(int rows, const call &c, accumulators &acc,
                                   shared_layout &shared, state &at, int warp) {
    if constexpr (HEIGHT < ROWS)
      if (rows > HEIGHT)
        return multiply_at_least<next_height(HEIGHT, ROWS)>(rows, c, acc, shared, at, warp);
    multiply_rows<HEIGHT>(c, acc, shared, at, warp);
  }

  FM_DEVICE void mainloop(const call &c, accumulators &acc, shared_layout &shared, state &at,
                          const tile &t, int warp) {
#pragma unroll
    for (float &sum : acc)
      sum = 0;
    if constexpr (swapped::IS_FLEXIBLE) {
      const uint32_t sixteens = fm_ballot(rows_of_warp(t, fm_lane() % 16)) & 0xffff;
      multiply_at_least<least_height(ROWS)>(WARP_ROWS * (32 - __clz(sixteens)), c, acc, shared, at,
                                            warp);
    } else {
      multiply_rows<ROWS>(c, acc, shared, at, warp);
    }
  }

  /* By `unit`, by the plan's, and by NVFP4's global scale. */
  FM_DEVICE void scale_columns(const call &c, accumulators &acc, const tile &t, int warp,
                               float unit) {
#pragma unroll
    for (float &sum : acc)
      sum *= unit * c.plan.unit;
    if (c.p.b.nvfp4 && c.p.b.scales)
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const int column = t.first_column + fm_unhoisted(column_of(warp)) + 8 * r;
        const float global = fm_operand_scale(&c.p.b, t.group, min(column, c.p.n - 1), 0);
#pragma unroll
        for (int j = 0; j < ROWS / 4; j++)
          acc[j / 2 * 4 + 2 * r + j % 2] *= global;
      }
  }

  /* Replaces every SPLITS-th of a lane's vectors with the sum of the cluster's partials. */
  template <int SPLITS> FM_DEVICE void combine_split_k(float4 *vectors, int first, int count) {
    constexpr int ROUNDS = ((ROWS < 96 ? ROWS : 96) / 8 + SPLITS - 1) / SPLITS;
#pragma unroll 1
    for (; first < count; first += ROUNDS * SPLITS) {
      float4 partials[ROUNDS][SPLITS];
#pragma unroll
      for (int i = 0; i < ROUNDS * SPLITS; i++)
        partials[i / SPLITS][i % SPLITS] = fm_load_from_cta(
            vectors[min(first + i / SPLITS * SPLITS, count - 1) * FM_WARP_SIZE], i % SPLITS);
#pragma unroll
      for (int round = 0; round < ROUNDS; round++) {
        float4 sum = partials[round][0];
#pragma unroll
        for (int rank = 1; rank < SPLITS; rank++) {
          const float4 &partial = partials[round][rank];
          sum = {sum.x + partial.x, sum.y + partial.y, sum.z + partial.z, sum.w + partial.w};
        }
        if (first + round * SPLITS < count)
          vectors[(first + round * SPLITS) * FM_WARP_SIZE] = sum;
      }
    }
  }

  /* Transposes COUNT rows of the accumulators in shared memory, so that a lane has four columns of
   * one row in every eight. Under split-K the cluster's CTAs share out those rows. Such a cluster
   * has only one tile, so its producers have exited. */
  template <int FIRST_ROW, int COUNT, bool MAY_SPLIT>
  FM_DEVICE void store_vectors(const call &c, const accumulators &acc, float *staging,
                               const tile &t, int warp) {
    const int lane = fm_lane();
    const int splits = MAY_SPLIT ? c.plan.splits : 1;
    const int count = COUNT > STAGED_ROWS<ROWS> ? c.plan.tile_rows / 8 : COUNT / 8;
    fm_warp_sync();
#pragma unroll
    for (int i = 0; i < COUNT / 2; i++)
      staging[i * FM_WARP_SIZE + lane % 4 * 8 + lane / 4] = acc[FIRST_ROW / 2 + i];
    float4 *vectors = (float4 *)staging + lane;
    const int first = fm_cluster_rank();
    const int row = lane / 2 % 4 * 2 + lane / 8 % 2;
    const four_columns columns(c, t, FIRST_ROW + row + 8 * first,
                               warp * WARP_ROWS + lane / 16 * 8 + lane % 2 * 4);
    if (splits > 1) {
      fm_cluster_sync();
      if (splits == 2)
        combine_split_k<2>(vectors, first, count);
      else if (splits == 3)
        combine_split_k<3>(vectors, first, count);
      else
        combine_split_k<MOST_SPLITS>(vectors, first, count);
    }
    fm_warp_sync();
    columns.store<(EIGHTS < 4 ? EIGHTS : 4)>(c, t, &vectors[first * FM_WARP_SIZE], count - first,
                                             splits);
  }

  /* The warpgroup stages whole rows of its piece, which leave while the next tile begins. */
  FM_DEVICE void store_by_tma(const call &c, const accumulators &acc, uint8_t *of_warps,
                              const tile &t, int warp) {
    constexpr int BOXES = ROWS / WARP_ROWS;
    const fm_warpgroup group = {warp / 4};
    uint8_t *staging = of_warps + 4 * group.index * WARP_STAGING<ROWS>;
    const int lane = fm_unhoisted(fm_lane());
    const uint32_t first = fm_shared_address(staging) +
                           fm_swizzle<FM_BOX_BYTES>((lane % 8 + lane / 16 * 8) * FM_BOX_BYTES +
                                                    warp % 4 * 32 + (lane & 8) * 2);
    fm_tma_store_wait();
    group.sync();
#pragma unroll
    for (int i = 0; i < BOXES; i++)
      if (!swapped::IS_FLEXIBLE || i * WARP_ROWS < c.plan.tile_rows)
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

  FM_DEVICE void store(const call &c, const accumulators &acc, shared_layout &shared,
                       uint8_t *of_warps, const tile &t, int warp) {
    if (ROWS >= LEAST_TMA_STORE_ROWS && c.plan.use_tma_store)
      return store_by_tma(c, acc, of_warps, t, warp);
    constexpr int STAGED = STAGED_ROWS<ROWS>;
    float *staging = (float *)(of_warps + warp * WARP_STAGING<ROWS>);
    if constexpr (ROWS == STAGED) {
      store_vectors<0, ROWS, true>(c, acc, staging, t, warp);
    } else if (c.plan.splits > 1) { /* all rows at once, in the stages */
      sync_consumers();
      store_vectors<0, ROWS, true>(c, acc, (float *)shared.values + warp * ROWS * WARP_ROWS, t,
                                   warp);
    } else {
      store_vectors<0, STAGED, false>(c, acc, staging, t, warp);
      store_vectors<STAGED, ROWS - STAGED, false>(c, acc, staging, t, warp);
    }
  }

  FM_DEVICE void epilogue(const call &c, const accumulators &acc, shared_layout &shared,
                          const tile &t, int warp) {
    store(c, acc, shared, shared.staging[0], t, warp);
  }

  /* A tall tile's, through the rows of a in its last stage, which it has not yet released. */
  FM_DEVICE void epilogue(const call &c, const accumulators &acc, shared_layout &shared,
                          const tile &t, int warp, int stage) {
    static_assert(sizeof shared.values[0].a >= swapped::WARPS * WARP_STAGING<ROWS>);
    sync_consumers();
    store(c, acc, shared, shared.values[stage].a[0], t, warp);
    fm_tma_store_wait();
    fm_fence_async_proxy();
    if (c.plan.splits == 1)
      release(stage);
  }
};

} // namespace fm_gemm_on_sm90

#endif
