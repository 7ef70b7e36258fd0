/* Split-K: each blockIdx.y takes a range of K, and a combine kernel adds the partials in order, in
 * double. It fills a GPU when the result is small, and keeps a long sum accurate. Partials that the
 * workspace cannot hold at once come in several rounds. */
#ifndef FM_GPU_SPLIT_K_CUH
#define FM_GPU_SPLIT_K_CUH

#include "core/arena.h"
#include "core/status.h"
#include "gpu/warp.cuh"

/* The most terms that one accumulator may take for a result of this type. Tensor cores truncate, so
 * each 16 terms can cost 2^-22 of the sum; a multiply-add rounds, and costs about as much. */
constexpr int fm_longest_product(fm_dtype result) {
  return result == FM_F32 ? 1 << 12 : result == FM_F16 ? 1 << 14 : 1 << 16;
}

struct fm_split_k {
  int parts, depth; /* in a round, and of each */
  int start, stop;  /* the round's terms */
  int all;          /* K */
  int64_t elements; /* of the result */
  float *partials;  /* [parts, elements], if K is split */
  double *totals;   /* [elements], over the earlier rounds */

  __host__ __device__ bool is_split() const { return depth < all; }
  __device__ __forceinline__ int first() const { return start + (int)blockIdx.y * depth; }
  __device__ __forceinline__ int end() const { return min(first() + depth, stop); }
  __device__ __forceinline__ float *own_partials() const {
    return partials + blockIdx.y * elements;
  }

  /* Adds the round's partials of an element, and returns whether `whole` is then its result. */
  __device__ __forceinline__ bool combine(int64_t element, float &whole) const {
    double total = start ? totals[element] : 0;
    constexpr int IN_FLIGHT = 16;
    const float *from = partials + element;
#pragma unroll 1
    for (int left = parts; left > 0; left -= IN_FLIGHT) {
      float terms[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++, from += elements)
        terms[i] = i < left ? *from : 0;
#pragma unroll
      for (float term : terms)
        total += term;
    }
    if (stop < all)
      totals[element] = total;
    whole = (float)total;
    return stop == all;
  }

  /* Calls launch(round) for each, until one fails. */
  template <class Launch> fm_status for_each_round(Launch launch) const {
    fm_split_k round = *this;
    FM_TRY(launch(round));
    while (round.stop < all) {
      round.start = round.stop;
      round.stop = (int)fm_min(round.start + (int64_t)parts * depth, all);
      round.parts = (int)fm_ceil_div(round.stop - round.start, depth);
      FM_TRY(launch(round));
    }
    return FM_OK;
  }
};

/* Into up to `wanted` parts, or more if they would be over `longest`. Each is a multiple of `unit`
 * deep, a power of two. With a `wanted` of 1, they do not depend on `elements`. */
static inline fm_split_k fm_plan_split_k(int all, int unit, int64_t wanted, int longest,
                                         int64_t elements, fm_arena *arena) {
  constexpr int SHORTEST_PART = 256;
  constexpr int MOST_FLOATS = 1 << 23, MOST_PARTS = 1 << 15;
  const int64_t fitting = fm_clamp(MOST_FLOATS / fm_max(elements, 1), 1, MOST_PARTS);
  wanted = fm_min(fm_min(wanted, all / SHORTEST_PART), fitting);
  const int64_t depth =
      fm_min(wanted < 2 ? all : fm_round_up(fm_ceil_div(all, wanted), unit), longest);
  if (depth >= all)
    return {1, all, 0, all, all, elements, nullptr, nullptr};
  const int64_t parts = fm_min(fm_ceil_div(all, depth), fitting);
  const int64_t stop = fm_min(parts * depth, all);
  float *partials = (float *)fm_arena_take(arena, parts * elements, sizeof(float));
  double *totals = (double *)fm_arena_take(arena, stop < all ? elements : 0, sizeof(double));
  return {(int)parts, (int)depth, 0, (int)stop, all, elements, partials, totals};
}

/* The combine kernel has a thread for each element. */
constexpr int FM_COMBINE_THREADS = 256;

FM_DEVICE int64_t fm_own_element() {
  return (int64_t)blockIdx.x * FM_COMBINE_THREADS + threadIdx.x;
}

#endif
