/* The definition of writing a row to a cache. store_cpu.h and store.cuh give the same bytes. */
#ifndef FM_KV_CACHE_STORE_H
#define FM_KV_CACHE_STORE_H

#include "kv_cache/cache.h"

/* Codes under one scale, in an FP8 format. */
FM_INLINE int32_t fm_kv_block(const fm_kv_cache *cache) {
  return cache->format == FM_KV_V32 ? FM_V32_BLOCK : FM_V4_BLOCK;
}

/* max(amax / 448, 1e-4) rounded up to a power of two, for a finite amax. 448 is 1.75 * 2^8, so the
 * sum carries into the exponent just when the significand is above 1.75. */
FM_INLINE float fm_kv_choose_scale(float amax) {
  const uint32_t bits = fm_bits_of(fmaxf(amax, FM_E4M3_MAX * 1e-4f));
  return fm_float_of(((bits + 0x1fffff) & 0x7f800000) - (8u << 23));
}

/* 1 / scale, for a scale from fm_kv_choose_scale. */
FM_INLINE float fm_kv_invert_scale(float scale) {
  return fm_float_of((254u << 23) - fm_bits_of(scale));
}

/* Sets the scale of the code at d to a power of two. */
FM_INLINE void fm_kv_set_scale(const fm_kv_cache *cache, fm_kv_row row, int32_t d, float scale) {
  if (cache->format == FM_KV_V32)
    ((float *)row.scales)[d / FM_V32_BLOCK] = scale;
  else
    row.scales[d / FM_V4_BLOCK] = (uint8_t)(fm_bits_of(scale) >> 23);
}

/* Writes the cache's `dim` elements of x to a slot, unless it is outside the cache. */
static inline void fm_kv_store_reference(const fm_kv_cache *cache, int32_t slot, const float *x) {
  if (!fm_kv_has_slot(cache, slot))
    return;
  const fm_kv_row row = fm_kv_locate(cache, slot);
  const int32_t codes = cache->codes;
  for (int32_t first = 0; first < codes; first += fm_kv_block(cache)) {
    const int32_t end = first + fm_kv_block(cache);
    float amax = 0;
    for (int32_t d = first; d < end; d++)
      if (isfinite(x[d]))
        amax = fmaxf(amax, fabsf(x[d]));
    const float scale = fm_kv_choose_scale(amax);
    fm_kv_set_scale(cache, row, first, scale);
    for (int32_t d = first; d < end; d++)
      row.data[d] = fm_float_to_e4m3(x[d] / scale);
  }
  for (int32_t d = codes; d < cache->dim; d++)
    fm_kv_tail(cache, row)[d - codes] = fm_float_to_bf16(isfinite(x[d]) ? x[d] : NAN);
}

#endif
