/* What the SwiGLU kernels share. */
#ifndef FM_MOE_SWIGLU_H
#define FM_MOE_SWIGLU_H

#include "core/dispatch.h"

#include <fulmen/moe.h>

FM_BEGIN_C

/* Activations in FP8 have a scale for each this many elements of a row. */
enum { FM_ACTIVATION_BLOCK = 128 };

/* How many scales a row of that width has. */
static inline fm_dim fm_activation_blocks(const fm_dim *width) {
  const fm_dim blocks = {"blocks",      0, 0,   fm_ceil_div(width->size, FM_ACTIVATION_BLOCK),
                         width->source, 0, NULL};
  return blocks;
}

typedef struct fm_gating {
  float limit; /* infinity for none */
  float alpha, up_offset;
  float exponent; /* -alpha * log2(e), so that sigmoid(alpha g) = 1 / (1 + 2^(exponent g)) */
} fm_gating;

/* x, out and scales are viewed as [G, M, ...], with G = 1 if they have none. */
typedef struct fm_swiglu_problem {
  fm_view x, out;
  fm_view scales; /* absent unless out is e4m3 */
  fm_view counts; /* group_counts or group_ends, if either came */
  int32_t ends;   /* how many of the latter */
  fm_gating gating;
  int32_t groups, rows; /* G, M */
  int32_t width;        /* I */
  bool interleaved, power_of_two;
} fm_swiglu_problem;

fm_status fm_check_swiglu(const fm_swiglu_args *given, fm_checker *checker, fm_swiglu_problem *p);

FM_INLINE int64_t fm_swiglu_rows(const fm_swiglu_problem *p, int64_t group) {
  int64_t rows = fm_length_or(&p->counts, group, p->rows, p->rows);
  for (int32_t i = 1; i < p->ends; i++)
    rows = fm_max(rows, fm_length_or(&p->counts, i, p->rows, 0));
  return rows;
}

/* The scale of a row's element. */
FM_INLINE float *fm_swiglu_scale(const fm_swiglu_problem *p, int64_t group, int64_t row,
                                 int64_t element) {
  return (float *)fm_at(&p->scales, group, row) +
         element / FM_ACTIVATION_BLOCK * p->scales.stride[2];
}

extern const fm_kernel fm_swiglu_reference, fm_swiglu_gpu;
FM_DECLARE_CPU_KERNELS(fm_swiglu);

FM_END_C

#endif
