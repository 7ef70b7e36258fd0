/* A checked cache of attention rows; fulmen/kv_cache.h gives the formats. */
#ifndef FM_KV_CACHE_CACHE_H
#define FM_KV_CACHE_CACHE_H

#include "core/check.h"
#include "core/convert.h"

FM_BEGIN_C

#define FM_KV_MAX_DIM 1024

/* FM_KV_E4M3 is codes alone. Whoever reads it applies the one scale that it has. */
typedef enum fm_kv_format { FM_KV_BF16, FM_KV_V32, FM_KV_V4, FM_KV_E4M3 } fm_kv_format;

/* In V32 and V4 a row starts with its e4m3 codes and ends with FM_KV_TAIL bf16 elements. */
enum {
  FM_KV_TAIL = 64,
  FM_V32_DIM = 576,
  FM_V32_BLOCK = 128, /* codes under one scale */
  FM_V32_TAIL_OFFSET = 528,
  FM_V32_BYTES = 656,
  FM_V4_DIM = 512,
  FM_V4_BLOCK = 64,
  FM_V4_ROW_BYTES = 576,
  FM_V4_SCALE_BYTES = 8
};

/* Evenly spaced rows are described as pages of one, which spares a division. */
typedef struct fm_kv_cache {
  uint8_t *data;                 /* NULL if it has no slots */
  int64_t page_bytes, row_bytes; /* from one to the next */
  int32_t slots, page_size;
  int32_t dim;
  int32_t codes; /* how many of a row's first elements are e4m3 */
  fm_kv_format format;
} fm_kv_cache;

typedef struct fm_kv_row {
  uint8_t *data;
  uint8_t *scales; /* only in V32 and V4 */
} fm_kv_row;

FM_INLINE bool fm_kv_has_slot(const fm_kv_cache *cache, int32_t slot) {
  return (uint32_t)slot < (uint32_t)cache->slots;
}

FM_INLINE fm_kv_row fm_kv_locate(const fm_kv_cache *cache, int32_t slot) {
  const uint32_t page_size = (uint32_t)cache->page_size;
  const uint32_t page = page_size == 1 ? (uint32_t)slot : (uint32_t)slot / page_size;
  const uint32_t number = (uint32_t)slot - page * page_size;
  uint8_t *start = cache->data + page * cache->page_bytes;
  uint8_t *data = start + number * cache->row_bytes;
  const fm_kv_row row = {data, cache->format == FM_KV_V4
                                   ? start + (int64_t)page_size * FM_V4_ROW_BYTES +
                                         (int64_t)number * FM_V4_SCALE_BYTES
                                   : data + cache->codes};
  return row;
}

/* The row's bf16 elements, which follow its codes. */
FM_INLINE uint16_t *fm_kv_tail(const fm_kv_cache *cache, fm_kv_row row) {
  return (uint16_t *)(row.data + (cache->format == FM_KV_V32 ? FM_V32_TAIL_OFFSET : cache->codes));
}

/* The scale of the code at d. */
FM_INLINE float fm_kv_scale(const fm_kv_cache *cache, fm_kv_row row, int32_t d) {
  if (cache->format == FM_KV_E4M3)
    return 1;
  return cache->format == FM_KV_V32 ? ((const float *)row.scales)[d / FM_V32_BLOCK]
                                    : fm_ue8m0_to_float(row.scales[d / FM_V4_BLOCK]);
}

/* Element d as bf16: the definition of what a cache holds. */
FM_INLINE uint16_t fm_kv_element(const fm_kv_cache *cache, fm_kv_row row, int32_t d) {
  const int32_t codes = cache->codes;
  return d < codes ? fm_float_to_bf16(fm_e4m3_to_float(row.data[d]) * fm_kv_scale(cache, row, d))
                   : fm_kv_tail(cache, row)[d - codes];
}

FM_INLINE bool fm_kv_rows_aligned(const fm_kv_cache *cache, int64_t bytes) {
  const uint64_t bits =
      (uintptr_t)cache->data | (uint64_t)cache->page_bytes | (uint64_t)cache->row_bytes;
  return bits % (uint64_t)bytes == 0;
}

/* Checks the argument `name` for rows of `dim` elements, and sets `dim` if nothing has. `flags` are
 * those of a tensor rule; an absent cache has no slots. `page_size`, unless NULL, receives the
 * tensor's own. */
fm_status fm_check_kv_cache(fm_checker *checker, const char *name, const fm_tensor *tensor,
                            uint32_t flags, fm_dim *dim, fm_kv_cache *cache, int32_t *page_size);

/* The same for an input in FM_KV_E4M3. */
fm_status fm_check_e4m3_cache(fm_checker *checker, const char *name, const fm_tensor *tensor,
                              fm_dim *dim, fm_kv_cache *cache);

FM_END_C

#endif
