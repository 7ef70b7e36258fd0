/* The product on Hopper, for 16-bit rows of a and 4-bit weights. Its tilings agree in every bit. */
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/mixed.cuh"

namespace {

using namespace fm_gemm_on_sm90;

template <fm_format A, fm_format B>
fm_status run_for(const fm_gemm_problem &p, const fm_exec *exec) {
  return run_fastest(
      p,
      {timed<mixed<A, B, 128, 2, 1>>(0.58f, 1.5f), timed<mixed<A, B, 64, 2, 2>>(0.52f, 1),
       timed<mixed<A, B, 32, 4, 2>>(0.72f, 1.5f), timed<mixed<A, B, 16, 4, 2>>(0.6f, 0.8f),
       timed<mixed<A, B, 16, 2, 2>>(0.38f, 0.5f)},
      exec);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_gemm_problem &p = *(const fm_gemm_problem *)problem;
  return p.b.format == FM_FORMAT_FP4   ? run_for<FM_FORMAT_BF16, FM_FORMAT_FP4>(p, exec)
         : p.a.format == FM_FORMAT_F16 ? run_for<FM_FORMAT_F16, FM_FORMAT_INT4>(p, exec)
                                       : run_for<FM_FORMAT_BF16, FM_FORMAT_INT4>(p, exec);
}

const char *cannot_implement(const void *problem) {
  return cannot_implement_operands(*(const fm_gemm_problem *)problem, MIXED_WIDTHS);
}

} // namespace

const fm_kernel fm_gemm_mixed_sm90 = {"gemm.sm90", FM_BACKEND_SM90, cannot_implement, nullptr, run};
