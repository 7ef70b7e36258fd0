/* Atomic adds of fp32 numbers in global memory. */
#ifndef FM_GPU_ACCUMULATE_CUH
#define FM_GPU_ACCUMULATE_CUH

#include "gpu/warp.cuh"

/* Adds four values, at an address aligned to them. One thread's additions to an address keep their
 * order. */
FM_DEVICE void fm_accumulate(float *to, float4 x) {
#if __CUDA_ARCH__ >= 900
  atomicAdd((float4 *)to, x);
#else
  atomicAdd(to, x.x);
  atomicAdd(to + 1, x.y);
  atomicAdd(to + 2, x.z);
  atomicAdd(to + 3, x.w);
#endif
}

/* The same for the first `count` of them, anywhere. */
FM_DEVICE void fm_accumulate(float *to, float4 x, int count) {
  if (count >= 4 && (uintptr_t)to % sizeof x == 0)
    return fm_accumulate(to, x);
  const float values[] = {x.x, x.y, x.z, x.w};
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (i < count)
      atomicAdd(to + i, values[i]);
}

#endif
