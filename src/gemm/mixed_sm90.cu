/* The product on Hopper, for 16-bit rows of a and 4-bit weights. Its tilings agree in every bit. */
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/mixed.cuh"

namespace fm_gemm_on_sm90 {
namespace {

constexpr fm_format BF16 = FM_FORMAT_BF16, FP4 = FM_FORMAT_FP4, INT4 = FM_FORMAT_INT4;

template <fm_format A> fm_status run_int4(const fm_gemm_problem &p, const fm_exec *exec) {
  if (p.a.scales)
    return run_fastest(p, {timed<mixed<A, INT4, 64, 2, 2, true>>(0.6f, 1)}, exec);
  return run_fastest(
      p,
      {timed<mixed<A, INT4, 176, 2, 1>>(0.9f, 1.7f), timed<mixed<A, INT4, 64, 2, 2>>(0.48f, 1),
       timed<mixed<A, INT4, 32, 4, 2>>(0.66f, 1.5f), timed<mixed<A, INT4, 16, 4, 2>>(0.56f, 0.8f),
       timed<mixed<A, INT4, 16, 2, 2>>(0.34f, 0.5f)},
      exec);
}

fm_status run(const void *problem, const fm_exec *exec) {
  return run_mixed(*(const fm_gemm_problem *)problem, 1, exec);
}

const char *cannot_implement(const void *problem) {
  return cannot_implement_operands(*(const fm_gemm_problem *)problem, MIXED_WIDTHS);
}

} // namespace

fm_status run_mixed(const fm_gemm_problem &p, float unit, const fm_exec *exec) {
  if (p.b.format == INT4)
    return p.a.format == BF16 ? run_int4<BF16>(p, exec) : run_int4<FM_FORMAT_F16>(p, exec);
  if (!p.a.scales && p.k <= LONGEST_FOLDED)
    return run_folded(p, unit, exec);
  return run_fastest(p,
                     {timed<mixed<BF16, FP4, 128, 2, 1, true>>(0.9f, 1.5f),
                      timed<mixed<BF16, FP4, 16, 2, 2, true>>(0.4f, 0.5f)},
                     exec, unit);
}

} // namespace fm_gemm_on_sm90

const fm_kernel fm_gemm_mixed_sm90 = {
    "gemm.sm90", FM_BACKEND_SM90, fm_gemm_on_sm90::cannot_implement, nullptr, fm_gemm_on_sm90::run};
