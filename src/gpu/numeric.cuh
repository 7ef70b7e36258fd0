/* Arithmetic and conversions that GPUs spell differently. */
#ifndef FM_GPU_NUMERIC_CUH
#define FM_GPU_NUMERIC_CUH

#include "core/dtype.h"
#include "gpu/wave.cuh"

#include <cuda_fp8.h>

constexpr float FM_LOG2_E = 1.4426950408889634f;
constexpr float FM_LN_2 = 0.6931471805599453f;

/* Unlike fmaxf, keeps a NaN. */
FM_DEVICE float fm_max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

FM_DEVICE float fm_relu(float x) { return fm_max_or_nan(x, 0); }

/* Turns the infinities into NaN, which fmaxf passes over and e4m3 can hold. */
FM_DEVICE float fm_finite_or_nan(float x) { return fmaf(x, 0.0f, x); }

/* The bits of x * sign, with one zero, +0, and one NaN, 0x7fffffff: all that NVIDIA's fma makes. */
FM_DEVICE uint32_t fm_canonical_bits(float x, float sign) {
  uint32_t bits;
  asm("fma.rn.f32 %0, %1, %2, 0f00000000;" : "=r"(bits) : "f"(x), "f"(sign));
  return bits;
}

/* Has the values computed here: the compiler may not move their making or their use across. */
template <int N> FM_DEVICE void fm_pin(float (&values)[N]) {
#pragma unroll
  for (float &value : values)
    asm volatile("" : "+f"(value)::"memory");
}

FM_DEVICE float fm_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/* A product that the compiler will not fuse with a following sum. */
FM_DEVICE float fm_rounded_product(float a, float b) { return __fmul_rn(a, b); }

FM_DEVICE float fm_fma_round_down(float a, float b, float c) { return __fmaf_rd(a, b, c); }

/* Pairs hold their first element in the low bits. */
FM_DEVICE uint32_t fm_pack_bf16(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

/* Finite values saturate. */
FM_DEVICE uint32_t fm_pack_e4m3(float first, float second) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2(make_float2(first, second), __NV_SATFINITE, __NV_E4M3);
#else
  return fm_float_to_e4m3(first) | fm_float_to_e4m3(second) << 8;
#endif
}

FM_DEVICE float fm_widen_f16(uint16_t code) { return __half2float(__ushort_as_half(code)); }

FM_DEVICE uint32_t fm_e4m3_pair_to_f16(uint32_t pair) {
  const __half2_raw wide = __nv_cvt_fp8x2_to_halfraw2((__nv_fp8x2_storage_t)pair, __NV_E4M3);
  return wide.x | (uint32_t)wide.y << 16;
}

#endif
