/* Writing a row to a cache on a GPU. Every lane of a warp must reach these functions together. */
#ifndef FM_KV_CACHE_STORE_CUH
#define FM_KV_CACHE_STORE_CUH

#include "gpu/convert.cuh"
#include "kv_cache/store.h"

/* With no data if the slot is outside the cache. */
FM_DEVICE fm_kv_row fm_kv_row_of(const fm_kv_cache &cache, int32_t slot) {
  return fm_kv_has_slot(&cache, slot) ? fm_kv_locate(&cache, slot) : fm_kv_row{};
}

/* The largest `value` of the lanes that hold one block. */
template <int N> FM_DEVICE float fm_kv_block_max(const fm_kv_cache &cache, float value) {
#pragma unroll
  for (int apart = 1; apart < FM_KV_MAX_BLOCK / N; apart *= 2)
    if (apart * N < fm_kv_block(&cache))
      value = fmaxf(value, fm_shuffle_xor(value, apart));
  return value;
}

template <int N>
FM_DEVICE void fm_kv_store_fp4_run(const fm_kv_cache &cache, fm_kv_row row, int first,
                                   const fm_lane_floats<N> &x) {
  float amax = 0;
#pragma unroll
  for (const float value : x.at)
    amax = fmaxf(amax, fm_kv_magnitude_or_inf(value));
  const uint8_t scale = fm_kv_choose_fp4_scale(&cache, fm_kv_block_max<N>(cache, amax));
  if (!row.data || first >= cache.dim)
    return;
  if ((first & (fm_kv_block(&cache) - 1)) == 0)
    row.scales[first >> cache.encoding.block_log2] = scale;
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < N; i++)
    codes |= fm_kv_fp4_code(x.at[i], fm_e4m3_to_float(scale)) << 4 * i;
  using run = std::conditional_t<N == 8, uint32_t, uint16_t>;
  *(run *)(row.data + first / 2) = (run)codes;
}

/* Writes a lane's elements `first` to `first` + N - 1 of a row, if it has data. Those at or past
 * the row's end are ignored. `first` is a multiple of N. Each aligned group of fm_kv_block / N
 * lanes holds one block of one row, in order. */
template <int N>
FM_DEVICE void fm_kv_store_run(const fm_kv_cache &cache, fm_kv_row row, int first,
                               fm_lane_floats<N> x) {
  static_assert(N == 4 || N == 8);
  if (cache.encoding.fp4)
    return fm_kv_store_fp4_run(cache, row, first, x);
  const bool has_scales = cache.encoding.scale_type != FM_KV_NO_SCALES;
  const float amax = has_scales ? fm_kv_block_max<N>(cache, x.largest_finite()) : 0;
  if (!row.data || first >= cache.dim)
    return;
  const int codes = cache.codes;
  if (first < codes) {
    const float scale = has_scales ? fm_kv_choose_scale(&cache, amax) : 1;
    if (has_scales && (first & (fm_kv_block(&cache) - 1)) == 0)
      fm_kv_set_scale(&cache, row, first, scale);
    x.to_e4m3(fm_kv_invert_scale(scale)).store(row.data + first, codes - first);
    return;
  }
#pragma unroll
  for (float &value : x.at)
    value = fm_finite_or_nan(value);
  fm_narrow<FM_BF16>(x).store(fm_kv_tail(&cache, row) + (first - codes), cache.dim - first);
}

/* The same, after it divides by the cache's one scale, if there is one. */
template <int N>
FM_DEVICE void fm_kv_store_divided(const fm_kv_cache &cache, const fm_view &scale, fm_kv_row row,
                                   int first, fm_lane_floats<N> x) {
  if (scale.data) {
    const float divisor = fm_float_or(&scale, 0, 0, 1);
#pragma unroll
    for (float &value : x.at)
      value /= divisor;
  }
  fm_kv_store_run(cache, row, first, x);
}

#endif
