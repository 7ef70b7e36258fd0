/* FP8 products that are too small for the persistent kernel's tiles to fill the GPU. */
#ifndef FM_GEMM_SM90_ONE_WAVE_CUH
#define FM_GEMM_SM90_ONE_WAVE_CUH

#include "gemm/gemm.h"

namespace fm_gemm_on_sm90 {

struct wave_shape {
  int warpgroups, columns, splits;
  bool is_paired; /* two tiles, one above the other, share their loads of b */
  float time;     /* in microseconds; infinite if the kernel cannot take the problem */
};

/* For operands that the persistent kernel takes. */
wave_shape best_wave_shape(const fm_gemm_problem &p, int num_sms);
fm_status launch_one_wave(const fm_gemm_problem &p, wave_shape shape, const fm_exec *exec);

} // namespace fm_gemm_on_sm90

#endif
