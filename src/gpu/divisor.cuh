/* Division by a number that the host knows, as a multiplication. */
#ifndef FM_GPU_DIVISOR_CUH
#define FM_GPU_DIVISOR_CUH

#include "gpu/warp.cuh"

/* log2, rounded up. */
static inline int fm_bits_to_hold(int64_t count) {
  return count > 1 ? 64 - __builtin_clzll(count - 1) : 0;
}

/* Exact for every dividend from 0 to 2^63 - 1. */
struct fm_divisor {
  uint64_t multiplier;
  int64_t value;
  int shift;

  static fm_divisor of(int64_t value) {
    const int shift = fm_bits_to_hold(value);
    return {(uint64_t)((((__uint128_t)1 << (63 + shift)) + value - 1) / value), value, shift};
  }

  __device__ __forceinline__ int64_t quotient(int64_t n) const {
    return (int64_t)(__umul64hi(2 * (uint64_t)n, multiplier) >> shift);
  }

  /* Leaves the quotient in `n` and returns the remainder. */
  __device__ __forceinline__ int64_t split(int64_t &n) const {
    const int64_t whole = n;
    n = quotient(whole);
    return whole - n * value;
  }
};

/* The same for dividends under 2^31. */
struct fm_divisor32 {
  uint32_t multiplier;
  int32_t value, shift;

  static fm_divisor32 of(int32_t value) {
    const int shift = fm_bits_to_hold(value);
    return {(uint32_t)((((uint64_t)1 << (31 + shift)) + value - 1) / value), value, shift};
  }

  __device__ __forceinline__ int quotient(int n) const {
    return (int)(__umulhi(2 * (uint32_t)n, multiplier) >> shift);
  }
  __device__ __forceinline__ int remainder(int n) const { return n - quotient(n) * value; }
};

#endif
