/* What the kernels of mHC share. */
#ifndef FM_LAYER_MHC_H
#define FM_LAYER_MHC_H

#include "layer/vectors.h"

FM_BEGIN_C

#define FM_MHC_MAX_STREAMS 4
#define FM_MHC_MAX_COLUMNS 32

/* x and post have no data if they are absent. */
typedef struct fm_mix_problem {
  fm_view streams, comb, x, post, out;
  int32_t tokens, dim;
  int32_t sources, targets; /* S and J */
} fm_mix_problem;

/* Of fm_mhc_pre; or of fm_mhc_project, whose x is viewed as one stream. */
typedef struct fm_mhc_problem {
  fm_view streams, fn;
  int32_t tokens, count, dim, columns; /* T, S, D and N */
  bool only_projects;
  fm_view projected, squares; /* if so */
  fm_view scale, base, previous_pre, out, pre, post, comb;
  float norm_epsilon, epsilon;
  int32_t iterations;
} fm_mhc_problem;

/* The mix that makes `out`, once `pre` is there. */
static inline fm_mix_problem fm_mhc_collapse(const fm_mhc_problem *p) {
  fm_mix_problem mix;
  memset(&mix, 0, sizeof mix);
  mix.streams = p->streams;
  mix.comb = p->previous_pre.data ? p->previous_pre : p->pre;
  mix.out = p->out;
  mix.out.stride[1] = 0;
  mix.tokens = p->tokens;
  mix.dim = p->dim;
  mix.sources = p->count;
  mix.targets = 1;
  return mix;
}

/* Element [t, i, j] of comb, or with j = 0 element [t, i] of pre or post. */
FM_INLINE float *fm_gate_at(const fm_view *view, int64_t t, int i, int j) {
  return (float *)fm_at(view, t, i) + j * view->stride[2];
}

/* The definition of all that follows the projection, but for `out`. `sums` has the token's N
 * products, and then its sum of squares. */
void fm_mhc_finish_token(const fm_mhc_problem *p, int32_t t, const double *sums);

/* fm_mhc_pre and fm_mhc_project both run the kernels of fm_mhc, under the name "mhc". */
extern const fm_kernel fm_mhc_reference, fm_mhc_gpu, fm_mhc_mix_reference, fm_mhc_mix_gpu;
FM_DECLARE_CPU_KERNELS(fm_mhc);
FM_DECLARE_CPU_KERNELS(fm_mhc_mix);

FM_END_C

#endif
