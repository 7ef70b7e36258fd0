/* What every source file, host or device, may assume. */
#ifndef FM_CORE_BASE_H
#define FM_CORE_BASE_H

#include <fulmen/core.h>
#include <stdbool.h>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define FM_INLINE static inline __host__ __device__
#else
#define FM_INLINE static inline
#endif

/* For a constant that points to host functions, which HIP would otherwise put on the GPU too. */
#ifdef __HIP_DEVICE_COMPILE__
#define FM_HOST_DATA inline
#else
#define FM_HOST_DATA
#endif

#ifdef __cplusplus
#define FM_BEGIN_C extern "C" {
#define FM_END_C }
#else
#define FM_BEGIN_C
#define FM_END_C
#endif

#define FM_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* The most queries, keys or list entries in a call: leaves int32 positions room for a tile more. */
#define FM_MAX_ROWS ((int64_t)1 << 30)

/* The most terms that are added to one fp32 sum in turn. Rounding then costs at most 2^-15 of it,
 * so longer sums have two levels: each such sum is flushed to a total. */
#define FM_LONGEST_CHAIN 1024

/* Flushes a sum to its total, and leaves the rounding error in the sum, as in Kahan summation. */
FM_INLINE void fm_carry(float *total, float *sum) {
  const float before = *total;
  *total = before + *sum;
  const float rest = *sum - (*total - before);
  *sum = __builtin_isfinite(rest) ? rest : 0;
}

FM_INLINE int64_t fm_min(int64_t a, int64_t b) { return a < b ? a : b; }
FM_INLINE int64_t fm_max(int64_t a, int64_t b) { return a > b ? a : b; }
FM_INLINE int64_t fm_clamp(int64_t x, int64_t low, int64_t high) {
  return fm_min(fm_max(x, low), high);
}
FM_INLINE int64_t fm_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
/* a / b for a >= 0 and b > 0, without the slow 64-bit division where it can be spared. */
FM_INLINE int64_t fm_quotient(int64_t a, int64_t b) {
  if (b == 1)
    return a;
  return (a | b) >> 32 ? a / b : (uint32_t)a / (uint32_t)b;
}
FM_INLINE int64_t fm_round_up(int64_t a, int64_t b) { return fm_ceil_div(a, b) * b; }

#endif
