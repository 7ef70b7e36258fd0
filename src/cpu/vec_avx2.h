/* The primitives of vec_generic.h for AVX2. */
#ifndef FM_CPU_VEC_AVX2_H
#define FM_CPU_VEC_AVX2_H

#include "cpu/lanes.h"

#include <immintrin.h>

FM_INLINE fm_vec fm_vec_splat(float x) { return _mm256_set1_ps(x); }
FM_INLINE fm_vec fm_vec_fma(fm_vec a, fm_vec b, fm_vec c) { return _mm256_fmadd_ps(a, b, c); }
FM_INLINE fm_vec fm_vec_fused(fm_vec a, fm_vec b, fm_vec c) { return fm_vec_fma(a, b, c); }
FM_INLINE fm_vec fm_vec_max(fm_vec a, fm_vec b) { return _mm256_max_ps(a, b); }
FM_INLINE fm_vec fm_vec_min(fm_vec a, fm_vec b) { return _mm256_min_ps(a, b); }

FM_INLINE fm_ivec fm_ivec_max(fm_ivec a, fm_ivec b) {
  return (fm_ivec)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

FM_INLINE void fm_vec_zip(fm_vec a, fm_vec b, fm_vec *low, fm_vec *high) {
  const __m256 even_quarters = _mm256_unpacklo_ps(a, b);
  const __m256 odd_quarters = _mm256_unpackhi_ps(a, b);
  *low = _mm256_permute2f128_ps(even_quarters, odd_quarters, 0x20);
  *high = _mm256_permute2f128_ps(even_quarters, odd_quarters, 0x31);
}

FM_INLINE fm_vec fm_vec_swap(fm_vec x, int apart) {
  return _mm256_permutevar8x32_ps(x, (__m256i)((fm_ivec){0, 1, 2, 3, 4, 5, 6, 7} ^ apart));
}

FM_INLINE fm_vec fm_vec_from_e2m1(fm_uvec codes) {
  const fm_vec magnitude = _mm256_permutevar8x32_ps((fm_vec){FM_E2M1_MAGNITUDES}, (__m256i)codes);
  return (fm_vec)((fm_uvec)magnitude | codes >> 3 << 31);
}

FM_INLINE fm_vec fm_vec_load_bf16(const uint16_t *from) {
  return (fm_vec)((fm_uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i_u *)from)) << 16);
}

FM_INLINE fm_vec fm_vec_load_f16(const uint16_t *from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)from));
}

/* Shifted into an f16, a code is its value / 256 once the copy of the sign in bit 14 is cleared.
 * Only NaN's magnitude carries into that bit, which then ends up set and makes an f16 NaN. */
FM_INLINE fm_vec fm_vec_load_e4m3(const uint8_t *from) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7);
  const __m128i carried = _mm_add_epi16(shifted, _mm_set1_epi16(0x80));
  return _mm256_cvtph_ps(shifted ^ (carried & _mm_set1_epi16(0x4000))) * 256.0f;
}

FM_INLINE __m128i fm_avx2_narrow(fm_uvec x) {
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                          _mm256_extracti128_si256((__m256i)x, 1));
}

FM_INLINE void fm_uvec_store_u16(uint16_t *to, fm_uvec x) {
  _mm_storeu_si128((__m128i_u *)to, fm_avx2_narrow(x));
}

FM_INLINE void fm_uvec_store_u8(uint8_t *to, fm_uvec x) {
  const __m128i halves = fm_avx2_narrow(x);
  _mm_storeu_si64(to, _mm_packus_epi16(halves, halves));
}

FM_INLINE uint32_t fm_ivec_at_least(fm_ivec a, fm_ivec b) {
  return (uint32_t)_mm256_movemask_ps((__m256)(a < b)) ^ 0xff;
}

FM_INLINE fm_ivec fm_ivec_count_above(fm_ivec counts, fm_ivec a, fm_ivec b) {
  return counts - (a > b);
}

FM_INLINE int64_t fm_ivec_store_chosen(int32_t *to, fm_ivec x, uint32_t chosen) {
  const uint64_t chosen_bytes = _pdep_u64(chosen, 0x0101010101010101) * 0xff;
  const uint64_t sources = _pext_u64(0x0706050403020100, chosen_bytes);
  const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)sources));
  _mm256_storeu_si256((__m256i_u *)to, _mm256_permutevar8x32_epi32((__m256i)x, order));
  return __builtin_popcount(chosen);
}

#endif
