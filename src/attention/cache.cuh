/* Reading a cache's rows on a GPU, eight elements at a time. */
#ifndef FM_ATTENTION_CACHE_CUH
#define FM_ATTENTION_CACHE_CUH

#include "attention/cache.h"
#include "gpu/numeric.cuh"
#include "gpu/packet.cuh"

using fm_kv_packet = fm_packet<4, uint16_t>;
constexpr int FM_KV_PACKET = 8;

FM_DEVICE fm_kv_packet fm_widen_codes(uint32_t first_four, uint32_t last_four, float scale) {
  fm_kv_packet wide;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint32_t pair = fm_e4m3_pair_to_f16((i < 2 ? first_four : last_four) >> i % 2 * 16);
    wide.word[i] = fm_pack_bf16(fm_widen_f16((uint16_t)pair) * scale,
                                fm_widen_f16((uint16_t)(pair >> 16)) * scale);
  }
  return wide;
}

/* fm_kv_element from `first`, a multiple of 8, on; zeros past the row's end. */
FM_DEVICE fm_kv_packet fm_kv_load_packet(const fm_kv_cache &cache, fm_kv_row row, int first) {
  const int codes = fm_kv_codes(&cache);
  if (first >= codes)
    return fm_kv_packet::load(fm_kv_tail(&cache, row) + (first - codes), cache.dim - first);
  const uint32_t *words = (const uint32_t *)(row.data + first);
  return fm_widen_codes(words[0], words[1], fm_kv_scale(&cache, row, first));
}

#endif
