/* Waves (warps) and groups of them. Portable kernels reach other lanes only through this file,
 * and assume of FM_WAVE only that it is 32 or 64. */
#ifndef FM_GPU_WAVE_CUH
#define FM_GPU_WAVE_CUH

#include "core/base.h"

#define FM_DEVICE static __device__ __forceinline__

constexpr int FM_WAVE = 32;
typedef uint32_t fm_lane_mask; /* a bit for each lane */

FM_DEVICE int fm_lane() { return (int)(threadIdx.x % FM_WAVE); }
FM_DEVICE int fm_wave_index() { return (int)(threadIdx.x / FM_WAVE); }

/* Every lane of the wave must reach these together. */
template <class T> FM_DEVICE T fm_from_lane(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}
template <class T> FM_DEVICE T fm_from_lane_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}
FM_DEVICE void fm_wave_sync() { __syncwarp(); } /* also orders their memory accesses */
FM_DEVICE bool fm_wave_any(bool condition) { return __any_sync(~0u, condition); }

FM_DEVICE fm_lane_mask fm_ballot(bool condition) { return __ballot_sync(~0u, condition); }
FM_DEVICE int fm_wave_count(bool condition) { return __popc(fm_ballot(condition)); }

FM_DEVICE int fm_wave_sum(int value) { return __reduce_add_sync(~0u, value); }
FM_DEVICE uint32_t fm_wave_min(uint32_t value) { return __reduce_min_sync(~0u, value); }
FM_DEVICE uint32_t fm_wave_max(uint32_t value) { return __reduce_max_sync(~0u, value); }

/* The sum over this lane and those before it. */
FM_DEVICE int fm_wave_scan(int value) {
#pragma unroll
  for (int distance = 1; distance < FM_WAVE; distance *= 2) {
    const int before = __shfl_up_sync(~0u, value, distance);
    value += fm_lane() >= distance ? before : 0;
  }
  return value;
}

struct fm_plus {
  template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};
struct fm_larger {
  template <class T> __device__ T operator()(T a, T b) const { return max(a, b); }
};
struct fm_smaller {
  template <class T> __device__ T operator()(T a, T b) const { return min(a, b); }
};

/* Gives each of `lanes` neighbouring lanes, a power of two, their combined value. */
template <class T, class Combine>
FM_DEVICE T fm_wave_reduce(T value, Combine combine, int lanes = FM_WAVE) {
#pragma unroll
  for (int mask = 1; mask < lanes; mask *= 2)
    value = combine(value, fm_from_lane_xor(value, mask));
  return value;
}

/* Sets bits of a word in shared memory if `wanted`. The compiler would branch around an atomic. */
FM_DEVICE void fm_set_bits_if(bool wanted, uint32_t *word, uint32_t bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.shared.or.b32 [%1], %2; }" ::"r"(
                   (uint32_t)wanted),
               "r"((uint32_t)__cvta_generic_to_shared(word)), "r"(bits)
               : "memory");
}

/* A group is whole waves with a barrier of their own. This one is the block. */
template <int THREADS> struct fm_block {
  static constexpr int size = THREADS;
  __device__ int thread() const { return (int)threadIdx.x; }
  __device__ void sync() const { __syncthreads(); }
};

constexpr int FM_MAX_GROUP_WAVES = 1024 / FM_WAVE;

/* The sum over the group's earlier threads. `partials` is shared memory, free to reuse after the
 * group's next barrier. */
template <class Group> FM_DEVICE int fm_group_scan(Group group, int value, int *partials) {
  const int wave = group.thread() / FM_WAVE;
  const int through = fm_wave_scan(value);
  if (fm_lane() == FM_WAVE - 1)
    partials[wave] = through;
  group.sync();
  return through - value + fm_wave_sum(fm_lane() < wave ? partials[fm_lane()] : 0);
}

/* After that scan, the sum over all of the group. */
template <class Group> FM_DEVICE int fm_group_total(Group, const int *partials) {
  return fm_wave_sum(fm_lane() < Group::size / FM_WAVE ? partials[fm_lane()] : 0);
}

#endif
