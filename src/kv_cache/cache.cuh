/* Reading a cache's rows on a GPU, eight elements at a time. */
#ifndef FM_KV_CACHE_CACHE_CUH
#define FM_KV_CACHE_CACHE_CUH

#include "gpu/convert.cuh"
#include "kv_cache/cache.h"

using fm_kv_packet = fm_packet<4, uint16_t>;
constexpr int FM_KV_PACKET = 8;

/* From a pair of f16 to a pair of bf16. */
FM_DEVICE uint32_t fm_scale_pair(uint32_t pair, float scale) {
  return fm_pack_bf16(fm_widen_f16((uint16_t)pair) * scale,
                      fm_widen_f16((uint16_t)(pair >> 16)) * scale);
}

FM_DEVICE fm_kv_packet fm_widen_codes(uint32_t first_four, uint32_t last_four, float scale) {
  fm_kv_packet wide;
#pragma unroll
  for (int i = 0; i < 4; i++)
    wide.word[i] =
        fm_scale_pair(fm_widen_pair((i < 2 ? first_four : last_four) >> i % 2 * 16), scale);
  return wide;
}

FM_DEVICE fm_kv_packet fm_widen_fp4_codes(uint32_t codes, float scale) {
  fm_kv_packet wide = fm_widen_e2m1<FM_F16>(codes);
#pragma unroll
  for (uint32_t &pair : wide.word)
    pair = fm_scale_pair(pair, scale);
  return wide;
}

/* One row on its way to shared memory, as LANES neighbouring threads hold it. Nothing is converted
 * on fetching, so the loads do not stall. */
template <int DIMS, int LANES> class fm_fetched_kv_row {
  static constexpr int APART = LANES * FM_KV_PACKET;
  static constexpr int PACKETS = (DIMS + APART - 1) / APART;

  fm_kv_packet held[PACKETS]; /* bf16, or else two words of codes and their scale as stored */

  FM_DEVICE int first() { return (int)(threadIdx.x % LANES) * FM_KV_PACKET; }

public:
  /* Of bf16, with zeros past `dim` and for a NULL row. WHOLE promises aligned packets. */
  template <bool WHOLE> __device__ __forceinline__ void fetch(const void *row, int dim) {
    const uint16_t *from = (const uint16_t *)fm_global_pointer(fm_global_address(row)) + first();
    const int left = row ? dim - first() : 0;
#pragma unroll
    for (int i = 0; i < PACKETS; i++)
      held[i] = i * APART < left ? held->template load<WHOLE>(from + i * APART, left - i * APART)
                                 : fm_kv_packet{};
  }

  /* The same of e4m3, which widen_e4m3 then turns into bf16. */
  __device__ __forceinline__ void fetch_e4m3(const void *row, int dim) {
    const uint8_t *from = (const uint8_t *)fm_global_pointer(fm_global_address(row)) + first();
    const int left = row ? dim - first() : 0;
#pragma unroll
    for (int i = 0; i < PACKETS; i++) {
      const auto codes = fm_packet<2, uint8_t>::load(from + i * APART, left - i * APART);
      held[i] = {{codes.word[0], codes.word[1]}};
    }
  }

  __device__ __forceinline__ void widen_e4m3() {
#pragma unroll
    for (fm_kv_packet &packet : held)
      packet = fm_widen_codes(packet.word[0], packet.word[1], 1);
  }

  /* In any other format. */
  __device__ __forceinline__ void fetch(const fm_kv_cache &cache, fm_kv_row row) {
    const int codes = cache.codes;
    if (!codes || !row.data)
      return fetch<false>(row.data, cache.dim);
    const bool fp4 = cache.encoding.fp4;
#pragma unroll
    for (int i = 0, at = first(); i < PACKETS; i++, at += APART) {
      const uint32_t *words = (const uint32_t *)(row.data + (at >> fp4));
      if (at >= codes)
        held[i] = held->load(fm_kv_tail(&cache, row) + (at - codes), cache.dim - at);
      else
        held[i] = {{words[0], fp4 ? 0 : words[1], fm_kv_scale_bits(&cache, row, at)}};
    }
  }

  __device__ __forceinline__ void deposit(uint16_t *row) const {
#pragma unroll
    for (int i = 0, at = first(); i < PACKETS; i++, at += APART)
      if ((i + 1) * APART <= DIMS || at < DIMS)
        held[i].template store<true>(row + at, FM_KV_PACKET);
  }

  /* Turns codes into what fm_kv_element gives. */
  __device__ __forceinline__ void widen(const fm_kv_cache &cache) {
    const bool has_f32_scales = cache.encoding.scale_type == FM_KV_F32_SCALES;
    if (cache.encoding.fp4) {
#pragma unroll
      for (int i = 0, at = first(); i < PACKETS; i++, at += APART)
        if (const uint32_t *words = held[i].word; at < cache.codes)
          held[i] = fm_widen_fp4_codes(words[0], fm_widen_f16((uint16_t)fm_widen_pair(words[2])));
    } else if (cache.codes) {
#pragma unroll
      for (int i = 0, at = first(); i < PACKETS; i++, at += APART)
        if (const uint32_t *words = held[i].word; at < cache.codes)
          held[i] = fm_widen_codes(words[0], words[1],
                                   has_f32_scales ? fm_float_of(words[2])
                                                  : fm_ue8m0_to_float((uint8_t)words[2]));
    }
  }
};

#endif
