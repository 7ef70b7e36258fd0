/* The product on Hopper, for FP8 rows of a under small blocks. Its tilings agree in every bit. */
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/wide_fine.cuh"

namespace {

using namespace fm_gemm_on_sm90;

constexpr fm_format E4M3 = FM_FORMAT_E4M3, E5M2 = FM_FORMAT_E5M2, FP4 = FM_FORMAT_FP4;

template <fm_format A, fm_format B>
fm_status run_by_rows(const fm_gemm_problem &p, const fm_exec *exec) {
  return run_fastest(p,
                     {timed<fine<A, B, 128, 2, 1, false>>(1.3f, 1.5f),
                      timed<fine<A, B, 32, 2, 2, false>>(0.45f, 1)},
                     exec);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_gemm_problem &p = *(const fm_gemm_problem *)problem;
  if (p.b.format == FP4)
    return run_by_rows<E4M3, FP4>(p, exec);
  if (p.a.format == E5M2)
    return run_by_rows<E5M2, E4M3>(p, exec);
  if (p.b.block_rows < 2 * WARP_ROWS)
    return run_by_rows<E4M3, E4M3>(p, exec);
  return run_fastest(p,
                     {timed<wide_fine>(0.7f, 1.2f),
                      timed<fine<E4M3, E4M3, 64, 2, 2, true>>(0.55f, 0.9f),
                      timed<fine<E4M3, E4M3, 32, 2, 2, true>>(0.32f, 1),
                      timed<fine<E4M3, E4M3, 16, 1, 2, true>>(0.2f, 0.3f)},
                     exec);
}

const char *cannot_implement(const void *problem) {
  return cannot_implement_operands(*(const fm_gemm_problem *)problem, FINE_BLOCKS);
}

} // namespace

const fm_kernel fm_gemm_fine_sm90 = {"gemm.sm90", FM_BACKEND_SM90, cannot_implement, nullptr, run};
