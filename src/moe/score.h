/* Routing's scores, in IEEE operations only and with none fused, so that every back end gets the
 * same bits and so chooses the same experts. Nothing branches on a value, which lets a compiler
 * vectorize a loop over them. */
#ifndef FM_MOE_SCORE_H
#define FM_MOE_SCORE_H

#include "core/convert.h"

#include <float.h>
#include <fulmen/moe.h>

/* a * b + c, rounded twice. Host code is built without contraction. */
FM_INLINE float fm_unfused(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b) + c;
#else
  return a * b + c;
#endif
}

FM_INLINE float fm_either(bool first, float a, float b) {
  const uint32_t mask = 0 - (uint32_t)first;
  return fm_float_of((fm_bits_of(a) & mask) | (fm_bits_of(b) & ~mask));
}

/* exp(x) for x <= 0, to 2e-7. Where that is close to subnormal, and for NaN, it is 0. */
FM_INLINE float fm_score_exp(float x) {
  const bool in_range = x > -86;
  x = fm_either(in_range, x, 0);
  const float rounder = 0x1.8p23f + 127; /* leaves a biased exponent in a sum's lowest bits */
  const float exponent = fm_unfused(x, 1.44269504f, rounder);
  const float n = exponent - rounder;
  const float r = fm_unfused(n, 2.12194440e-4f, fm_unfused(n, -0.693359375f, x)); /* x - n ln 2 */
  float series = fm_unfused(r, 1.0f / 5040, 1.0f / 720);
  series = fm_unfused(r, fm_unfused(r, series, 1.0f / 120), 1.0f / 24);
  series = fm_unfused(r, fm_unfused(r, series, 1.0f / 6), 0.5f);
  series = fm_unfused(r, fm_unfused(r, series, 1), 1);
  return fm_either(in_range, series * fm_float_of(fm_bits_of(exponent) << 23), 0);
}

/* log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)). */
FM_INLINE float fm_score_log1p(float x) {
  const float s = x / (2 + x);
  const float square = s * s;
  float series = fm_unfused(square, 2.0f / 15, 2.0f / 13);
  series = fm_unfused(square, fm_unfused(square, series, 2.0f / 11), 2.0f / 9);
  series = fm_unfused(square, fm_unfused(square, series, 2.0f / 7), 2.0f / 5);
  series = fm_unfused(square, fm_unfused(square, series, 2.0f / 3), 2);
  return fm_unfused(s, series, 0);
}

FM_INLINE float fm_finite_logit(float logit) {
  return fm_float_of(fm_bits_of(logit) - (fabsf(logit) == INFINITY));
}

/* What a softmax needs of its row. */
typedef struct fm_softmax_row {
  float row_max; /* of fm_finite_logit */
  float row_sum;
} fm_softmax_row;

/* Terms are summed in fixed point, which no order changes. */
FM_INLINE int32_t fm_softmax_term(float logit, float row_max) {
  return (int32_t)fm_unfused(fm_score_exp(fm_finite_logit(logit) - row_max), 0x1p30f, 0.5f);
}

FM_INLINE float fm_softmax_row_sum(int64_t terms) { return (float)terms * 0x1p-30f; }

FM_INLINE float fm_score_of(int score, float logit, fm_softmax_row row) {
  const float x = fm_finite_logit(logit);
  const float small = fm_score_exp(score == FM_SCORE_SOFTMAX ? x - row.row_max : -fabsf(x));
  const float value = score == FM_SCORE_SOFTMAX ? small / row.row_sum
                      : score == FM_SCORE_SIGMOID
                          ? fm_either(x < 0, small, 1) / (1 + small)
                          : sqrtf(fm_either(x < 0, 0, x) + fm_score_log1p(small));
  return fm_either(isnan(logit), logit, value);
}

#endif
