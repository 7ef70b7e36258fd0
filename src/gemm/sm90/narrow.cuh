/* Tiles for few rows, and for MXFP4. The operands are swapped: each warpgroup has a piece of b as
 * the M side of wgmma. Where tiles are too few to draw all of memory's bandwidth, which bounds
 * this, the blocks of a cluster split K and add their sums in the order of their ranks. */
#ifndef FM_GEMM_SM90_NARROW_CUH
#define FM_GEMM_SM90_NARROW_CUH

#include "gemm/sm90/mxfp4.cuh"
#include "gemm/sm90/store.cuh"

namespace fm_gemm_on_sm90 {

constexpr int MOST_SPLITS = 4;

template <fm_format A, fm_format B, int ROWS, int PIECES>
struct narrow : tiling<A, B, ROWS, PIECES * PIECE, 2, PIECES, ROWS * WARP_ROWS * sizeof(float)> {
  using shared_layout = typename narrow::tiling::shared_layout;
  static constexpr int BLOCKS = narrow::tiling::BLOCKS;
  static constexpr int EIGHTS = ROWS / 8;
  using sums = float[ROWS / 2];
  static constexpr bool CAN_PAIR = false, CAN_SPLIT = ROWS <= 64;
  static constexpr int REGISTERS = ROWS == 128 && B == FM_FORMAT_FP4 ? 216 : 0;

  FM_DEVICE float2 scales_of_rows(const float *of_rows, int eight) {
    return *(const float2 *)&of_rows[8 * eight + fm_lane() % 4 * 2];
  }

  FM_DEVICE void multiply_fp8(sums &total, const shared_layout &shared, int slot, int warp) {
    const auto &scales = shared.scales[slot];
    const int piece = warp / 4;
    sums parts[BLOCKS];
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      const fm_smem_desc<FM_BOX_BYTES> a(fm_shared_address(shared.values[slot].a));
      const fm_smem_desc<FM_BOX_BYTES> b(fm_shared_address(shared.values[slot].b) +
                                         piece * PIECE * FM_BOX_BYTES);
      fm_wgmma_fence();
#pragma unroll
      for (int k = 0; k < BLOCK_K; k += 32)
        fm_wgmma_e4m3(parts[block], b.at(block * sizeof shared.values[0].b[0] + k),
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
        fm_wgmma_wait_for_older(parts[block]);
      else
        fm_wgmma_wait(parts[block]);
#pragma unroll
      for (int i = 0; i < ROWS / 2; i++)
        total[i] = fmaf(parts[block][i], factors[block][i / 4 * 2 + i % 2], total[i]);
      fm_fence_operand(total);
    }
  }

  FM_DEVICE void promote(sums &total, const sums &part, const float *of_rows,
                         const float (&of_columns)[2]) {
#pragma unroll
    for (int i = 0; i < ROWS / 2; i += 4) {
      const float2 pair = scales_of_rows(of_rows, i / 4);
#pragma unroll
      for (int j = 0; j < 4; j++)
        total[i + j] =
            fmaf(part[i + j], (j % 2 ? pair.y : pair.x) * of_columns[j / 2], total[i + j]);
    }
  }

  FM_DEVICE void multiply_fp4(sums &total, const shared_layout &shared, int slot, int warp) {
    const auto &scales = shared.scales[slot];
    const int column = warp * WARP_ROWS + fm_lane() / 4;
    sums part;
    if (fm_uniform(scales.b.all_folded)) {
      widened_block<narrow> blocks[BLOCKS];
      blocks[0].template load<true>(shared, slot, column, 0);
#pragma unroll
      for (int block = 0; block < BLOCKS; block++) {
        blocks[block].start_product(part, shared.values[slot], block);
        if (block + 1 < BLOCKS)
          blocks[block + 1].template load<true>(shared, slot, column, block + 1);
        fm_wgmma_wait(part);
        promote(total, part, scales.a[block], blocks[block].factors);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < BLOCKS * BLOCK_CODES; i++) {
      const int block = i / BLOCK_CODES;
      widened_block<narrow> pass;
      pass.template load<false>(shared, slot, column, block, i % BLOCK_CODES);
      pass.start_product(part, shared.values[slot], block);
      fm_wgmma_wait(part);
      promote(total, part, scales.a[block], pass.factors);
    }
  }

  FM_DEVICE void multiply(const call &c, sums &total, shared_layout &shared,
                          progress<narrow::STAGES> &at, const tile &, int warp) {
#pragma unroll
    for (float &sum : total)
      sum = 0;
#pragma unroll 1
    for (int step = c.plan.own_steps(); step > 0; step--) {
      const int slot = at.pipeline.slot;
      at.pipeline.advance();
      const bool next_landed = shared.full[at.pipeline.slot].test(at.pipeline.parity);
      if constexpr (B == FM_FORMAT_FP4)
        multiply_fp4(total, shared, slot, warp);
      else
        multiply_fp8(total, shared, slot, warp);
      shared.empty[slot].arrive();
      if (!next_landed)
        shared.full[at.pipeline.slot].wait(at.pipeline.parity);
    }
  }

  /* Replaces every SPLITS-th of a lane's fours with its sum over the cluster. */
  template <int SPLITS> FM_DEVICE void add_over_cluster(float4 *fours, int first) {
    constexpr int TURNS = (EIGHTS + SPLITS - 1) / SPLITS;
    float4 parts[TURNS][SPLITS];
#pragma unroll
    for (int i = 0; i < TURNS * SPLITS; i++)
      parts[i / SPLITS][i % SPLITS] = fm_load_from_cta(
          fours[min(first + i / SPLITS * SPLITS, EIGHTS - 1) * FM_WARP_SIZE], i % SPLITS);
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      float4 sum = parts[turn][0];
#pragma unroll
      for (int rank = 1; rank < SPLITS; rank++) {
        const float4 &part = parts[turn][rank];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      if (first + turn * SPLITS < EIGHTS)
        fours[(first + turn * SPLITS) * FM_WARP_SIZE] = sum;
    }
  }

  /* The sums turn in shared memory, so that of each eight rows a lane has four columns of one. The
   * blocks of a cluster take turns at those. It has only one tile, so its producers have exited. */
  FM_DEVICE void finish(const call &c, const sums &total, shared_layout &shared, const tile &t,
                        int warp) {
    const int lane = fm_lane();
    const int splits = c.plan.splits;
    float *staging = (float *)shared.staging[warp];
    fm_warp_sync();
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++)
      staging[i * FM_WARP_SIZE + lane % 4 * 8 + lane / 4] = total[i];
    float4 *fours = (float4 *)staging + lane;
    const int first = fm_cluster_rank();
    const int row = lane / 2 % 4 * 2 + lane / 8 % 2;
    const four_columns columns(c, t, row + 8 * first,
                               warp * WARP_ROWS + lane / 16 * 8 + lane % 2 * 4);
    if (CAN_SPLIT && splits > 1) {
      fm_cluster_sync();
      if (splits == 2)
        add_over_cluster<2>(fours, first);
      else if (splits == 3)
        add_over_cluster<3>(fours, first);
      else
        add_over_cluster<MOST_SPLITS>(fours, first);
    }
    fm_warp_sync();
    columns.store<(EIGHTS < 4 ? EIGHTS : 4)>(c, t, &fours[first * FM_WARP_SIZE], EIGHTS - first,
                                             splits);
  }
};

} // namespace fm_gemm_on_sm90

#endif
