/* The product on Hopper, for e4m3 rows of a under scales that span whole blocks, and MXFP4 weights.
 * Under batch_invariant its tilings agree in every bit. */
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/narrow.cuh"

namespace fm_gemm_on_sm90 {

fm_status run_mxfp4(const fm_gemm_problem &p, const fm_exec *exec) {
  constexpr fm_format FP4 = FM_FORMAT_FP4;
  return run_fastest(p,
                     {timed<narrow<FP4, 160, 2>>(0.84f, 1.7f),
                      timed<narrow<FP4, 64, 2>>(0.5f, 0.8f), timed<narrow<FP4, 32, 4>>(0.66f, 1.5f),
                      timed<narrow<FP4, 16, 2>>(0.38f, 0.5f)},
                     exec);
}

} // namespace fm_gemm_on_sm90
