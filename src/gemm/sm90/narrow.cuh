/* Tiles for few rows, and for MXFP4: 16 to 128 rows of a by 64 to 256 of b. The operands are
 * swapped: each consumer warpgroup has 64 rows of b as wgmma's M side. Bound by memory bandwidth.
 * Where tiles are too few to saturate it, the CTAs of a cluster split K, and combine their partials
 * in rank order. */
#ifndef FM_GEMM_SM90_NARROW_CUH
#define FM_GEMM_SM90_NARROW_CUH

#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/mxfp4.cuh"

namespace fm_gemm_on_sm90 {

constexpr int MOST_SPLITS = 4;

template <fm_format A, fm_format B, int ROWS, int PIECES>
struct narrow : tiling<A, B, ROWS, PIECES * PIECE, 2, PIECES, ROWS * WARP_ROWS * sizeof(float)> {
  using shared_layout = typename narrow::tiling::shared_layout;
  static constexpr int BLOCKS = narrow::tiling::BLOCKS;
  static constexpr int EIGHTS = ROWS / 8;
  using accumulators = float[ROWS / 2];
  static constexpr bool CAN_PAIR = false, CAN_SPLIT = ROWS <= 64;
  static constexpr int REGISTERS = ROWS == 128 && B == FM_FORMAT_FP4 ? 216 : 0;

  FM_DEVICE float2 scales_of_rows(const float *of_rows, int eight) {
    return *(const float2 *)&of_rows[8 * eight + fm_lane() % 4 * 2];
  }

  FM_DEVICE void multiply_fp8(accumulators &acc, const shared_layout &shared, int stage, int warp) {
    const auto &scales = shared.scales[stage];
    const int piece = warp / 4;
    accumulators partials[BLOCKS];
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      const fm_smem_desc<FM_BOX_BYTES> a(fm_shared_address(shared.values[stage].a));
      const fm_smem_desc<FM_BOX_BYTES> b(fm_shared_address(shared.values[stage].b) +
                                         piece * PIECE * FM_BOX_BYTES);
      fm_wgmma_fence();
#pragma unroll
      for (int k = 0; k < BLOCK_K; k += 32)
        fm_wgmma_e4m3(partials[block], b.at(block * sizeof shared.values[0].b[0] + k),
                      a.at(block * sizeof shared.values[0].a[0] + k), k > 0);
      fm_wgmma_commit();
    }
    float factors[BLOCKS][2 * EIGHTS];
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
#pragma unroll
      for (int i = 0; i < EIGHTS; i++) {
        const float2 pair = scales_of_rows(scales.a[block], i);
        factors[block][2 * i] = pair.x * scales.b.of_piece[block][piece];
        factors[block][2 * i + 1] = pair.y * scales.b.of_piece[block][piece];
      }
      fm_fence_operand(factors[block]);
    }
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      if (block + 1 < BLOCKS)
        fm_wgmma_wait_for_older(partials[block]);
      else
        fm_wgmma_wait(partials[block]);
#pragma unroll
      for (int i = 0; i < ROWS / 2; i++)
        acc[i] = fmaf(partials[block][i], factors[block][i / 4 * 2 + i % 2], acc[i]);
      fm_fence_operand(acc);
    }
  }

  FM_DEVICE void promote(accumulators &acc, const accumulators &partial, const float *of_rows,
                         const float (&of_columns)[2]) {
#pragma unroll
    for (int i = 0; i < ROWS / 2; i += 4) {
      const float2 pair = scales_of_rows(of_rows, i / 4);
#pragma unroll
      for (int j = 0; j < 4; j++)
        acc[i + j] =
            fmaf(partial[i + j], (j % 2 ? pair.y : pair.x) * of_columns[j / 2], acc[i + j]);
    }
  }

  FM_DEVICE void multiply_fp4(accumulators &acc, const shared_layout &shared, int stage, int warp) {
    const auto &scales = shared.scales[stage];
    const int column = warp * WARP_ROWS + fm_lane() / 4;
    accumulators partial;
    if (fm_uniform(scales.b.all_folded)) {
      widened_block<narrow> blocks[BLOCKS];
      blocks[0].template load<true>(shared, stage, column, 0);
#pragma unroll
      for (int block = 0; block < BLOCKS; block++) {
        blocks[block].issue_wgmma(partial, shared.values[stage], block);
        if (block + 1 < BLOCKS)
          blocks[block + 1].template load<true>(shared, stage, column, block + 1);
        fm_wgmma_wait(partial);
        promote(acc, partial, scales.a[block], blocks[block].factors);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < BLOCKS * BLOCK_CODES; i++) {
      const int block = i / BLOCK_CODES;
      widened_block<narrow> pass;
      pass.template load<false>(shared, stage, column, block, i % BLOCK_CODES);
      pass.issue_wgmma(partial, shared.values[stage], block);
      fm_wgmma_wait(partial);
      promote(acc, partial, scales.a[block], pass.factors);
    }
  }

  FM_DEVICE void mainloop(const call &c, accumulators &acc, shared_layout &shared,
                          consumer_state<narrow::STAGES> &at, const tile &, int warp) {
#pragma unroll
    for (float &sum : acc)
      sum = 0;
#pragma unroll 1
    for (int step = c.plan.own_steps(); step > 0; step--) {
      const int stage = at.pipeline.stage;
      at.pipeline.advance();
      const bool next_landed = shared.full[at.pipeline.stage].test(at.pipeline.parity);
      if constexpr (B == FM_FORMAT_FP4)
        multiply_fp4(acc, shared, stage, warp);
      else
        multiply_fp8(acc, shared, stage, warp);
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
  FM_DEVICE void epilogue(const call &c, const accumulators &acc, shared_layout &shared,
                          const tile &t, int warp) {
    const int lane = fm_lane();
    const int splits = c.plan.splits;
    float *staging = (float *)shared.staging[warp];
    fm_warp_sync();
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++)
      staging[i * FM_WARP_SIZE + lane % 4 * 8 + lane / 4] = acc[i];
    float4 *vectors = (float4 *)staging + lane;
    const int first = fm_cluster_rank();
    const int row = lane / 2 % 4 * 2 + lane / 8 % 2;
    const four_columns columns(c, t, row + 8 * first,
                               warp * WARP_ROWS + lane / 16 * 8 + lane % 2 * 4);
    if (CAN_SPLIT && splits > 1) {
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
};

} // namespace fm_gemm_on_sm90

#endif
