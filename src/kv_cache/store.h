/* The definition of writing a row to a cache. store_cpu.h and store.cuh give the same bytes. */
#ifndef FM_KV_CACHE_STORE_H
#define FM_KV_CACHE_STORE_H

#include "kv_cache/cache.h"

#define FM_E2M1_MAX 6.0f

/* max(amax, least_amax) / 448 rounded up to a power of two, for a finite amax. 448 is 1.75 * 2^8,
 * so the sum carries into the exponent just when the significand is above 1.75. */
FM_INLINE float fm_kv_choose_scale(const fm_kv_cache *cache, float amax) {
  const uint32_t bits = fm_bits_of(fmaxf(amax, cache->encoding.least_amax));
  return fm_float_of(((bits + 0x1fffff) & 0x7f800000) - (8u << 23));
}

/* 1 / scale, for a scale from fm_kv_choose_scale. */
FM_INLINE float fm_kv_invert_scale(float scale) {
  return fm_float_of((254u << 23) - fm_bits_of(scale));
}

/* Sets the scale of the e4m3 code at d to a power of two. */
FM_INLINE void fm_kv_set_scale(const fm_kv_cache *cache, fm_kv_row row, int32_t d, float scale) {
  const int32_t block = d >> cache->encoding.block_log2;
  if (cache->encoding.scale_type == FM_KV_F32_SCALES)
    ((float *)row.scales)[block] = scale;
  else
    row.scales[block] = (uint8_t)(fm_bits_of(scale) >> 23);
}

/* The e4m3 scale of a block of FP4, whose amax is infinite if an element is not finite. */
FM_INLINE uint8_t fm_kv_choose_fp4_scale(const fm_kv_cache *cache, float amax) {
  return fm_float_to_e4m3(fmaxf(amax, cache->encoding.least_amax) * (1 / FM_E2M1_MAX));
}

FM_INLINE float fm_kv_magnitude_or_inf(float x) { return isnan(x) ? INFINITY : fabsf(x); }

FM_INLINE uint32_t fm_kv_fp4_code(float x, float scale) {
  return isnan(scale) ? 0 : fm_float_to_e2m1(fminf(fmaxf(x / scale, -FM_E2M1_MAX), FM_E2M1_MAX));
}

static inline void fm_kv_store_fp4_reference(const fm_kv_cache *cache, fm_kv_row row, int32_t first,
                                             int32_t end, const float *x) {
  float amax = 0;
  for (int32_t d = first; d < end; d++)
    amax = fmaxf(amax, fm_kv_magnitude_or_inf(x[d]));
  row.scales[first / fm_kv_block(cache)] = fm_kv_choose_fp4_scale(cache, amax);
  const float scale = fm_kv_scale(cache, row, first, 1);
  for (int32_t d = first; d < end; d += 2)
    row.data[d / 2] = (uint8_t)(fm_kv_fp4_code(x[d], scale) | fm_kv_fp4_code(x[d + 1], scale) << 4);
}

static inline void fm_kv_store_fp8_reference(const fm_kv_cache *cache, fm_kv_row row, int32_t first,
                                             int32_t end, const float *x) {
  float amax = 0;
  for (int32_t d = first; d < end; d++)
    if (isfinite(x[d]))
      amax = fmaxf(amax, fabsf(x[d]));
  if (!fm_kv_is_e4m3(cache))
    fm_kv_set_scale(cache, row, first, fm_kv_choose_scale(cache, amax));
  const float scale = fm_kv_scale(cache, row, first, 1);
  for (int32_t d = first; d < end; d++)
    row.data[d] = fm_float_to_e4m3(x[d] / scale);
}

/* Writes the cache's `dim` elements of x to a slot, unless it is outside the cache. For FM_KV_E4M3,
 * they have been divided by its scale. */
static inline void fm_kv_store_reference(const fm_kv_cache *cache, int32_t slot, const float *x) {
  if (!fm_kv_has_slot(cache, slot))
    return;
  const fm_kv_row row = fm_kv_locate(cache, slot);
  const int32_t codes = cache->codes;
  for (int32_t first = 0; first < codes; first += fm_kv_block(cache)) {
    const int32_t end = (int32_t)fm_min(first + fm_kv_block(cache), codes);
    if (cache->encoding.fp4)
      fm_kv_store_fp4_reference(cache, row, first, end, x);
    else
      fm_kv_store_fp8_reference(cache, row, first, end, x);
  }
  for (int32_t d = codes; d < cache->dim; d++)
    fm_kv_tail(cache, row)[d - codes] = fm_float_to_bf16(isfinite(x[d]) ? x[d] : NAN);
}

#endif
