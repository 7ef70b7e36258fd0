/* The product on Hopper, for FP8 rows of a under scales that span whole blocks. All of these
 * tilings add a row's blocks in the same order and with the same roundings, so a call is
 * batch-invariant as long as it does not split K. The kernel is in sm90/kernel.cuh. */
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/narrow.cuh"
#include "gemm/sm90/wide.cuh"

namespace {

using namespace fm_gemm_on_sm90;

constexpr fm_format E4M3 = FM_FORMAT_E4M3, E5M2 = FM_FORMAT_E5M2;

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_gemm_problem &p = *(const fm_gemm_problem *)problem;
  if (p.b.format == FM_FORMAT_FP4)
    return run_mxfp4(p, exec);
  if constexpr (FM_ANY_TYPES)
    if (p.a.format == E5M2)
      return run_fastest(p,
                         {timed<wide<256, E5M2>>(0.612f, 1.85f),
                          timed<narrow<E4M3, 64, 2, E5M2>>(0.283f, 0.85f),
                          timed<narrow<E4M3, 16, 1, E5M2>>(0.109f, 0.17f)},
                         exec);
  return run_fastest(p,
                     {timed<wide<256>>(0.612f, 1.85f), timed<wide<192>>(0.476f, 1.32f),
                      timed<wide<128>>(0.291f, 0.95f), timed<narrow<E4M3, 64, 2>>(0.283f, 0.85f),
                      timed<narrow<E4M3, 64, 1>>(0.143f, 0.65f),
                      timed<narrow<E4M3, 32, 2>>(0.179f, 1.1f),
                      timed<narrow<E4M3, 16, 1>>(0.109f, 0.17f)},
                     exec);
}

const char *cannot_implement(const void *problem) {
  const fm_gemm_problem &p = *(const fm_gemm_problem *)problem;
  const bool is_rare = p.out.dtype == FM_F16 || p.bias.dtype == FM_F16 || p.a.format == E5M2;
  if (!fm_is_readable(&p.group_table) || (is_rare && !FM_ANY_TYPES))
    return "the usual types";
  return cannot_implement_operands(p, WHOLE_BLOCKS);
}

} // namespace

const fm_kernel FM_TYPED_SYMBOL(fm_gemm_sm90) = {"gemm.sm90", FM_BACKEND_SM90, cannot_implement,
                                                 nullptr, run};
