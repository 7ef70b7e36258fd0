/* Giving each candidate a bin, which stays in shared memory, and counting the bins. */
#ifndef FM_TOPK_SM90_BINS_CUH
#define FM_TOPK_SM90_BINS_CUH

#include "topk/sm90/part.cuh"

namespace fm_topk_sm90_steps {

/* Bin 0 is made to hold the k-th, if no other does. */
template <class T> FM_DEVICE void clear_histogram(shared_of<T> &shared) {
  if (T::THREADS == T::BINS / 4 || threadIdx.x < T::BINS / 4)
    ((int4 *)shared.histogram)[threadIdx.x] = {threadIdx.x ? 0 : MAX_K, 0, 0, 0};
}

/* A warp's 128 elements from all over a row. */
struct row_sample {
  float x[4] = {};

  __device__ __forceinline__ void load(const float *row, int length) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      x[i] = __ldca(row + __umulhi(length, (i * FM_WARP_SIZE + fm_lane()) * 0x2040810u));
  }
};

/* A warp spreads the bins over the sample's scores, and as far again above. Any choice is right; a
 * good one leaves few elements in the k-th's bin. */
template <class T>
FM_DEVICE void choose_binning(shared_of<T> &shared, row_sample sample, int length, int k,
                              float sign) {
  auto &x = sample.x;
#pragma unroll
  for (float &value : x)
    value = fm_finite_or_nan(value * sign);
  const float most = fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3]));
  /* The least of the lanes' largest is near the median. */
  const float least = 4 * k <= length ? most : fminf(fminf(x[0], x[1]), fminf(x[2], x[3]));
  const auto flip = [](int bits) {
    return bits ^ (bits >> 31 & INT32_MAX);
  }; /* to order as floats */
  const float low = __int_as_float(flip(__reduce_min_sync(~0u, flip(__float_as_int(least)))));
  const float high =
      __int_as_float(flip(__reduce_max_sync(~0u, flip(__float_as_int(fmaxf(most, -INFINITY))))));
  const float scale = fminf(fmaxf(__fdividef(0.5f, high - low), 0x1p-100f), 0x1p100f);
  const bool is_tied = fm_warp_count(most == low) >= 24;
  if (fm_lane() == 0) {
    shared.bin_of = {scale * sign, -low * scale};
    shared.tied = is_tied ? low : NAN;
  }
}

template <class T> FM_DEVICE void put_bin(shared_of<T> &shared, int index, uint32_t bin) {
  shared.bins[index] = (uint16_t)bin;
  if (bin)
    atomicAdd(&shared.histogram[bin], 1);
}

/* Reads all of the part, with its offsets as indices. `prepare` runs while the first loads are in
 * flight, and bins are made only if it returns true, by bin_of(x, its chunk), which adds ZERO. */
template <class T, class Prepare, class BinOf>
FM_DEVICE bool bin_chunks(shared_of<T> &shared, const part &own, Prepare prepare, BinOf bin_of) {
  const int first = own.begin > 0;
  const int end = (int)((uint32_t)own.end / CHUNK);
  chunk_reader<T::THREADS> reader(own.base, first, end);
  int edge = -1;
  float at_edge = 0;
  if (fm_uniform(fm_warp_index()) == T::WARPS - 1) {
    edge = own.edge_offset();
    at_edge = own.has(edge) ? __ldca(own.base + edge) : 0;
    if (const int loaded = first + reader.DEPTH * T::THREADS; loaded < end && fm_elect_one())
      fm_bulk_prefetch(own.base + loaded * CHUNK, (end - loaded) * CHUNK * (int)sizeof(float));
  }
  if (!prepare())
    return false;
  const int own_chunk = first + (int)threadIdx.x;
  const uint32_t histogram = fm_shared_address(shared.histogram) - 4 * T::binning::ZERO;
  reader.for_each([&](int distance, const float (&x)[CHUNK]) {
    uint32_t bins[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      bins[i] = bin_of(x[i], own_chunk + distance);
      atomicAdd((int *)__cvta_shared_to_generic(histogram + 4 * bins[i]), 1);
    }
    const auto pair = [&](int i) { return __byte_perm(bins[i], bins[i + 1], 0x5410); };
    ((uint4 *)shared.bins + own_chunk)[distance] = {pair(0), pair(2), pair(4), pair(6)};
  });
  if (edge >= 0)
    put_bin<T>(shared, edge, own.has(edge) ? bin_of(at_edge, edge / CHUNK) & 0xffff : 0);
  return true;
}

/* By score. Returns false, having done nothing, if most of the row is tied. */
template <class T>
FM_DEVICE bool bin_part(shared_of<T> &shared, const part &own, int length, int k) {
  const bool samples = fm_uniform(fm_warp_index()) == 0;
  row_sample sample;
  if (samples)
    sample.load(own.base - own.origin, length);
  typename T::binning bin_of;
  const auto prepare = [&] {
    if (samples)
      choose_binning<T>(shared, sample, length, k, own.sign);
    __syncthreads();
    bin_of = shared.bin_of;
    return fm_warp_any(isnan(shared.tied));
  };
  return bin_chunks<T>(shared, own, prepare, [&](float x, int) { return bin_of(x); });
}

/* The tied score has all the bins but the end ones, by position. */
template <class T> FM_DEVICE void bin_tied_part(shared_of<T> &shared, const part &own, int length) {
  const float tied = shared.tied;
  const float step = __fdividef(T::BINS - 5, (float)length);
  const auto bin_of = [&](float x, int chunk) {
    const int by_position = T::BINS - 2 - (int)((float)max(own.origin + chunk * CHUNK, 0) * step);
    x *= own.sign;
    return T::binning::ZERO + (x > tied ? T::BINS - 1 : x == tied ? by_position : 1);
  };
  bin_chunks<T>(shared, own, [] { return true; }, bin_of);
}

/* The list's elements. Begins with a barrier. */
template <class T> FM_DEVICE void bin_list(shared_of<T> &shared, const part &own, int count) {
  constexpr int BATCH = 4;
  clear_histogram<T>(shared);
  __syncthreads();
  const auto bin_of = shared.bin_of;
#pragma unroll 1
  for (int first = (int)threadIdx.x; first < count; first += BATCH * T::THREADS) {
    float x[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) /* clamped, since branches would keep them from overlapping */
      x[i] = __ldca(own.base + shared.list.offsets[min(first + i * T::THREADS, count - 1)]);
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i * T::THREADS < count)
        put_bin<T>(shared, first + i * T::THREADS, own.is_masked(x[i]) ? 0 : bin_of(x[i]) & 0xffff);
  }
  if ((int)threadIdx.x < (-count & (UNIT - 1)))
    shared.bins[count + threadIdx.x] = 0;
}

} // namespace fm_topk_sm90_steps

#endif
