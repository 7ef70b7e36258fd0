/* Writing a row to a cache, for *_cpu.c files. */
#ifndef FM_KV_CACHE_STORE_CPU_H
#define FM_KV_CACHE_STORE_CPU_H

#include "cpu/convert.h"
#include "kv_cache/store.h"

static inline void fm_kv_store_fp8_blocks(const fm_kv_cache *cache, fm_kv_row row, const float *x) {
  const int32_t codes = cache->codes;
  const int32_t block = fm_kv_block(cache);
  for (int32_t first = 0; first < codes; first += block) {
    fm_ivec amax = {0};
    for (int32_t d = first; d < first + block; d += FM_LANES) {
      const fm_vec values = fm_vec_load(x + d);
      amax = fm_ivec_max(amax, fm_vec_magnitude(values) & fm_vec_is_finite(values));
    }
    const float scale = fm_kv_choose_scale(cache, fm_vec_reduce_max((fm_vec)amax));
    fm_kv_set_scale(cache, row, first, scale);
    for (int32_t d = first; d < first + block; d += FM_LANES)
      fm_vec_store_fp8(FM_E4M3, row.data + d, fm_vec_load(x + d) * fm_kv_invert_scale(scale),
                       FM_LANES);
  }
}

static inline void fm_kv_store_fp4_blocks(const fm_kv_cache *cache, fm_kv_row row, const float *x) {
  const int32_t codes = cache->codes;
  const int32_t block = fm_kv_block(cache);
  for (int32_t first = 0; first < codes; first += block) {
    fm_ivec magnitudes = {0};
    for (int32_t d = first; d < first + block; d += FM_LANES)
      magnitudes = fm_ivec_max(magnitudes, fm_vec_magnitude(fm_vec_load(x + d)));
    const float amax =
        fm_kv_magnitude_or_inf(fm_float_of((uint32_t)fm_ivec_reduce_max(magnitudes)));
    const uint8_t code = fm_kv_choose_fp4_scale(cache, amax);
    const float scale = fm_e4m3_to_float(code);
    row.scales[first >> cache->encoding.block_log2] = code;
    for (int32_t d = first; d < first + block; d += FM_LANES) {
      const fm_vec values = code == FM_FP8_NAN ? (fm_vec){0} : fm_vec_load(x + d) / scale;
      const fm_vec most = fm_vec_splat(FM_E2M1_MAX);
      fm_vec_store_codes(FM_FORMAT_FP4, row.data, d, FM_LANES,
                         fm_vec_min(fm_vec_max(values, -most), most));
    }
  }
}

/* fm_kv_store_reference in vectors. */
static inline void fm_kv_store(const fm_kv_cache *cache, int32_t slot, const float *x) {
  if (!fm_kv_has_slot(cache, slot))
    return;
  const fm_kv_row row = fm_kv_locate(cache, slot);
  const int32_t codes = cache->codes;
  if (fm_kv_is_e4m3(cache))
    for (int32_t d = 0; d < codes; d += FM_LANES)
      fm_vec_store_fp8(FM_E4M3, row.data + d, fm_vec_load_as(FM_F32, x, d, codes - d), codes - d);
  else if (cache->encoding.fp4)
    fm_kv_store_fp4_blocks(cache, row, x);
  else
    fm_kv_store_fp8_blocks(cache, row, x);
  uint16_t *tail = fm_kv_tail(cache, row);
  const int32_t count = cache->dim - codes;
  for (int32_t d = 0; d < count; d += FM_LANES) {
    const fm_vec values = fm_vec_load_as(FM_F32, x, codes + d, count - d);
    fm_vec_store_bf16(tail + d, fm_vec_select(fm_vec_is_finite(values), values, fm_vec_splat(NAN)),
                      count - d);
  }
}

#endif
