/* gpu/numeric.cuh on AMD's GPUs, which are compiled for without contraction. */
#ifndef FM_GPU_AMD_NUMERIC_CUH
#define FM_GPU_AMD_NUMERIC_CUH

namespace fm_amd {

using f16_pair = _Float16 __attribute__((vector_size(4)));

/* gfx942 converts to FNUZ, where a code means half of what it does in OCP's FP8, there is no -0,
 * and NaN has another code. So the instruction gets half of the magnitude, and the rest is ours. */
template <fm_dtype TYPE> FM_DEVICE uint32_t pack_fp8(float first, float second) {
#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
#ifdef __gfx942__
  constexpr float UNIT = 0.5f;
#else
  constexpr float UNIT = 1;
#endif
  const auto magnitude = [](float x) {
    return fminf(fabsf(x), TYPE == FM_E4M3 ? FM_E4M3_MAX : FM_E5M2_MAX) * UNIT;
  };
  const auto finish = [](uint32_t code, float x) -> uint32_t {
    return isfinite(x) ? (code & 0x7f) | (fm_bits_of(x) >> 24 & 0x80) : FM_FP8_NAN;
  };
  const uint32_t codes =
      TYPE == FM_E4M3
          ? __builtin_amdgcn_cvt_pk_fp8_f32(magnitude(first), magnitude(second), 0, false)
          : __builtin_amdgcn_cvt_pk_bf8_f32(magnitude(first), magnitude(second), 0, false);
  return finish(codes, first) | finish(codes >> 8, second) << 8;
#else
  return fm_float_to_fp8(TYPE, first) | fm_float_to_fp8(TYPE, second) << 8;
#endif
}

} // namespace fm_amd

FM_DEVICE float fm_max_or_nan(float a, float b) {
  return __builtin_isunordered(a, b) ? fm_float_of(0x7fffffff) : fmaxf(a, b);
}

FM_DEVICE uint32_t fm_result_bits(float x) { return isnan(x) ? 0x7fffffff : fm_bits_of(x); }

FM_DEVICE uint32_t fm_canonical_bits(float x, float sign) {
  return fm_result_bits(fmaf(x, sign, 0.0f));
}

template <int N> FM_DEVICE void fm_fence_operand(float (&values)[N]) {
#pragma unroll
  for (float &value : values)
    asm volatile("" : "+v"(value)::"memory");
}

FM_DEVICE float fm_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
FM_DEVICE float fm_fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
FM_DEVICE float fm_rounded_product(float a, float b) { return a * b; }

/* The remainder keeps its sign even where it underflows. */
FM_DEVICE float fm_fma_round_down(float a, float b, float c) {
  const float nearest = fmaf(a, b, c);
  return nearest - (float)(fm_bits_of(fmaf(a, b, c - nearest)) >> 31);
}

/* Magnitudes order as their bits do, with NaN above infinity. */
template <fm_dtype> FM_DEVICE uint32_t fm_larger_in_pairs(uint32_t a, uint32_t b) {
  return max(a & 0x7fff, b & 0x7fff) | max(a & 0x7fff0000, b & 0x7fff0000);
}

/* The instruction takes a byte for each number. */
FM_DEVICE uint32_t fm_byte_perm(uint32_t low, uint32_t high, uint32_t numbers) {
  const uint32_t halves = (numbers & 0xff) | (numbers & 0xff00) << 8;
  return __builtin_amdgcn_perm(high, low, (halves | halves << 4) & 0x07070707);
}

FM_DEVICE uint32_t fm_pack_bf16(float first, float second) {
  return fm_float_to_bf16(first) | (uint32_t)fm_float_to_bf16(second) << 16;
}

/* Giving NaN one code also keeps a preceding fma from being rounded straight to f16. */
FM_DEVICE uint32_t fm_pack_f16(float first, float second) {
  const auto narrow = [](float x) { return (_Float16)fm_float_of(fm_result_bits(x)); };
  return __builtin_bit_cast(uint32_t, (fm_amd::f16_pair{narrow(first), narrow(second)}));
}

FM_DEVICE uint32_t fm_pack_e4m3(float first, float second) {
  return fm_amd::pack_fp8<FM_E4M3>(first, second);
}

template <fm_dtype TYPE> FM_DEVICE uint32_t fm_pack_fp8(float first, float second, float factor) {
  return fm_amd::pack_fp8<TYPE>(first * factor, second * factor);
}

FM_DEVICE float fm_widen_f16(uint16_t code) { return (float)__builtin_bit_cast(_Float16, code); }

/* Correcting what FNUZ's conversion makes of -0 and NaN would take longer than this. */
FM_DEVICE uint32_t fm_widen_pair(uint32_t codes) {
  using fm_amd::f16_pair;
  return __builtin_bit_cast(uint32_t, __builtin_bit_cast(f16_pair, fm_e4m3_in_f16_fields(codes)) *
                                          __builtin_bit_cast(f16_pair, 0x5c005c00));
}

FM_DEVICE uint32_t fm_widen_upper_pair(uint32_t codes) { return fm_widen_pair(codes >> 16); }

template <fm_dtype TYPE> FM_DEVICE uint32_t fm_widen_int4_pair(uint32_t codes) {
  using fm_amd::f16_pair;
  if constexpr (TYPE == FM_F16) /* as the last bits of 1024, less 1032 */
    return __builtin_bit_cast(uint32_t, __builtin_bit_cast(f16_pair, codes | 0x64006400) -
                                            __builtin_bit_cast(f16_pair, 0x64086408));
  else
    return fm_byte_perm(fm_bits_of((float)(codes & 0xff) - 8), fm_bits_of((float)(codes >> 16) - 8),
                        0x7632);
}

#endif
