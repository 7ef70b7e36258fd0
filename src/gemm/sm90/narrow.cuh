/* Swapped tiles for FP8 under scales that span whole blocks: for few rows, and for MXFP4. Bound by
 * memory bandwidth. */
#ifndef FM_GEMM_SM90_NARROW_CUH
#define FM_GEMM_SM90_NARROW_CUH

#include "gemm/sm90/mxfp4.cuh"
#include "gemm/sm90/swapped.cuh"

namespace fm_gemm_on_sm90 {

template <fm_format B, int ROWS, int PIECES>
struct narrow
    : swapped<narrow<B, ROWS, PIECES>, FM_FORMAT_E4M3, B, ROWS, PIECES, 2,
              tile_scales<ROWS, 2,
                          std::conditional_t<B == FM_FORMAT_FP4, mxfp4_scales<PIECES * PIECE, 2>,
                                             piece_scales<PIECES * PIECE, 2>>>> {
  using base = typename narrow::swapped;
  using base::BLOCKS, base::EIGHTS, base::promote, base::scales_of_rows;
  using typename base::accumulators, typename base::shared_layout;
  static constexpr int REGISTERS = ROWS == 128 ? 216 : 0;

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

  FM_DEVICE void multiply_stage(const call &, accumulators &acc, const shared_layout &shared,
                                int stage, int warp) {
    if constexpr (B == FM_FORMAT_FP4)
      multiply_fp4(acc, shared, stage, warp);
    else
      multiply_fp8(acc, shared, stage, warp);
  }
};

} // namespace fm_gemm_on_sm90

#endif
