/* What the cost models of Hopper's products share. Times are in microseconds, and their constants
 * are fitted to an H200. Two bounds on a time combine as a root of squares. */
#ifndef FM_GEMM_SM90_COST_CUH
#define FM_GEMM_SM90_COST_CUH

#include "gemm/gemm.h"

namespace fm_gemm_on_sm90 {

inline float under_both(float bound, float other) { return sqrtf(bound * bound + other * other); }

/* For a CTA's `bytes` to come from L2, while so many CTAs want as much. */
inline float load_time(int64_t bytes, int64_t ctas, int num_sms) {
  return (float)(bytes * fm_min(ctas, num_sms)) / 11.3e6f;
}

inline float memory_time(const fm_gemm_problem &p, int64_t groups, int64_t rows) {
  return (float)groups *
         ((float)p.n * (float)fm_format_bytes(p.b.format, p.k) +
          (float)rows * (float)fm_format_bytes(p.a.format, p.k)) /
         6.2e6f;
}

/* Clusters of more than two CTAs leave some SMs unused. */
inline int64_t ctas_in_a_wave(int cluster, int num_sms) {
  return cluster <= 2 ? num_sms : num_sms * 7 / 8;
}

} // namespace fm_gemm_on_sm90

#endif
