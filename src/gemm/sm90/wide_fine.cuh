/* The tile for many rows of FP8 under scales of as few as 32 of K, where 32 rows of b share theirs.
 * With a as wgmma's M side, a thread needs only eight products of scales for each sum. Bound by the
 * multiply-adds that promote those sums. */
#ifndef FM_GEMM_SM90_WIDE_FINE_CUH
#define FM_GEMM_SM90_WIDE_FINE_CUH

#include "gemm/sm90/fine.cuh"
#include "gemm/sm90/wide.cuh"

namespace fm_gemm_on_sm90 {

template <fm_format A>
struct wide_fine : wide<CHUNK, A, fine_scales<FM_FORMAT_E4M3, 128, CHUNK, BLOCK_CODES, true>> {
  using base = typename wide_fine::wide;
  using typename base::accumulators, typename base::shared_layout, typename base::state;
  static constexpr int REGISTERS = 224;

  FM_DEVICE void issue(accumulators &partial, const shared_layout &shared, int stage, int warp,
                       int step) {
    const fm_smem_desc<FM_BOX_BYTES> a(fm_shared_address(shared.values[stage].a) +
                                       warp / 4 * 4 * PIECE_BYTES);
    const fm_smem_desc<FM_BOX_BYTES> b(fm_shared_address(shared.values[stage].b));
    fm_wgmma_fence();
    fm_wgmma_e4m3<FP8_TYPE<A>>(partial, a.at(32 * step), b.at(32 * step), false);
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
      const float *own = &scales.a[step][warp * WARP_ROWS + fm_lane() / 4];
      const float of_rows[] = {own[0], own[8]};
      const float4 of_columns = *(const float4 *)scales.b[step];
      if (step + 1 < BLOCK_CODES) {
        issue(partials[(step + 1) % 2], shared, stage, warp, step + 1);
        fm_wgmma_wait_for_older(partials[step % 2]);
      } else {
        at.await_next(shared);
        fm_wgmma_wait(partials[step % 2]);
      }
#pragma unroll
      for (int i = 0; i < CHUNK / 2; i++)
        acc[i] = fmaf(partials[step % 2][i], of_rows[i / 2 % 2] * (&of_columns.x)[i / 16], acc[i]);
      fm_fence_operand(acc);
    }
    base::release(c, shared, stage);
  }

  FM_DEVICE void mainloop(const call &c, accumulators &acc, shared_layout &shared, state &at,
                          const tile &t, int warp) {
    if (base::skips(c, acc, shared, at, t, warp))
      return;
    base::store_pending(c, acc, shared, at, warp);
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
