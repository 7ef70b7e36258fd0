/* Swapped tiles for FP8 under scales that span whole blocks: for few rows, and for MXFP4. Bound by
 * memory bandwidth. */
#ifndef FM_GEMM_SM90_NARROW_CUH
#define FM_GEMM_SM90_NARROW_CUH

#include "gemm/sm90/mxfp4.cuh"
#include "gemm/sm90/swapped.cuh"

namespace fm_gemm_on_sm90 {

template <fm_format B, int ROWS, int PIECES, fm_format A = FM_FORMAT_E4M3>
struct narrow
    : swapped<narrow<B, ROWS, PIECES, A>, A, B, ROWS, PIECES, 2,
              std::conditional_t<B == FM_FORMAT_FP4, mxfp4_tile_scales<ROWS, PIECES * PIECE>,
                                 tile_scales<ROWS, 2, piece_scales<PIECES * PIECE, 2>>>> {
  using base = typename narrow::swapped;
  using base::BLOCKS, base::EIGHTS, base::promote, base::scales_of_rows;
  using typename base::accumulators, typename base::shared_layout;
  static constexpr int REGISTERS = ROWS > 128 ? 224 : 0;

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
        fm_wgmma_e4m3<FM_E4M3, FP8_TYPE<A>>(partials[block],
                                            b.at(block * sizeof shared.values[0].b[0] + k),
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

  /* If SHARED, the factor of the weights is part of the scales of a. */
  template <bool SHARED, int VALUES>
  FM_DEVICE void multiply_folded(float (&acc)[VALUES], const shared_layout &shared, int stage,
                                 int column) {
    widened_block<narrow> blocks[BLOCKS];
    blocks[0].template load<true>(shared, stage, column, 0);
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      float partial[VALUES];
      blocks[block].issue_wgmma(partial, shared.values[stage], block);
      if (block + 1 < BLOCKS)
        blocks[block + 1].template load<true>(shared, stage, column, block + 1);
      fm_wgmma_wait(partial);
      const float *factors = blocks[block].factors;
      promote(acc, partial, shared.scales[stage].a[block],
              {SHARED ? 1 : factors[0], SHARED ? 1 : factors[1]});
    }
  }

  template <int VALUES>
  FM_DEVICE void multiply_fp4(float (&acc)[VALUES], const shared_layout &shared, int stage,
                              int warp) {
    const auto &scales = shared.scales[stage];
    const int column = base::column_of(warp);
    const int folding = fm_uniform(scales.b.folding);
    if (ROWS >= LEAST_ROWS_TO_SHARE && folding == ONE_FACTOR)
      return multiply_folded<true>(acc, shared, stage, column);
    if (folding == FACTOR_FOR_EACH_ROW)
      return multiply_folded<false>(acc, shared, stage, column);
    float partial[VALUES];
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

  template <int VALUES>
  FM_DEVICE void multiply_stage(const call &, float (&acc)[VALUES], const shared_layout &shared,
                                int stage, int warp) {
    if constexpr (B == FM_FORMAT_FP4)
      multiply_fp4(acc, shared, stage, warp);
    else
      multiply_fp8(acc, shared, stage, warp);
  }
};

} // namespace fm_gemm_on_sm90

#endif
