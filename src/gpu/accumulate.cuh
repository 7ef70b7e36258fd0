/* Adding to fp32 numbers in global memory that other threads add to as well. */
#ifndef FM_GPU_ACCUMULATE_CUH
#define FM_GPU_ACCUMULATE_CUH

#include "gpu/wave.cuh"

/* Adds the first `count` of N values, by one access where there are all N and `to` is aligned to
 * them. WHOLE vouches for both. One thread's additions to an address keep their order. */
template <int N, bool WHOLE = false>
FM_DEVICE void fm_accumulate(float *to, const float *values, int count = N) {
  static_assert(N == 1 || N == 2 || N == 4);
#if __CUDA_ARCH__ >= 900
  if (N > 1 && (WHOLE || (count >= N && (uintptr_t)to % sizeof(float[N]) == 0))) {
    if constexpr (N == 2)
      atomicAdd((float2 *)to, make_float2(values[0], values[1]));
    if constexpr (N == 4)
      atomicAdd((float4 *)to, make_float4(values[0], values[1], values[2], values[3]));
    return;
  }
#endif
#pragma unroll
  for (int i = 0; i < N; i++)
    if (WHOLE || i < count)
      atomicAdd(to + i, values[i]);
}

#endif
