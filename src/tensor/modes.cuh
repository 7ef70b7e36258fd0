/* Modes on a GPU, where a division is a multiplication. */
#ifndef FM_TENSOR_MODES_CUH
#define FM_TENSOR_MODES_CUH

#include "gpu/divisor.cuh"
#include "tensor/modes.h"

struct fm_divided_modes {
  fm_divisor size[FM_MAX_MODES];
  int32_t first[FM_MODE_GROUPS + 1];

  static fm_divided_modes of(const fm_modes &modes) {
    fm_divided_modes divided = {};
    memcpy(divided.first, modes.first, sizeof divided.first);
    for (int mode = 0; mode < modes.first[FM_MODE_GROUPS]; mode++)
      divided.size[mode] = fm_divisor::of(fm_max(modes.size[mode], 1));
    return divided;
  }

  /* As fm_offset_in. */
  __device__ __forceinline__ int64_t offset(int group, const fm_strided &x, int64_t index) const {
    int64_t sum = 0;
    int mode = first[group + 1] - 1;
#pragma unroll 1
    for (; mode > first[group]; mode--)
      sum += size[mode].split(index) * x.stride[mode];
    return mode == first[group] ? sum + index * x.stride[mode] : 0;
  }
};

#endif
