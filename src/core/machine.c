#include "core/machine.h"

#include <omp.h>

uint32_t fm_cpu_backends(void) {
  uint32_t backends = 1u << FM_BACKEND_GENERIC;
#ifdef __x86_64__
  /* Every processor with AVX2 and FMA has F16C, BMI and POPCNT too. */
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
    return backends;
  backends |= 1u << FM_BACKEND_AVX2;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return backends;
  backends |= 1u << FM_BACKEND_AVX512;
  if (__builtin_cpu_supports("avx512bf16"))
    backends |= 1u << FM_BACKEND_AVX512_BF16;
#endif
  return backends;
}

int fm_cpu_default_threads(void) { return omp_get_max_threads(); }
