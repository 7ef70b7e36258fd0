/* A checked cache of attention rows; fulmen/kv_cache.h gives the formats. */
#ifndef FM_KV_CACHE_CACHE_H
#define FM_KV_CACHE_CACHE_H

#include "core/check.h"
#include "core/convert.h"

#include <fulmen/kv_cache.h>

FM_BEGIN_C

#define FM_KV_MAX_DIM 1024

/* For the kernels that are built for V32 and V4 alone, whose rows end in FM_KV_TAIL of bf16. */
enum { FM_KV_TAIL = 64, FM_V32_DIM = 576, FM_V32_TAIL_OFFSET = 528 };

#define FM_KV_MAX_BLOCK 128

/* Without scales, whoever reads or writes the codes applies the one that the call gives. */
enum { FM_KV_NO_SCALES, FM_KV_F32_SCALES, FM_KV_UE8M0_SCALES, FM_KV_E4M3_SCALES };

/* A format as data. A row has codes, a scale for each block of them, and a tail of bf16. */
typedef struct fm_kv_encoding {
  uint16_t scales_offset; /* in bytes; in a planar page, for each of its rows */
  uint16_t tail_offset;
  uint16_t bytes;             /* that a row has in one place */
  uint8_t planar_scale_bytes; /* that it has in the plane of scales, if there is one */
  uint8_t scale_type;
  uint8_t block_log2;
  uint8_t format;   /* FM_KV_* */
  bool fp4;         /* e2m1 codes under e4m3 scales; otherwise e4m3 codes */
  float least_amax; /* for choosing a scale */
} fm_kv_encoding;

/* Evenly spaced rows are described as pages of one, which spares a division. */
typedef struct fm_kv_cache {
  uint8_t *data;                 /* NULL if it has no slots */
  int64_t page_bytes, row_bytes; /* from one to the next */
  int32_t slots, page_size;
  int32_t dim;
  int32_t codes; /* how many of a row's first elements are; 0 in a bf16 or absent cache */
  fm_kv_encoding encoding;
} fm_kv_cache;

typedef struct fm_kv_row {
  uint8_t *data, *scales;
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
  const fm_kv_encoding *encoding = &cache->encoding;
  const fm_kv_row row = {data, encoding->planar_scale_bytes
                                   ? start + (uint64_t)page_size * encoding->scales_offset +
                                         (uint64_t)number * encoding->planar_scale_bytes
                                   : data + encoding->scales_offset};
  return row;
}

/* The row's bf16 elements, which follow its codes. */
FM_INLINE uint16_t *fm_kv_tail(const fm_kv_cache *cache, fm_kv_row row) {
  return (uint16_t *)(row.data + cache->encoding.tail_offset);
}

FM_INLINE bool fm_kv_is_e4m3(const fm_kv_cache *cache) {
  return cache->encoding.format == FM_KV_E4M3;
}

/* Codes under one scale. */
FM_INLINE int32_t fm_kv_block(const fm_kv_cache *cache) { return 1 << cache->encoding.block_log2; }

/* The scale of the code at d, as it is stored. Only in a format that has scales. */
FM_INLINE uint32_t fm_kv_scale_bits(const fm_kv_cache *cache, fm_kv_row row, int32_t d) {
  const int32_t block = d >> cache->encoding.block_log2;
  return cache->encoding.scale_type == FM_KV_F32_SCALES ? ((const uint32_t *)row.scales)[block]
                                                        : row.scales[block];
}

FM_INLINE float fm_kv_decode_scale(const fm_kv_cache *cache, uint32_t bits) {
  if (cache->encoding.scale_type == FM_KV_F32_SCALES)
    return fm_float_of(bits);
  return cache->encoding.scale_type == FM_KV_UE8M0_SCALES ? fm_ue8m0_to_float((uint8_t)bits)
                                                          : fm_e4m3_to_float((uint8_t)bits);
}

/* The scale of the code at d, which is `given` in FM_KV_E4M3. */
FM_INLINE float fm_kv_scale(const fm_kv_cache *cache, fm_kv_row row, int32_t d, float given) {
  return fm_kv_is_e4m3(cache) ? given : fm_kv_decode_scale(cache, fm_kv_scale_bits(cache, row, d));
}

/* Element d as bf16: the definition of what a cache holds. */
FM_INLINE uint16_t fm_kv_element(const fm_kv_cache *cache, fm_kv_row row, int32_t d, float given) {
  if (d >= cache->codes)
    return fm_kv_tail(cache, row)[d - cache->codes];
  const float code = cache->encoding.fp4 ? fm_e2m1_to_float((uint32_t)row.data[d / 2] >> d % 2 * 4)
                                         : fm_e4m3_to_float(row.data[d]);
  return fm_float_to_bf16(code * fm_kv_scale(cache, row, d, given));
}

FM_INLINE bool fm_kv_rows_aligned(const fm_kv_cache *cache, int64_t bytes) {
  const uint64_t bits =
      (uintptr_t)cache->data | (uint64_t)cache->page_bytes | (uint64_t)cache->row_bytes;
  return bits % (uint64_t)bytes == 0;
}

/* A cache among a call's arguments, and the field that may name its format. */
typedef struct fm_kv_argument {
  const char *name;
  const fm_tensor *tensor;
  const char *format_name;
  int64_t format;
} fm_kv_argument;

/* Checks it for rows of `dim` elements, and sets `dim` if nothing has. `flags` are those of a
 * tensor rule. `page_size`, unless NULL, receives the tensor's own. */
fm_status fm_check_kv_cache(fm_checker *checker, fm_kv_argument argument, uint32_t flags,
                            fm_dim *dim, fm_kv_cache *cache, int32_t *page_size);

/* Checks the one scale that a cache in FM_KV_E4M3 has, and no other. `flags` may be FM_OPTIONAL. */
fm_status fm_check_kv_scale(fm_checker *checker, const char *name, const fm_tensor *scale,
                            uint32_t flags, const fm_kv_cache *cache, fm_view *view);

FM_END_C

#endif
