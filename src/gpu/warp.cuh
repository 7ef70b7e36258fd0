/* Warps (AMD's waves) and groups of them. Portable kernels reach other lanes only through this
 * file, and assume of FM_WARP_SIZE only that it is 32 or 64. */
#ifndef FM_GPU_WARP_CUH
#define FM_GPU_WARP_CUH

#include "core/base.h"

#include <type_traits>

#define FM_DEVICE static __device__ __forceinline__

#ifdef FM_WITH_HIP
constexpr int FM_WARP_SIZE = FM_HIP_WAVE;
#else
constexpr int FM_WARP_SIZE = 32;
#endif
using fm_lane_mask =
    std::conditional_t<FM_WARP_SIZE == 64, uint64_t, uint32_t>; /* a bit for each */

FM_DEVICE int fm_lane() { return (int)(threadIdx.x % FM_WARP_SIZE); }
FM_DEVICE int fm_warp_index();

/* Keeps what is computed from a value inside the loop, where it holds no registers for long. */
FM_DEVICE int fm_unhoisted(int value) {
#ifdef __HIP_DEVICE_COMPILE__
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+r"(value));
#endif
  return value;
}

/* Every lane of the warp must reach these together. */
/* For a value on which all lanes agree, which may then live in scalar registers. */
template <class T> FM_DEVICE T fm_warp_uniform(T value);
template <class T> FM_DEVICE T fm_shuffle(T value, int lane);
template <class T> FM_DEVICE T fm_shuffle_xor(T value, int mask);
FM_DEVICE void fm_warp_sync(); /* also orders their memory accesses */
FM_DEVICE bool fm_warp_any(bool condition);
FM_DEVICE fm_lane_mask fm_ballot(bool condition);
FM_DEVICE fm_lane_mask fm_lanes_with(int value); /* that have this lane's value */
FM_DEVICE int fm_warp_sum(int value);
FM_DEVICE uint32_t fm_warp_min(uint32_t value);
FM_DEVICE uint32_t fm_warp_max(uint32_t value);
FM_DEVICE int fm_warp_scan(int value); /* inclusive */

FM_DEVICE int fm_count_lanes(fm_lane_mask lanes) {
  return (int)(FM_WARP_SIZE == 64 ? __popcll(lanes) : __popc((uint32_t)lanes));
}
FM_DEVICE int fm_warp_count(bool condition) { return fm_count_lanes(fm_ballot(condition)); }

struct fm_plus {
  template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct fm_maximum {
  template <class T> __device__ T operator()(T a, T b) const { return max(a, b); }
};
struct fm_minimum {
  template <class T> __device__ T operator()(T a, T b) const { return min(a, b); }
};

/* Gives each of `lanes` neighbouring lanes, a power of two, their combined value. */
template <class T, class Combine>
FM_DEVICE T fm_warp_reduce(T value, Combine combine, int lanes = FM_WARP_SIZE) {
#pragma unroll
  for (int mask = 1; mask < lanes; mask *= 2)
    value = combine(value, fm_shuffle_xor(value, mask));
  return value;
}

#ifdef FM_WITH_HIP
#include "gpu/amd/warp.cuh"
#else
#include "gpu/nvidia/warp.cuh"
#endif

/* The largest of `least` and the values of the lanes before this one. */
FM_DEVICE int fm_largest_before(int value, int least) {
#pragma unroll
  for (int distance = 1; distance < FM_WARP_SIZE; distance *= 2)
    value = max(value, fm_shuffle(value, max(fm_lane() - distance, 0)));
  const int before = fm_shuffle(value, max(fm_lane() - 1, 0));
  return fm_lane() ? max(before, least) : least;
}

/* A group is whole warps with a barrier of their own. This one is the CTA. */
template <int THREADS> struct fm_cta {
  static constexpr int size = THREADS;
  __device__ int thread() const { return (int)threadIdx.x; }
  __device__ void sync() const { __syncthreads(); }
};

constexpr int FM_MAX_GROUP_WARPS = 1024 / FM_WARP_SIZE;

/* An exclusive scan over the group. `partials` is shared memory, free to reuse after the group's
 * next barrier. */
template <class Group> FM_DEVICE int fm_group_scan(Group group, int value, int *partials) {
  const int warp = group.thread() / FM_WARP_SIZE;
  const int through = fm_warp_scan(value);
  if (fm_lane() == FM_WARP_SIZE - 1)
    partials[warp] = through;
  group.sync();
  return through - value + fm_warp_sum(fm_lane() < warp ? partials[fm_lane()] : 0);
}

/* After that scan, the sum over all of the group. */
template <class Group> FM_DEVICE int fm_group_total(Group, const int *partials) {
  return fm_warp_sum(fm_lane() < Group::size / FM_WARP_SIZE ? partials[fm_lane()] : 0);
}

#endif
