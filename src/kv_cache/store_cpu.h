/* Writing a row to a cache, for *_cpu.c files. */
#ifndef FM_KV_CACHE_STORE_CPU_H
#define FM_KV_CACHE_STORE_CPU_H

#include "cpu/convert.h"
#include "kv_cache/store.h"

/* fm_kv_store_reference in vectors. */
static inline void fm_kv_store(const fm_kv_cache *cache, int32_t slot, const float *x) {
  if (!fm_kv_has_slot(cache, slot))
    return;
  const fm_kv_row row = fm_kv_locate(cache, slot);
  const int32_t codes = cache->codes;
  const int32_t block = fm_kv_block(cache);
  for (int32_t first = 0; first < codes; first += block) {
    fm_ivec amax = {0};
    for (int32_t d = first; d < first + block; d += FM_LANES) {
      const fm_vec values = fm_vec_load(x + d);
      amax = fm_ivec_max(amax, fm_vec_magnitude(values) & fm_vec_is_finite(values));
    }
    const float scale = fm_kv_choose_scale(fm_vec_reduce_max((fm_vec)amax));
    fm_kv_set_scale(cache, row, first, scale);
    for (int32_t d = first; d < first + block; d += FM_LANES)
      fm_vec_store_e4m3(row.data + d, fm_vec_load(x + d) * fm_kv_invert_scale(scale), FM_LANES);
  }
  uint16_t *tail = fm_kv_tail(cache, row);
  const int32_t count = cache->dim - codes;
  for (int32_t d = 0; d < count; d += FM_LANES) {
    const fm_vec values = fm_vec_load_as(FM_F32, x, codes + d, count - d);
    fm_vec_store_bf16(tail + d, fm_vec_select(fm_vec_is_finite(values), values, fm_vec_splat(NAN)),
                      count - d);
  }
}

#endif
