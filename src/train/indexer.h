/* What the kernels that train the indexer share. */
#ifndef FM_TRAIN_INDEXER_H
#define FM_TRAIN_INDEXER_H

#include "indexer/indexer.h"

FM_BEGIN_C

/* One struct serves fm_indexer_selected and fm_indexer_backward. Where `listed` is set, `indices`
 * is an input. Any of T, S and n may be 0. */
typedef struct fm_indexer_train_problem {
  fm_indexer_problem in; /* without scales; `scores` is the output of fm_indexer_selected */
  fm_view grad_scores, grad_q, grad_k, grad_weights;
  int32_t columns; /* of the scores and their gradient: n if `listed`, or else S */
  bool listed, deterministic, accumulate;
} fm_indexer_train_problem;

/* The columns in which a query with this range may have keys. */
FM_INLINE fm_range fm_indexer_columns(const fm_indexer_train_problem *p, fm_range range) {
  const fm_range list = {0, range.start < range.end ? p->columns : 0};
  return p->listed ? list : range;
}

/* The key in one of query t's columns, or -1 if that is skipped. */
FM_INLINE int32_t fm_indexer_key(const fm_indexer_train_problem *p, int64_t t, fm_range range,
                                 int32_t column) {
  const int32_t s = p->listed ? *(const int32_t *)fm_at(&p->in.indices, t, column) : column;
  return range.start <= s && s < range.end ? s : -1;
}

FM_INLINE float fm_indexer_grad_score(const fm_indexer_train_problem *p, int64_t t,
                                      int64_t column) {
  return fm_load_float(fm_at(&p->grad_scores, t, 0), p->grad_scores.dtype, column);
}

extern const fm_kernel fm_indexer_selected_reference, fm_indexer_selected_gpu;
extern const fm_kernel fm_indexer_backward_reference, fm_indexer_backward_gpu,
    fm_indexer_backward_sm90;
FM_DECLARE_CPU_KERNELS(fm_indexer_selected);
FM_DECLARE_CPU_KERNELS(fm_indexer_backward);

FM_END_C

#endif
