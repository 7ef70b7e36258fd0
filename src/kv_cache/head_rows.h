/* Addressing dense attention's caches, [pages, page_size, heads, width]. */
#ifndef FM_KV_CACHE_HEAD_ROWS_H
#define FM_KV_CACHE_HEAD_ROWS_H

#include "core/view.h"

/* Where a key lies. */
typedef struct fm_key_place {
  int32_t page, number;
} fm_key_place;

/* A head's row of k or v. */
FM_INLINE const char *fm_head_row(const fm_view *cache, fm_key_place place, int64_t kv_head) {
  return (const char *)fm_at(cache, place.page, place.number) +
         kv_head * cache->stride[2] * cache->element_size;
}

#endif
