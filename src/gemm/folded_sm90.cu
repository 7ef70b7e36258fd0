/* The product on Hopper, for unscaled bf16 rows of a and FP4 weights. Its tilings agree in every
 * bit. */
#include "gemm/sm90/folded.cuh"
#include "gemm/sm90/kernel.cuh"

namespace fm_gemm_on_sm90 {

fm_status run_folded(const fm_gemm_problem &p, float unit, const fm_exec *exec) {
  return run_fastest(p,
                     {timed<folded<256, 2, 1>>(1.17f, 3.5f), timed<folded<192, 2, 1>>(0.95f, 1.8f),
                      timed<folded<64, 2, 2>>(0.5f, 1), timed<folded<32, 4, 2>>(0.72f, 1.5f),
                      timed<folded<16, 4, 2>>(0.66f, 0.8f), timed<folded<16, 2, 2>>(0.38f, 0.5f)},
                     exec, unit);
}

} // namespace fm_gemm_on_sm90
