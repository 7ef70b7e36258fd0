/* The tile for many rows of FP8 under scales of as few as 32 of K, where 32 rows of b share theirs.
 * With a as wgmma's M side, a thread needs only eight products of scales for each sum. Bound by the
 * multiply-adds that promote those sums. */
#ifndef FM_GEMM_SM90_WIDE_FINE_CUH
#define FM_GEMM_SM90_WIDE_FINE_CUH

#include "gemm/sm90/fine.cuh"
#include "gemm/sm90/wide.cuh"

namespace fm_gemm_on_sm90 {

/* The producer multiplies the scales, once for the four lanes that share a row. */
struct wide_fine_scales {
  static constexpr int ROWS = 128, SHIFT = 5;
  float_scales<ROWS / FM_WARP_SIZE, BLOCK_CODES> a;
  step_scales<8, BLOCK_CODES, SHIFT> b;
  struct of_stage {
    float4 products[BLOCK_CODES][ROWS]; /* with each 32 columns' scale */
    alignas(16) float b[BLOCK_CODES][decltype(wide_fine_scales::b)::PITCH];
  };

  __device__ __forceinline__ wide_fine_scales(const call &c, int group, int first_row,
                                              int first_column)
      : a(c.plan.steps_of_a, group, lane_rows{first_row, c.p.m - 1}),
        b(c.plan.rows, group, first_column >> SHIFT, ((c.p.n - 1) >> SHIFT) + 1) {}

  FM_DEVICE int last_step(const call &c) { return (c.p.k - 1) / FM_GEMM_BLOCK_STEP; }
  FM_DEVICE bool has_words(const call &c) {
    return c.plan.rows_of_a.size == 1 && c.plan.rows_of_a.word_bytes == BLOCK_CODES;
  }

  __device__ __forceinline__ void fetch(const call &c, int block) {
    if (has_words(c)) {
#pragma unroll
      for (int i = 0; i < ROWS / FM_WARP_SIZE; i++)
        a.bits[0][i] =
            *(const uint32_t *)fm_global_pointer(a.rows[i] + (uint32_t)block * BLOCK_CODES);
    } else {
      a.fetch(c.plan.steps_of_a, block * BLOCK_CODES, last_step(c));
    }
    b.fetch(c.plan.rows, block, c.p.k);
  }

  __device__ __forceinline__ void store(const call &c, int block, of_stage &to) {
    if (has_words(c))
#pragma unroll
      for (int i = BLOCK_CODES * ROWS / FM_WARP_SIZE - 1; i >= 0; i--)
        a.bits[i / 4][i % 4] = byte_of(a.bits[0][i % 4], i / 4);
    b.store(c.p.b.scale_dtype, block, c.p.k, 1, to.b);
    a.widen(c.plan.steps_of_a);
    if (const int left = last_step(c) - block * BLOCK_CODES; left < BLOCK_CODES - 1)
#pragma unroll
      for (int i = ROWS / FM_WARP_SIZE; i < BLOCK_CODES * ROWS / FM_WARP_SIZE; i++)
        a.bits[i / 4][i % 4] = i / 4 <= left ? a.bits[i / 4][i % 4] : 0;
    fm_warp_sync();
#pragma unroll
    for (int step = 0; step < BLOCK_CODES; step++) {
      const float4 of_columns = *(const float4 *)to.b[step];
#pragma unroll
      for (int i = 0; i < ROWS / FM_WARP_SIZE; i++) {
        const float of_row = fm_float_of(a.bits[step][i]);
        to.products[step][i * FM_WARP_SIZE + fm_lane()] = {
            of_row * of_columns.x, of_row * of_columns.y, of_row * of_columns.z,
            of_row * of_columns.w};
      }
    }
  }
};

struct wide_fine : wide<CHUNK, FM_FORMAT_E4M3, wide_fine_scales> {
  static constexpr int REGISTERS = 224;

  FM_DEVICE void issue(accumulators &partial, const shared_layout &shared, int stage, int warp,
                       int step) {
    const fm_smem_desc<FM_BOX_BYTES> a(fm_shared_address(shared.values[stage].a) +
                                       warp / 4 * 4 * PIECE_BYTES);
    const fm_smem_desc<FM_BOX_BYTES> b(fm_shared_address(shared.values[stage].b));
    fm_wgmma_fence();
    fm_wgmma_e4m3(partial, a.at(32 * step), b.at(32 * step), false);
    fm_wgmma_commit();
  }

  FM_DEVICE void multiply_stage(const call &c, accumulators &acc, shared_layout &shared, state &at,
                                int warp) {
    const int stage = at.pipeline.stage;
    const auto &scales = shared.scales[stage];
    accumulators partials[2];
    issue(partials[0], shared, stage, warp, 0);
#pragma unroll
    for (int step = 0; step < BLOCK_CODES; step++) {
      const float4 *own = &scales.products[step][warp * WARP_ROWS + fm_lane() / 4];
      const float4 of_rows[] = {own[0], own[8]};
      if (step + 1 < BLOCK_CODES) {
        issue(partials[(step + 1) % 2], shared, stage, warp, step + 1);
        fm_wgmma_wait_for_older(partials[step % 2]);
      } else {
        at.await_next(shared);
        fm_wgmma_wait(partials[step % 2]);
      }
#pragma unroll
      for (int i = 0; i < CHUNK / 2; i++)
        acc[i] = fmaf(partials[step % 2][i], (&of_rows[i / 2 % 2].x)[i / 16], acc[i]);
      fm_fence_operand(acc);
    }
    release(c, empty_barrier(shared, stage));
  }

  FM_DEVICE void mainloop(const call &c, accumulators &acc, shared_layout &shared, state &at,
                          const tile &t, int warp) {
    if (skips(c, acc, shared, at, t, warp))
      return;
    store_pending(c, acc, shared, at, warp);
#pragma unroll
    for (float &sum : acc)
      sum = 0;
#pragma unroll 1
    for (int left = c.plan.steps; left > 0; left--)
      multiply_stage(c, acc, shared, at, warp);
    at.has_pending_store = c.plan.use_tma_store;
  }
};

} // namespace fm_gemm_on_sm90

#endif
