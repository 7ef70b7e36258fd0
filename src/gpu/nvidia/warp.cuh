/* gpu/warp.cuh on NVIDIA's GPUs. */
#ifndef FM_GPU_NVIDIA_WARP_CUH
#define FM_GPU_NVIDIA_WARP_CUH

FM_DEVICE int fm_warp_index() { return (int)(threadIdx.x / FM_WARP_SIZE); }

template <class T> FM_DEVICE T fm_warp_uniform(T value) { return value; }

template <class T> FM_DEVICE T fm_shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}
template <class T> FM_DEVICE T fm_shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}
FM_DEVICE void fm_warp_sync() { __syncwarp(); }
FM_DEVICE bool fm_warp_any(bool condition) { return __any_sync(~0u, condition); }
FM_DEVICE fm_lane_mask fm_ballot(bool condition) { return __ballot_sync(~0u, condition); }
FM_DEVICE fm_lane_mask fm_lanes_with(int value) { return __match_any_sync(~0u, value); }

FM_DEVICE int fm_warp_sum(int value) { return __reduce_add_sync(~0u, value); }
FM_DEVICE uint32_t fm_warp_min(uint32_t value) { return __reduce_min_sync(~0u, value); }
FM_DEVICE uint32_t fm_warp_max(uint32_t value) { return __reduce_max_sync(~0u, value); }

FM_DEVICE int fm_warp_scan(int value) {
#pragma unroll
  for (int distance = 1; distance < FM_WARP_SIZE; distance *= 2) {
    const int before = __shfl_up_sync(~0u, value, distance);
    value += fm_lane() >= distance ? before : 0;
  }
  return value;
}

#endif
