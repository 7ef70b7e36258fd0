/* The indexer's paged cache; fulmen/paged_indexer.h gives the formats. */
#ifndef FM_INDEXER_CACHE_H
#define FM_INDEXER_CACHE_H

#include "core/check.h"
#include "core/convert.h"

FM_BEGIN_C

typedef enum fm_key_format { FM_KEYS_FP8, FM_KEYS_FP4, FM_KEYS_BF16 } fm_key_format;

typedef struct fm_key_cache {
  uint8_t *data;      /* NULL if it has no pages */
  int64_t page_bytes; /* from one page to the next */
  int32_t pages, page_size;
  int32_t key_bytes, scale_bytes; /* of one key */
  fm_key_format format;
} fm_key_cache;

FM_INLINE uint8_t *fm_cached_key(const fm_key_cache *cache, int32_t page, int32_t page_offset) {
  return cache->data + page * cache->page_bytes + (int64_t)page_offset * cache->key_bytes;
}

FM_INLINE uint8_t *fm_cached_scale(const fm_key_cache *cache, int32_t page, int32_t page_offset) {
  return fm_cached_key(cache, page, cache->page_size) + (int64_t)page_offset * cache->scale_bytes;
}

/* Checks the argument `cache` for keys of `dim` elements. `flags` are those of a tensor rule. */
fm_status fm_check_key_cache(fm_checker *checker, const fm_tensor *tensor, uint32_t flags,
                             int32_t dim, fm_key_cache *cache);

FM_END_C

#endif
