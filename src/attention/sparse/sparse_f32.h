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

/* A head's softmax over the rows so far: `total` sums exp(logit - largest). */
typedef struct fm_running_softmax {
  float largest, total;
} fm_running_softmax;

FM_INLINE fm_running_softmax fm_softmax_of_nothing(void) {
  const fm_running_softmax softmax = {-FLT_MAX, 0};
  return softmax;
}

/* Takes in a logit and returns its row's weight. The sums so far must be multiplied by `carry`. */
FM_INLINE float fm_softmax_admit(fm_running_softmax *softmax, float logit, float *carry) {
  const bool leads = logit > softmax->largest;
  const float smaller = expf(-fabsf(logit - softmax->largest));
  const float weight = leads ? 1.0f : smaller;
  *carry = leads ? smaller : 1.0f;
  softmax->largest = leads ? logit : softmax->largest;
  softmax->total = softmax->total * *carry + weight;
  return weight;
}

/* A head's sums are carried after so many entries of a list. */
enum { FM_SPARSE_F32_CHAIN = 4096 };

/* Moves the softmax's total to `carried`, and returns what the carried sums must be multiplied by
 * before they too take in the rest. */
FM_INLINE float fm_softmax_carry(fm_running_softmax *carried, fm_running_softmax *softmax) {
  const float factor = expf(carried->largest - softmax->largest);
  carried->largest = softmax->largest;
  carried->total *= factor;
  fm_carry(&carried->total, &softmax->total);
  return factor;
}

/* What turns head h's sums into its output. */
FM_INLINE float fm_softmax_factor(const fm_sparse_problem *p, int64_t h,
                                  fm_running_softmax softmax) {
  const float sink = expf(fm_float_or(&p->sink, h, 0, -INFINITY) - softmax.largest);
  return softmax.total == 0 ? 0 : 1 / (softmax.total + sink);
}

FM_INLINE void fm_softmax_report(const fm_sparse_problem *p, int64_t t, int64_t h,
                                 fm_running_softmax softmax) {
  const float lse = softmax.largest + logf(softmax.total);
  if (p->lse.data)
    *(float *)fm_at(&p->lse, t, h) = lse;
  if (p->max_logits.data)
    *(float *)fm_at(&p->max_logits, t, h) = softmax.total > 0 ? softmax.largest : lse;
}

extern const fm_kernel fm_sparse_attention_f32_gpu;
FM_DECLARE_CPU_KERNELS(fm_sparse_attention_f32);

FM_END_C

#endif
