/* The amax and the encoding of a lane's runs of elements, for any format. */
#ifndef FM_QUANT_ENCODE_CUH
#define FM_QUANT_ENCODE_CUH

#include "gpu/convert.cuh"
#include "gpu/numeric.cuh"
#include "quant/blocks.h"

constexpr int FM_QUANTIZE_RUN = 16;
using fm_run_floats = fm_lane_floats<FM_QUANTIZE_RUN>;

/* For each element of two words, the larger magnitude with any sign, or NaN if either is. */
template <fm_dtype TYPE> FM_DEVICE uint32_t fm_larger_magnitudes(uint32_t a, uint32_t b) {
  if constexpr (TYPE == FM_F32)
    return fm_bits_of(fm_max_or_nan(fabsf(fm_float_of(a)), fabsf(fm_float_of(b))));
  else
    return fm_larger_in_pairs<TYPE>(a, b);
}

/* Compares the words as stored, and looks at single elements only if one is not finite. */
template <int RUNS, fm_dtype TYPE>
FM_DEVICE uint32_t fm_amax_bits_of(fm_format format,
                                   const fm_lane_codes<TYPE, FM_QUANTIZE_RUN> *runs) {
  fm_lane_codes<TYPE, TYPE == FM_F32 ? 1 : 2> largest = {};
#pragma unroll
  for (int i = 0; i < RUNS; i++)
#pragma unroll
    for (const uint32_t word : runs[i].codes.word)
      largest.codes.word[0] = fm_larger_magnitudes<TYPE>(largest.codes.word[0], word);
  uint32_t amax_bits = 0;
#pragma unroll
  for (const float x : largest.widen().at)
    amax_bits = max(amax_bits, fm_bits_of(x) & 0x7fffffff);
  if (__builtin_expect(amax_bits < FM_INFINITY_BITS || fm_format_bits(format) == 4, 1))
    return amax_bits;
  float amax = 0;
#pragma unroll
  for (int i = 0; i < RUNS; i++)
    amax = fmaxf(amax, runs[i].widen().largest_finite());
  return fm_bits_of(amax);
}

template <fm_dtype TYPE>
FM_DEVICE fm_packet<FM_QUANTIZE_RUN / 4, uint8_t> fm_run_to_fp8(const fm_run_floats &x,
                                                                float factor) {
  fm_packet<FM_QUANTIZE_RUN / 4, uint8_t> codes = {};
#pragma unroll
  for (int i = 0; i < FM_QUANTIZE_RUN; i += 2)
    codes.word[i / 4] |= fm_pack_fp8<TYPE>(x.at[i], x.at[i + 1], factor) << i % 4 * 8;
  return codes;
}

/* Adding 2^23 rounds, and leaves a code in the lowest bits. */
FM_DEVICE uint32_t fm_eight_to_int4(const fm_lane_floats<8> &x) {
  uint32_t codes = 0;
#pragma unroll
  for (int i = 7; i >= 0; i--)
    codes = codes * 16 + fm_bits_of(fminf(x.at[i], 7) + (0x1p23f + 8));
  return codes - fm_bits_of(0x1p23f) * 0x11111111;
}

template <fm_format FORMAT>
FM_DEVICE fm_packet<FM_QUANTIZE_RUN / 8, uint8_t> fm_run_to_nibbles(const fm_run_floats &x,
                                                                    float factor) {
  fm_packet<FM_QUANTIZE_RUN / 8, uint8_t> codes;
#pragma unroll
  for (int word = 0; word < FM_QUANTIZE_RUN / 8; word++) {
    fm_lane_floats<8> scaled;
#pragma unroll
    for (int i = 0; i < 8; i++)
      scaled.at[i] = fm_rounded_product(x.at[8 * word + i], factor);
    codes.word[word] =
        FORMAT == FM_FORMAT_FP4 ? scaled.to_e2m1(1).word[0] : fm_eight_to_int4(scaled);
  }
  return codes;
}

/* Stores at most `count` codes of x * factor, or zeros if `factor` is NaN. */
template <bool WHOLE>
FM_DEVICE void fm_encode_run(fm_format format, const fm_run_floats &x, float factor, uint8_t *to,
                             int count) {
  const auto store = [&](auto codes, int bytes) {
#pragma unroll
    for (uint32_t &word : codes.word)
      word = isnan(factor) ? fm_zeros_byte(format) * 0x01010101u : word;
    codes.template store<WHOLE>(to, bytes);
  };
  if (fm_format_bits(format) == 8)
    store(format == FM_FORMAT_E4M3 ? fm_run_to_fp8<FM_E4M3>(x, factor)
                                   : fm_run_to_fp8<FM_E5M2>(x, factor),
          count);
  else
    store(format == FM_FORMAT_FP4 ? fm_run_to_nibbles<FM_FORMAT_FP4>(x, factor)
                                  : fm_run_to_nibbles<FM_FORMAT_INT4>(x, factor),
          count >> 1);
}

#endif
