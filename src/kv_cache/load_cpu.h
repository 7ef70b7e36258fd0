/* Reading a row of a cache, for *_cpu.c files. */
#ifndef FM_KV_CACHE_LOAD_CPU_H
#define FM_KV_CACHE_LOAD_CPU_H

#include "cpu/matmul.h"
#include "kv_cache/store.h"

/* The row's fm_kv_element values, in a format of fm_check_kv_cache. */
static inline void fm_kv_load_bf16(const fm_kv_cache *cache, fm_kv_row row, uint16_t *to) {
  const int32_t codes = cache->codes;
  const int32_t block = fm_kv_block(cache);
  for (int32_t first = 0; first < codes; first += block) {
    const float scale = fm_kv_scale(cache, row, first);
    for (int32_t d = first; d < first + block; d += FM_LANES)
      fm_vec_store_bf16(to + d, fm_vec_load_e4m3(row.data + d) * scale, FM_LANES);
  }
  memcpy(to + codes, fm_kv_tail(cache, row), (cache->dim - codes) * sizeof *to);
}

/* Whether its product with every e4m3 is a bf16 already: a power of two, and not a tiny one. */
FM_INLINE bool fm_kv_scale_is_exact(float scale) {
  return (fm_bits_of(scale) & 0x7fffff) == 0 && scale >= 0x1p-117f;
}

/* The same values in any format, but for a NaN's bits, laid out as fm_pack_rows would. */
static inline void fm_kv_load_words(const fm_kv_cache *cache, fm_kv_row row, fm_word *to) {
  if (cache->format == FM_KV_E4M3) {
    const void *start = row.data;
    fm_pack_rows(to, 0, (fm_rows){&start, 1, cache->dim, FM_E4M3, NULL});
    return;
  }
  const int32_t codes = cache->codes;
  const int32_t block = fm_kv_block(cache);
  for (int32_t first = 0; first < codes; first += block) {
    const float scale = fm_kv_scale(cache, row, first);
    if (fm_kv_scale_is_exact(scale))
      for (int32_t d = first; d < first + block; d += FM_LANES)
        fm_words_store_terms(to, d, fm_vec_load_e4m3(row.data + d) * scale);
    else
      for (int32_t d = first; d < first + block; d += FM_LANES)
        fm_words_store_terms(to, d, fm_vec_round_to_bf16(fm_vec_load_e4m3(row.data + d) * scale));
  }
  const void *tail = fm_kv_tail(cache, row);
  fm_pack_rows(to + fm_words_for(codes), 0, (fm_rows){&tail, 1, cache->dim - codes, FM_BF16, NULL});
}

#endif
