/* The vector layer, for *_cpu.c files: the primitives of one instruction set, and what is built
 * from them in the same way on all. No access needs more alignment than its elements do. */
#ifndef FM_CPU_VEC_H
#define FM_CPU_VEC_H

#include "cpu/isa.h"
#include "cpu/lanes.h"

#if FM_LANES == 16
#include "cpu/vec_avx512.h"
#elif FM_LANES == 8
#include "cpu/vec_avx2.h"
#elif defined(FM_NEON)
#include "cpu/vec_neon.h"
#else
#include "cpu/vec_generic.h"
#endif

FM_INLINE fm_vec fm_vec_load(const float *from) {
  fm_vec x;
  memcpy(&x, from, sizeof x);
  return x;
}

FM_INLINE fm_ivec fm_ivec_load(const int32_t *from) {
  fm_ivec x;
  memcpy(&x, from, sizeof x);
  return x;
}

FM_INLINE void fm_vec_store(float *to, fm_vec x) { memcpy(to, &x, sizeof x); }
FM_INLINE void fm_ivec_store(int32_t *to, fm_ivec x) { memcpy(to, &x, sizeof x); }

FM_INLINE fm_ivec fm_ivec_splat(int32_t x) { return (fm_ivec){0} + x; }

/* 0, 1, 2 and so on. */
FM_INLINE fm_ivec fm_ivec_iota(void) {
  static const int32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return fm_ivec_load(lanes);
}

/* `condition` is the result of a comparison. */
FM_INLINE fm_uvec fm_uvec_select(fm_ivec condition, fm_uvec yes, fm_uvec no) {
  return ((fm_uvec)condition & yes) | (~(fm_uvec)condition & no);
}

FM_INLINE fm_vec fm_vec_select(fm_ivec condition, fm_vec yes, fm_vec no) {
  return (fm_vec)fm_uvec_select(condition, (fm_uvec)yes, (fm_uvec)no);
}

/* The bits of |x|, which order as the magnitudes do, with NaN above infinity. */
FM_INLINE fm_ivec fm_vec_magnitude(fm_vec x) { return (fm_ivec)x & 0x7fffffff; }
FM_INLINE fm_ivec fm_vec_is_nan(fm_vec x) { return fm_vec_magnitude(x) > 0x7f800000; }
FM_INLINE fm_ivec fm_vec_is_finite(fm_vec x) { return fm_vec_magnitude(x) < 0x7f800000; }

/* The largest lane of a vector that holds no NaN. */
FM_INLINE float fm_vec_reduce_max(fm_vec x) {
  FM_UNROLL
  for (int width = 1; width < FM_LANES; width *= 2) {
    fm_vec low;
    fm_vec high;
    fm_vec_zip(x, x, &low, &high);
    x = fm_vec_max(low, high);
  }
  return x[0];
}

FM_FORCE_INLINE float fm_vec_reduce_sum(fm_vec x) {
  FM_UNROLL
  for (int apart = 1; apart < FM_LANES; apart *= 2)
    x += fm_vec_swap(x, apart);
  return x[0];
}

FM_INLINE int32_t fm_ivec_reduce_max(fm_ivec x) {
  FM_UNROLL
  for (int width = 1; width < FM_LANES; width *= 2) {
    fm_vec halves[2];
    fm_vec_zip((fm_vec)x, (fm_vec)x, &halves[0], &halves[1]);
    x = fm_ivec_max((fm_ivec)halves[0], (fm_ivec)halves[1]);
  }
  return x[0];
}

FM_INLINE int32_t fm_ivec_sum(fm_ivec x) {
  FM_UNROLL
  for (int width = 1; width < FM_LANES; width *= 2) {
    fm_vec parts[2];
    fm_vec_zip((fm_vec)x, (fm_vec)x, &parts[0], &parts[1]);
    x = (fm_ivec)parts[0] + (fm_ivec)parts[1];
  }
  return x[0];
}

FM_FORCE_INLINE void fm_vec_transpose(fm_vec rows[FM_LANES]) {
  FM_UNROLL
  for (int width = 1; width < FM_LANES; width *= 2) {
    fm_vec zipped[FM_LANES];
    FM_UNROLL
    for (int64_t i = 0; i < FM_LANES / 2; i++)
      fm_vec_zip(rows[i], rows[i + FM_LANES / 2], &zipped[2 * i], &zipped[2 * i + 1]);
    FM_UNROLL
    for (int i = 0; i < FM_LANES; i++)
      rows[i] = zipped[i];
  }
}

/* Loads FM_LANES vectors, `stride` floats apart, so that lane i of each column is from the i-th. */
FM_FORCE_INLINE void fm_vec_load_columns(fm_vec columns[FM_LANES], const float *from,
                                         int64_t stride) {
  FM_UNROLL
  for (int i = 0; i < FM_LANES; i++)
    columns[i] = fm_vec_load(from + i * stride);
  fm_vec_transpose(columns);
}

#define FM_LOG2_E 1.44269504f

/* 2^x for x <= 128, to a relative error of 3e-7: exactly 1 at 0, 0 below -126.5, and NaN for NaN.
 */
FM_INLINE fm_vec fm_vec_exp2(fm_vec x) {
  static const float taylor[] = {1.54035304e-4f,
                                 1.33335581e-3f,
                                 9.61812911e-3f,
                                 5.55041087e-2f,
                                 2.40226507e-1f,
                                 6.93147181e-1f,
                                 1.0f};
  const float rounder = 0x1.8p23f + 127; /* leaves a biased exponent in a sum's lowest bits */
  const fm_vec bounded = fm_vec_max(fm_vec_splat(-127), x);
  const fm_vec exponent = bounded + rounder;
  const fm_vec fraction = bounded - (exponent - rounder);
  fm_vec power = fm_vec_splat(taylor[0]);
  FM_UNROLL
  for (size_t i = 1; i < FM_COUNT(taylor); i++)
    power = fm_vec_fma(power, fraction, fm_vec_splat(taylor[i]));
  return power * (fm_vec)((fm_uvec)exponent << 23);
}

#endif
