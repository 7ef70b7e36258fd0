/* 4-bit codes as pairs of 16-bit numbers, exactly. A code's bits go into the low fields of such a
 * number, and one instruction brings it to size. */
#ifndef FM_GEMM_SM90_WIDEN_CUH
#define FM_GEMM_SM90_WIDEN_CUH

#include "gemm/sm90/mxfp4.cuh"

namespace fm_gemm_on_sm90 {

/* An FP4 code in these fields of a bf16 is 2^-126 times its value. */
constexpr uint32_t FP4_FIELDS = 0x81c081c0;
constexpr uint32_t EXPONENT_OF_BOTH = 0x00800080;

/* A value under its scale is widened to a part in so many, at which bf16 holds every one. */
constexpr float MXFP4_UNIT = 4, NVFP4_UNIT = 256;
constexpr uint32_t MXFP4_MULTIPLIER = (127 + 124) * EXPONENT_OF_BOTH; /* for a scale of 1 */
/* With a larger ue8m0 code the multiplier overflows, so the scale takes a second multiply. */
constexpr uint32_t LARGEST_MULTIPLIED = 130;

FM_DEVICE bool has_large_code(uint32_t codes) {
  constexpr uint32_t LOW_BITS = 127 * EACH_BYTE;
  return ((codes & LOW_BITS) + (255 - LARGEST_MULTIPLIED) * EACH_BYTE) & codes & ~LOW_BITS;
}

FM_DEVICE uint32_t multiplier_of(uint32_t code) { return (code + 124) * EXPONENT_OF_BOTH; }

FM_DEVICE uint32_t scale_as_pair(uint32_t code) {
  return (fm_bits_of(fm_ue8m0_to_float((uint8_t)code)) >> 16) * 0x00010001;
}

/* Of two e4m3 scales, one in each half. */
FM_DEVICE uint32_t nvfp4_multipliers(uint32_t two) {
  const uint32_t pair = fm_widen_pair(two);
  return fm_pack_bf16(fm_widen_f16((uint16_t)pair) * (0x1p126f / NVFP4_UNIT),
                      fm_widen_f16((uint16_t)(pair >> 16)) * (0x1p126f / NVFP4_UNIT));
}

/* In a form that ptxas folds into the instruction that uses it. */
FM_DEVICE uint32_t half_twice(uint32_t pair, int half) {
  if (half)
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  else
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  return pair;
}

FM_DEVICE uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <fm_dtype TYPE> FM_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (TYPE == FM_F16)
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

/* An int4 code is a subnormal number, which no single multiplier brings back to 1. */
template <fm_dtype TYPE> constexpr float INT4_UNIT = TYPE == FM_F16 ? 512 : 64;
/* For a code in bits 0 to 3 of the low half, and one in bits 4 to 7 of the high half. */
template <fm_dtype TYPE>
constexpr uint32_t INT4_MULTIPLIERS = TYPE == FM_F16 ? 0x68007800 : 0x7d007f00;

template <fm_dtype TYPE> FM_DEVICE uint16_t int4_addend(int zero_point) {
  const float value = (float)-zero_point / INT4_UNIT<TYPE>;
  return TYPE == FM_F16 ? fm_float_to_f16(value) : (uint16_t)(fm_bits_of(value) >> 16);
}

/* wgmma gives a lane the two codes in one byte of each word. `operands` has a multiplier in each
 * half for FP4, and an addend in its low half for int4. */
template <fm_dtype TYPE, fm_format B>
FM_DEVICE uint32_t widen_own_byte(uint32_t word, uint32_t operands, int half) {
  const uint32_t own = fm_lane() % 4 * 0x1111;
  if constexpr (B == FM_FORMAT_FP4)
    return multiply_bf16(permute_bytes(word << 4, word, 0xc480 + own) << 2 & FP4_FIELDS,
                         half_twice(operands, half));
  else
    return multiply_add<TYPE>(fm_byte_perm(word, 0, own) & 0x00f0000f, INT4_MULTIPLIERS<TYPE>,
                              half_twice(operands, 0));
}

/* The two fragments for a stage's 32 of K of that number, under the words of the lane's rows. */
template <class T>
FM_DEVICE void widen(fm_mma_fragment *fragments, const typename T::stage_values &values, int column,
                     int number, const uint32_t (&words)[2]) {
  uint4 codes[2];
#pragma unroll
  for (int r = 0; r < 2; r++)
    codes[r] = *(const uint4 *)(codes_at<T>(values, column, number) + 8 * r * T::B_WIDTH);
#pragma unroll
  for (int i = 0; i < 8; i++)
    fragments[i / 4].pairs[i % 4] =
        widen_own_byte<T::TYPE, T::B>((&codes[i % 2].x)[i / 2], words[i % 2], i / 4);
}

/* Issues the wgmmas of fragments that start there, by as many rows of a as `sums` is for. */
template <class T, int VALUES, int COUNT>
FM_DEVICE void multiply_widened(float (&sums)[VALUES], fm_mma_fragment (&fragments)[COUNT],
                                const typename T::stage_values &values, int number,
                                bool accumulates) {
  fence_fragments(fragments);
  const fm_smem_desc<FM_BOX_BYTES> a(fm_shared_address(values.a));
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    fm_wgmma_rs_any_width<T::TYPE>(
        sums, fragments[i],
        a.at((2 * number + i) / 4 * sizeof values.a[0] + (2 * number + i) % 4 * 32),
        accumulates || i > 0);
  fm_wgmma_commit();
}

} // namespace fm_gemm_on_sm90

#endif
