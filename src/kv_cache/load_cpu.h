/* Reading a row of a cache, for *_cpu.c files. */
#ifndef FM_KV_CACHE_LOAD_CPU_H
#define FM_KV_CACHE_LOAD_CPU_H

#include "cpu/matmul.h"
#include "kv_cache/cache.h"

/* The codes from d on. */
FM_FORCE_INLINE fm_vec fm_kv_load_codes(bool fp4, fm_kv_row row, int32_t d) {
  return fm_vec_load_codes(fp4 ? FM_FORMAT_FP4 : FM_FORMAT_E4M3, row.data, d, FM_LANES);
}

/* The row's fm_kv_element values. */
static inline void fm_kv_load_bf16(const fm_kv_cache *cache, fm_kv_row row, float given,
                                   uint16_t *to) {
  const int32_t codes = cache->codes;
  if (fm_kv_is_e4m3(cache)) {
    for (int32_t d = 0; d < codes; d += FM_LANES)
      fm_vec_store_bf16(to + d, fm_vec_load_as(FM_E4M3, row.data, d, codes - d) * given, codes - d);
    return;
  }
  const int32_t block = fm_kv_block(cache);
  const bool fp4 = cache->encoding.fp4;
  for (int32_t first = 0; first < codes; first += block) {
    const float scale = fm_kv_scale(cache, row, first, 1);
    for (int32_t d = first; d < first + block; d += FM_LANES)
      fm_vec_store_bf16(to + d, fm_kv_load_codes(fp4, row, d) * scale, FM_LANES);
  }
  memcpy(to + codes, fm_kv_tail(cache, row), (cache->dim - codes) * sizeof *to);
}

/* Whether its product with every e4m3 is a bf16 already: a power of two, and not a tiny one. */
FM_INLINE bool fm_kv_scale_is_exact(float scale) {
  return (fm_bits_of(scale) & 0x7fffff) == 0 && scale >= 0x1p-117f;
}

#if FM_LANES == 16 && FM_WORD_DEPTH == 2
/* A block of e4m3 codes, a whole vector of words at a time. */
FM_FORCE_INLINE void fm_kv_load_e4m3_block(const uint8_t *codes, int32_t count, float scale,
                                           fm_word *to) {
  if (fm_kv_scale_is_exact(scale) && scale <= 0x1p119f) {
    const int exponent = (int)(fm_bits_of(scale) >> 23) - 127;
    for (int32_t d = 0; d < count; d += 2 * FM_LANES, to += FM_LANES)
      fm_vec_store(to, fm_words_from_shifted_e4m3(codes + d, exponent));
    return;
  }
  for (int32_t d = 0; d < count; d += 2 * FM_LANES, to += FM_LANES)
    fm_vec_store(to, (fm_vec)_mm512_cvtne2ps_pbh(fm_vec_load_e4m3(codes + d + FM_LANES) * scale,
                                                 fm_vec_load_e4m3(codes + d) * scale));
}
#endif

/* An e2m1 times an e4m3 has six bits, and so is a bf16 too. */
FM_FORCE_INLINE void fm_kv_load_blocks(bool fp4, const fm_kv_cache *cache, fm_kv_row row,
                                       fm_word *restrict to) {
  const int32_t codes = cache->codes;
  const int32_t block = fm_kv_block(cache);
  for (int32_t first = 0; first < codes; first += block) {
    const float scale = fm_kv_decode_scale(cache, fm_kv_scale_bits(cache, row, first));
#if FM_LANES == 16 && FM_WORD_DEPTH == 2
    if (!fp4) {
      fm_kv_load_e4m3_block(row.data + first, block, scale, to + first / 2);
      continue;
    }
#endif
    if (fp4 || fm_kv_scale_is_exact(scale))
      for (int32_t d = first; d < first + block; d += FM_LANES)
        fm_words_store_terms(to, d, fm_kv_load_codes(fp4, row, d) * scale);
    else
      for (int32_t d = first; d < first + block; d += FM_LANES)
        fm_words_store_terms(to, d, fm_vec_round_to_bf16(fm_kv_load_codes(fp4, row, d) * scale));
  }
}

/* The same values, but for a NaN's bits and FM_KV_E4M3's scale, laid out as fm_pack_rows would. */
static inline void fm_kv_load_words(const fm_kv_cache *cache, fm_kv_row row, fm_word *to) {
  if (fm_kv_is_e4m3(cache)) {
    const void *start = row.data;
    fm_pack_rows(to, 0, (fm_rows){&start, 1, cache->dim, FM_E4M3, NULL});
    return;
  }
  if (cache->encoding.fp4)
    fm_kv_load_blocks(true, cache, row, to);
  else
    fm_kv_load_blocks(false, cache, row, to);
  const void *tail = fm_kv_tail(cache, row);
  const int32_t codes = cache->codes;
  if (codes < cache->dim)
    fm_pack_rows(to + fm_words_for(codes), 0,
                 (fm_rows){&tail, 1, cache->dim - codes, FM_BF16, NULL});
}

#endif
