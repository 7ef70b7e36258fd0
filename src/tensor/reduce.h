/* What the kernels of the reductions share. */
#ifndef FM_TENSOR_REDUCE_H
#define FM_TENSOR_REDUCE_H

#include "tensor/modes.h"

#include <fulmen/reduce.h>

FM_BEGIN_C

enum { FM_KEPT, FM_REDUCED }; /* groups of modes, each in the order of x's strides */
enum { FM_SUM, FM_MEAN, FM_MAX, FM_MIN, FM_SQUARES, FM_SOURCE, FM_REDUCE_TENSORS };

typedef struct fm_reduce_problem {
  fm_modes modes;
  fm_strided tensors[FM_REDUCE_TENSORS];
  int64_t results, terms; /* the sizes of the two groups */
  bool along_terms;       /* whether x is denser that way */
} fm_reduce_problem;

typedef struct __attribute__((aligned(16))) fm_summary {
  float sum, squares, max, min;
} fm_summary;

FM_INLINE fm_summary fm_summary_of_nothing(void) {
  const fm_summary nothing = {0, 0, -INFINITY, INFINITY};
  return nothing;
}

/* Its max and min may pass over a NaN. The squares are NaN exactly if an element is. */
FM_INLINE fm_summary fm_combine_summaries(fm_summary a, fm_summary b) {
  const fm_summary both = {a.sum + b.sum, a.squares + b.squares, a.max > b.max ? a.max : b.max,
                           a.min < b.min ? a.min : b.min};
  return both;
}

FM_INLINE void fm_summary_values(const fm_reduce_problem *p, fm_summary s,
                                 float values[FM_SOURCE]) {
  values[FM_SUM] = s.sum;
  values[FM_MEAN] = s.sum / (float)p->terms;
  values[FM_MAX] = isnan(s.squares) ? NAN : s.max;
  values[FM_MIN] = isnan(s.squares) ? NAN : s.min;
  values[FM_SQUARES] = s.squares;
}

/* On the CPU. */
void fm_store_summary(const fm_reduce_problem *p, int64_t result, fm_summary summary);

bool fm_wants_reductions(const fm_reductions *out);

/* Fills in the problem, given a checked x and the names of the five outputs and of the step. */
fm_status fm_check_reductions(fm_checker *checker, const char *const *names,
                              const fm_reductions *out, const fm_tensor *x, int64_t axes,
                              fm_reduce_problem *p);

extern const fm_kernel fm_reduce_reference, fm_reduce_gpu;
FM_DECLARE_CPU_KERNELS(fm_reduce);
extern const fm_kernel *const fm_reduce_kernels[];

FM_END_C

#endif
