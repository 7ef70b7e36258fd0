/* The functions of words.h where a word is two bf16, the first in its low half. The instructions
 * take subnormal operands and sums as zero. */
#ifndef FM_CPU_WORDS_BF16_H
#define FM_CPU_WORDS_BF16_H

#include "cpu/convert.h"

#define FM_WORD_DEPTH 2

FM_INLINE fm_vec fm_words_dot(fm_vec a, fm_vec b, fm_vec acc) {
#if FM_LANES == 16
  return _mm512_dpbf16_ps(acc, (__m512bh)a, (__m512bh)b);
#elif defined(FM_NEON)
  return vbfdotq_f32(acc, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
#else
  acc = fm_vec_fma((fm_vec)((fm_uvec)a << 16), (fm_vec)((fm_uvec)b << 16), acc);
  return fm_vec_fma((fm_vec)((fm_uvec)a & 0xffff0000), (fm_vec)((fm_uvec)b & 0xffff0000), acc);
#endif
}

FM_FORCE_INLINE fm_vec fm_words_from_fp8(fm_dtype dtype, const void *from) {
  fm_spare words;
  for (int i = 0; i < 2 * FM_LANES; i += FM_LANES)
    fm_uvec_store_u16(words.u16 + i, (fm_uvec)fm_vec_load_as(dtype, from, i, FM_LANES) >> 16);
  return fm_vec_load(words.f32);
}

#if FM_LANES == 16
/* Normal codes only need a new bias. NaN and the codes below 15 differ in their low five bits,
 * which index a table of what to add in its place. The values are times 2^exponent, from -117 to
 * 119. */
FM_INLINE fm_vec fm_words_from_shifted_e4m3(const void *from, int exponent) {
  typedef uint16_t halves __attribute__((vector_size(64)));
  enum { BIAS = 120 << 7 };
  const halves table = {0,    0x3af0, 0x3b60, 0x3b90, 0x3bc0, 0x3bd0, 0x3be0, 0x3bf0,
                        BIAS, BIAS,   BIAS,   BIAS,   BIAS,   BIAS,   BIAS,   0,
                        0,    0,      0,      0,      0,      0,      0,      0,
                        0,    0,      0,      0,      0,      0,      0,      0x77d0};
  const halves moves = (halves)((table > 0) & (table <= BIAS)); /* all but 0 and NaN */
  const halves code = (halves)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
  const __mmask32 in_table = _mm512_testn_epi16_mask((__m512i)(code + 1), _mm512_set1_epi16(0x70));
  const __m512i shift = _mm512_set1_epi16((int16_t)(exponent * 128));
  const halves shifted = (halves)(shift & (__m512i)moves) + table;
  const halves bias = (halves)_mm512_mask_permutexvar_epi16(
      (__m512i)((halves)shift + BIAS), in_table, (__m512i)code, (__m512i)shifted);
  return (fm_vec)((code << 4 & 0x87f0) + bias);
}

FM_INLINE fm_vec fm_words_from_e4m3(const void *from) {
  return fm_words_from_shifted_e4m3(from, 0);
}
#else
FM_INLINE fm_vec fm_words_from_e4m3(const void *from) { return fm_words_from_fp8(FM_E4M3, from); }
#endif

FM_FORCE_INLINE fm_vec fm_words_load(fm_dtype dtype, const void *row, int64_t offset,
                                     int64_t count) {
  const int64_t size = fm_float_size(dtype);
  fm_spare spare;
  const void *from = fm_padded((const char *)row + offset * size, count * size,
                               size * FM_LANES * FM_WORD_DEPTH, &spare);
  return dtype == FM_E4M3   ? fm_words_from_e4m3(from)
         : dtype == FM_E5M2 ? fm_words_from_fp8(dtype, from)
                            : fm_vec_load(from);
}

FM_INLINE fm_vec fm_words_round(fm_vec x) { return fm_vec_round_to_bf16(x); }

FM_INLINE fm_vec fm_words_join(const fm_vec terms[FM_WORD_DEPTH]) {
  return (fm_vec)((fm_uvec)terms[0] >> 16 | (fm_uvec)terms[1]);
}

FM_INLINE void fm_words_store_terms(fm_word *row, int64_t offset, fm_vec terms) {
  fm_uvec_store_u16((uint16_t *)row + offset, (fm_uvec)terms >> 16);
}

#endif
