/* The primitives of vec_generic.h for AVX-512. */
#ifndef FM_CPU_VEC_AVX512_H
#define FM_CPU_VEC_AVX512_H

#include "cpu/lanes.h"

#include <immintrin.h>

FM_INLINE fm_vec fm_vec_splat(float x) { return _mm512_set1_ps(x); }
FM_INLINE fm_vec fm_vec_fma(fm_vec a, fm_vec b, fm_vec c) { return _mm512_fmadd_ps(a, b, c); }
FM_INLINE fm_vec fm_vec_fused(fm_vec a, fm_vec b, fm_vec c) { return fm_vec_fma(a, b, c); }
FM_INLINE fm_vec fm_vec_max(fm_vec a, fm_vec b) { return _mm512_max_ps(a, b); }
FM_INLINE fm_vec fm_vec_min(fm_vec a, fm_vec b) { return _mm512_min_ps(a, b); }

FM_INLINE fm_ivec fm_ivec_max(fm_ivec a, fm_ivec b) {
  return (fm_ivec)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

FM_INLINE void fm_vec_zip(fm_vec a, fm_vec b, fm_vec *low, fm_vec *high) {
  const fm_ivec order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  *low = _mm512_permutex2var_ps(a, (__m512i)order, b);
  *high = _mm512_permutex2var_ps(a, (__m512i)(order + 8), b);
}

FM_INLINE fm_vec fm_vec_swap(fm_vec x, int apart) {
  const fm_ivec lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return _mm512_permutexvar_ps((__m512i)(lanes ^ apart), x);
}

FM_INLINE fm_vec fm_vec_from_e2m1(fm_uvec codes) {
  return _mm512_permutexvar_ps((__m512i)codes, (fm_vec){FM_E2M1_VALUES});
}

FM_INLINE fm_vec fm_vec_load_bf16(const uint16_t *from) {
  const __m256i codes = _mm256_loadu_si256((const __m256i_u *)from);
  return (fm_vec)((fm_uvec)_mm512_cvtepu16_epi32(codes) << 16);
}

FM_INLINE fm_vec fm_vec_load_f16(const uint16_t *from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i_u *)from));
}

/* Through f16, as vec_avx2.h explains. */
FM_INLINE fm_vec fm_vec_load_e4m3(const uint8_t *from) {
  const __m128i codes = _mm_loadu_si128((const __m128i_u *)from);
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7);
  const __m256i carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
  return _mm512_cvtph_ps(shifted ^ (carried & _mm256_set1_epi16(0x4000))) * 256.0f;
}

FM_INLINE void fm_uvec_store_u16(uint16_t *to, fm_uvec x) {
  _mm256_storeu_si256((__m256i_u *)to, _mm512_cvtepi32_epi16((__m512i)x));
}

FM_INLINE void fm_uvec_store_u8(uint8_t *to, fm_uvec x) {
  _mm_storeu_si128((__m128i_u *)to, _mm512_cvtepi32_epi8((__m512i)x));
}

FM_INLINE uint32_t fm_ivec_at_least(fm_ivec a, fm_ivec b) {
  /* GCC 12 would fold the widening into the comparison, and may then spill 16 bits and reload 32.
   */
  uint32_t bits = 0;
  __asm__("kmovw %1, %0" : "=r"(bits) : "k"(_mm512_cmpge_epi32_mask((__m512i)a, (__m512i)b)));
  return bits;
}

FM_INLINE fm_ivec fm_ivec_count_above(fm_ivec counts, fm_ivec a, fm_ivec b) {
  const __mmask16 above = _mm512_cmpgt_epi32_mask((__m512i)a, (__m512i)b);
  return (fm_ivec)_mm512_mask_add_epi32((__m512i)counts, above, (__m512i)counts,
                                        _mm512_set1_epi32(1));
}

/* Compresses in a register, because the form that writes to memory is microcoded on Zen 4. */
FM_INLINE int64_t fm_ivec_store_chosen(int32_t *to, fm_ivec x, uint32_t chosen) {
  _mm512_storeu_si512(to, _mm512_mask_compress_epi32((__m512i)x, (__mmask16)chosen, (__m512i)x));
  return __builtin_popcount(chosen);
}

#endif
