/* Sparse attention on f32 operands, in which nothing is rounded below fp32. Its lists' caches are
 * matrices of floats, whatever their `format` says. */
#ifndef FM_ATTENTION_SPARSE_SPARSE_F32_H
#define FM_ATTENTION_SPARSE_SPARSE_F32_H

#include "attention/sparse/sparse.h"

#include <float.h>

FM_BEGIN_C

FM_INLINE const float *fm_sparse_f32_row(const fm_sparse_list *list, int32_t slot) {
  return (const float *)(list->cache.data + slot * list->cache.page_bytes);
}

/* A head's softmax over the rows so far: row_sum adds up exp(logit - row_max). */
typedef struct fm_running_softmax {
  float row_max, row_sum;
} fm_running_softmax;

FM_INLINE fm_running_softmax fm_softmax_of_nothing(void) {
  const fm_running_softmax softmax = {-FLT_MAX, 0};
  return softmax;
}

/* Folds in a logit and returns its probability. The accumulators must be rescaled by `carry`. */
FM_INLINE float fm_softmax_admit(fm_running_softmax *softmax, float logit, float *carry) {
  const bool leads = logit > softmax->row_max;
  const float smaller = expf(-fabsf(logit - softmax->row_max));
  const float prob = leads ? 1.0f : smaller;
  *carry = leads ? smaller : 1.0f;
  softmax->row_max = leads ? logit : softmax->row_max;
  softmax->row_sum = softmax->row_sum * *carry + prob;
  return prob;
}

/* A head's accumulators are flushed to their totals after this many entries of a list. */
enum { FM_SPARSE_F32_CHAIN = 4096 };

/* Flushes row_sum to `carried`, and returns the factor that rescales the totals before the
 * accumulators are flushed to them. */
FM_INLINE float fm_softmax_carry(fm_running_softmax *carried, fm_running_softmax *softmax) {
  const float factor = expf(carried->row_max - softmax->row_max);
  carried->row_max = softmax->row_max;
  carried->row_sum *= factor;
  fm_carry(&carried->row_sum, &softmax->row_sum);
  return factor;
}

/* What turns head h's accumulators into its output. */
FM_INLINE float fm_softmax_factor(const fm_sparse_problem *p, int64_t h,
                                  fm_running_softmax softmax) {
  const float sink = expf(fm_float_or(&p->sink, h, 0, -INFINITY) - softmax.row_max);
  return softmax.row_sum == 0 ? 0 : 1 / (softmax.row_sum + sink);
}

FM_INLINE void fm_softmax_report(const fm_sparse_problem *p, int64_t t, int64_t h,
                                 fm_running_softmax softmax) {
  const float lse = softmax.row_max + logf(softmax.row_sum);
  if (p->lse.data)
    *(float *)fm_at(&p->lse, t, h) = lse;
  if (p->max_logits.data)
    *(float *)fm_at(&p->max_logits, t, h) = softmax.row_sum > 0 ? softmax.row_max : lse;
}

extern const fm_kernel fm_sparse_attention_f32_gpu;
FM_DECLARE_CPU_KERNELS(fm_sparse_attention_f32);

FM_END_C

#endif
