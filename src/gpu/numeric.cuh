/* Arithmetic and conversions that differ between vendors. Pairs hold their first element in the low
 * bits. */
#ifndef FM_GPU_NUMERIC_CUH
#define FM_GPU_NUMERIC_CUH

#include "core/convert.h"
#include "gpu/warp.cuh"

constexpr float FM_LOG2_E = 1.4426950408889634f;
constexpr float FM_LN_2 = 0.6931471805599453f;

/* Unlike fmaxf, keeps a NaN. */
FM_DEVICE float fm_max_or_nan(float a, float b);

FM_DEVICE float fm_relu(float x) { return fm_max_or_nan(x, 0); }

/* Turns the infinities into NaN, which fmaxf passes over and e4m3 can hold. */
FM_DEVICE float fm_finite_or_nan(float x) { return fmaf(x, 0.0f, x); }

/* The bits of a product or a sum, with one NaN, 0x7fffffff. */
FM_DEVICE uint32_t fm_result_bits(float x);

/* The bits of x * sign, with that NaN and one zero, +0. */
FM_DEVICE uint32_t fm_canonical_bits(float x, float sign);

/* A compiler barrier for registers: neither the values' computation nor their use moves across
 * it. */
template <int N> FM_DEVICE void fm_fence_operand(float (&values)[N]);

/* One instruction each, good to an ulp or two. A subnormal result is 0. */
FM_DEVICE float fm_exp2(float x);
FM_DEVICE float fm_fast_reciprocal(float x);

/* A product that the compiler will not fuse with a following sum. */
FM_DEVICE float fm_rounded_product(float a, float b);

/* For a whole c: floor(a * b) + c if that is from 2^23 to 2^24, and otherwise about that. */
FM_DEVICE float fm_fma_round_down(float a, float b, float c);

/* For each bf16 or f16 element of two pairs, the larger magnitude, or NaN if either is. The signs
 * of the result are unspecified. */
template <fm_dtype TYPE> FM_DEVICE uint32_t fm_larger_in_pairs(uint32_t a, uint32_t b);

/* Byte i of the result is the one of low's and high's eight that nibble i of `numbers` names. */
FM_DEVICE uint32_t fm_byte_perm(uint32_t low, uint32_t high, uint32_t numbers);

FM_DEVICE uint32_t fm_pack_bf16(float first, float second);
FM_DEVICE uint32_t fm_pack_f16(float first, float second);

FM_DEVICE uint32_t fm_narrow_pair(fm_dtype dtype, float first, float second) {
  return dtype == FM_BF16 ? fm_pack_bf16(first, second) : fm_pack_f16(first, second);
}

/* Of values that are finite, and then saturate, or NaN. */
FM_DEVICE uint32_t fm_pack_e4m3(float first, float second);

/* fm_float_to_fp8 of two products, which do not overflow f32. */
template <fm_dtype TYPE> FM_DEVICE uint32_t fm_pack_fp8(float first, float second, float factor);

FM_DEVICE float fm_widen_f16(uint16_t code);

/* A pair of f16 from a word's lower or upper two e4m3 codes. */
FM_DEVICE uint32_t fm_widen_pair(uint32_t codes);
FM_DEVICE uint32_t fm_widen_upper_pair(uint32_t codes);

/* A pair of bf16 or f16 from a pair of int4 codes, which are value + 8. */
template <fm_dtype TYPE> FM_DEVICE uint32_t fm_widen_int4_pair(uint32_t codes);

/* For GPUs that cannot convert e4m3. Moved into f16's fields, a code stands for 2^-8 of its value;
 * only NaN's carries into the top bit. */
FM_DEVICE uint32_t fm_e4m3_in_f16_fields(uint32_t codes) {
  const uint32_t spread = fm_byte_perm(codes, 0, 0x1404);
  const uint32_t magnitudes = spread >> 1 & 0x3f803f80;
  return (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
}

#ifdef FM_WITH_HIP
#include "gpu/amd/numeric.cuh"
#else
#include "gpu/nvidia/numeric.cuh"
#endif

#endif
