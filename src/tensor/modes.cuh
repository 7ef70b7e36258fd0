/* Modes on a GPU, where a division is a multiplication. */
#ifndef FM_TENSOR_MODES_CUH
#define FM_TENSOR_MODES_CUH

#include "gpu/divisor.cuh"
#include "tensor/modes.h"

/* Quicker where both the size and the index are under 2^31. */
struct fm_mode_size : fm_divisor {
  uint32_t short_multiplier;

  using fm_divisor::split;
  __device__ __forceinline__ int32_t split(int32_t &n) const {
    const int32_t whole = n;
    n = (int32_t)(__umulhi(2 * (uint32_t)n, short_multiplier) >> shift);
    return whole - n * (int32_t)value;
  }
};

struct fm_divided_modes {
  fm_mode_size size[FM_MAX_MODES];
  int32_t first[FM_MODE_GROUPS + 1];

  static fm_divided_modes of(const fm_modes &modes) {
    fm_divided_modes divided = {};
    memcpy(divided.first, modes.first, sizeof divided.first);
    for (int mode = 0; mode < modes.first[FM_MODE_GROUPS]; mode++) {
      const fm_divisor size = fm_divisor::of(fm_max(modes.size[mode], 1));
      divided.size[mode] = {size, (uint32_t)(((size.multiplier - 1) >> 32) + 1)};
    }
    return divided;
  }

  /* As fm_offset_in. */
  template <class Index>
  __device__ __forceinline__ int64_t offset(int group, const fm_strided &x, Index index) const {
    int64_t sum = 0;
    int mode = first[group + 1] - 1;
#pragma unroll 1
    for (; mode > first[group]; mode--)
      sum += size[mode].split(index) * x.stride[mode];
    return mode == first[group] ? sum + index * x.stride[mode] : 0;
  }
};

#endif
