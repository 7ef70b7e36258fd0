/* gpu/numeric.cuh on NVIDIA's GPUs. */
#ifndef FM_GPU_NVIDIA_NUMERIC_CUH
#define FM_GPU_NVIDIA_NUMERIC_CUH

#include <cuda_fp8.h>

FM_DEVICE float fm_max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

/* Their arithmetic makes no other NaN. */
FM_DEVICE uint32_t fm_result_bits(float x) { return fm_bits_of(x); }

FM_DEVICE uint32_t fm_canonical_bits(float x, float sign) {
  uint32_t bits;
  asm("fma.rn.f32 %0, %1, %2, 0f00000000;" : "=r"(bits) : "f"(x), "f"(sign));
  return bits;
}

template <int N> FM_DEVICE void fm_fence_operand(float (&values)[N]) {
#pragma unroll
  for (float &value : values)
    asm volatile("" : "+f"(value)::"memory");
}

FM_DEVICE float fm_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FM_DEVICE float fm_fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FM_DEVICE float fm_rounded_product(float a, float b) { return __fmul_rn(a, b); }

FM_DEVICE float fm_fma_round_down(float a, float b, float c) { return __fmaf_rd(a, b, c); }

template <fm_dtype TYPE> FM_DEVICE uint32_t fm_larger_in_pairs(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
  if constexpr (TYPE == FM_BF16)
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  if constexpr (TYPE == FM_BF16)
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(a) : "r"(a & 0x7fff7fff), "r"(b & 0x7fff7fff));
  else
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(a) : "r"(a & 0x7fff7fff), "r"(b & 0x7fff7fff));
#endif
  return a;
}

FM_DEVICE uint32_t fm_byte_perm(uint32_t low, uint32_t high, uint32_t numbers) {
  return __byte_perm(low, high, numbers);
}

FM_DEVICE uint32_t fm_pack_bf16(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

FM_DEVICE uint32_t fm_pack_f16(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

FM_DEVICE uint32_t fm_pack_e4m3(float first, float second) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2(make_float2(first, second), __NV_SATFINITE, __NV_E4M3);
#else
  return fm_float_to_e4m3(first) | fm_float_to_e4m3(second) << 8;
#endif
}

template <fm_dtype TYPE> FM_DEVICE uint32_t fm_pack_fp8(float first, float second, float factor) {
#if __CUDA_ARCH__ >= 890
  const float2 pair = {fm_finite_or_nan(first) * factor, fm_finite_or_nan(second) * factor};
  return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, TYPE == FM_E4M3 ? __NV_E4M3 : __NV_E5M2);
#else
  return fm_float_to_fp8(TYPE, fm_rounded_product(first, factor)) |
         fm_float_to_fp8(TYPE, fm_rounded_product(second, factor)) << 8;
#endif
}

FM_DEVICE float fm_widen_f16(uint16_t code) { return __half2float(__ushort_as_half(code)); }

/* The toolkit's emulation for older GPUs branches. */
FM_DEVICE uint32_t fm_widen_pair(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  const __half2_raw wide = __nv_cvt_fp8x2_to_halfraw2((__nv_fp8x2_storage_t)codes, __NV_E4M3);
  return wide.x | (uint32_t)wide.y << 16;
#else
  uint32_t pair = fm_e4m3_in_f16_fields(codes);
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x5c005c00), "r"(0x80008000));
  return pair;
#endif
}

/* Spelled this way, it takes no shift. */
FM_DEVICE uint32_t fm_widen_upper_pair(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  uint32_t pair;
  asm("{ .reg .b16 lower, upper; mov.b32 {lower, upper}, %1; cvt.rn.f16x2.e4m3x2 %0, upper; }"
      : "=r"(pair)
      : "r"(codes));
  return pair;
#else
  return fm_widen_pair(codes >> 16);
#endif
}

/* The codes become the last bits of 1024 or 128, whose last bit is worth 1. */
template <fm_dtype TYPE> FM_DEVICE uint32_t fm_widen_int4_pair(uint32_t codes) {
  uint32_t pair;
  if constexpr (TYPE == FM_F16)
    asm("fma.rn.f16x2 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(codes | 0x64006400), "r"(0x3c003c00), "r"(0xe408e408));
  else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(codes | 0x43004300), "r"(0x3f803f80), "r"(0xc308c308));
  return pair;
}

#endif
