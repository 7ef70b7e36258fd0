/* Sets of a warp's lanes. */
#ifndef FM_GPU_LANES_CUH
#define FM_GPU_LANES_CUH

#include "gpu/memory.cuh"

FM_DEVICE int fm_lanes_before(fm_lane_mask lanes) {
  return fm_count_lanes(lanes << 1 << (FM_WARP_SIZE - 1 - fm_lane()));
}

/* -1 if there is none. */
FM_DEVICE int fm_first_lane(fm_lane_mask lanes) {
  return (int)(FM_WARP_SIZE == 64 ? __ffsll((long long)lanes) : __ffs((int)lanes)) - 1;
}

/* For addresses in global memory. */
template <class T> FM_DEVICE T *fm_shuffle_pointer(T *pointer, int lane) {
  return (T *)fm_global_pointer(fm_shuffle(fm_global_address(pointer), lane));
}

#endif
