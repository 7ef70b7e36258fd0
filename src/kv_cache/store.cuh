/* Writing a row to a cache on a GPU. Every lane of a warp must reach these functions together. */
#ifndef FM_KV_CACHE_STORE_CUH
#define FM_KV_CACHE_STORE_CUH

#include "gpu/convert.cuh"
#include "kv_cache/store.h"

/* With no data if the slot is outside the cache. */
FM_DEVICE fm_kv_row fm_kv_row_of(const fm_kv_cache &cache, int32_t slot) {
  return fm_kv_has_slot(&cache, slot) ? fm_kv_locate(&cache, slot) : fm_kv_row{};
}

/* Writes a lane's elements `first` to `first` + N - 1 of a row, if it has data.
 * Those at or past the row's end are ignored. `first` is a multiple of N. In an FP8 cache,
 * each aligned group of fm_kv_block / N lanes holds one block of one row, in order. */
template <int N>
FM_DEVICE void fm_kv_store_run(const fm_kv_cache &cache, fm_kv_row row, int first,
                               fm_lane_floats<N> x) {
  static_assert(N == 4 || N == 8 || N == 16);
  float amax = x.largest_finite();
  if (cache.format != FM_KV_BF16)
    amax = fm_warp_reduce(amax, fm_maximum{}, FM_V4_BLOCK / N);
  if (cache.format == FM_KV_V32)
    amax = fmaxf(amax, fm_shuffle_xor(amax, FM_V4_BLOCK / N));
  if (!row.data || first >= cache.dim)
    return;
  const int codes = cache.codes;
  if (first < codes) {
    const float scale = fm_kv_choose_scale(amax);
    if ((first & (fm_kv_block(&cache) - 1)) == 0)
      fm_kv_set_scale(&cache, row, first, scale);
    x.to_e4m3(fm_kv_invert_scale(scale)).store(row.data + first, N);
    return;
  }
#pragma unroll
  for (float &value : x.at)
    value = fm_finite_or_nan(value);
  fm_narrow<FM_BF16>(x).store(fm_kv_tail(&cache, row) + (first - codes), cache.dim - first);
}

/* fm_kv_store_reference by one warp, from a row in shared or global memory. */
FM_DEVICE void fm_kv_store(const fm_kv_cache &cache, int32_t slot, const float *x) {
  constexpr int RUN = 4;
  const fm_kv_row row = fm_kv_row_of(cache, slot);
  for (int base = 0; base < cache.dim; base += FM_WARP_SIZE * RUN) {
    const int first = base + fm_lane() * RUN;
    fm_kv_store_run(cache, row, first,
                    fm_lane_codes<FM_F32, RUN>::load(x, first, cache.dim - first).widen());
  }
}

#endif
