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

/* The arguments that these operations and fm_indexer_loss have in common, and their checks. */
typedef struct fm_indexer_inputs {
  const fm_tensor *q, *k, *weights, *starts, *ends, *indices;
} fm_indexer_inputs;

typedef struct fm_indexer_gradients {
  const fm_tensor *q, *k, *weights;
} fm_indexer_gradients;

typedef struct fm_indexer_dims {
  fm_dim t, s, h, d, n;
} fm_indexer_dims;

#define FM_INDEXER_INPUTS_OF(args)                                                          \
  ((fm_indexer_inputs){&(args).q, &(args).k, &(args).weights, &(args).starts, &(args).ends, \
                       &(args).indices})
#define FM_INDEXER_GRADIENTS_OF(args) \
  ((fm_indexer_gradients){&(args).grad_q, &(args).grad_k, &(args).grad_weights})

/* Starts the problem and the sizes afresh. `list_flags` are those of the rule for `indices`. */
fm_status fm_check_indexer_inputs(fm_indexer_inputs in, uint32_t list_flags, fm_checker *checker,
                                  fm_indexer_train_problem *p, fm_indexer_dims *x);
fm_status fm_check_indexer_gradients(fm_indexer_gradients out, fm_checker *checker,
                                     fm_indexer_train_problem *p, fm_indexer_dims *x);

extern const fm_kernel fm_indexer_selected_reference, fm_indexer_selected_gpu;
extern const fm_kernel fm_indexer_backward_reference, fm_indexer_backward_gpu,
    fm_indexer_backward_sm90;
FM_DECLARE_CPU_KERNELS(fm_indexer_selected);
FM_DECLARE_CPU_KERNELS(fm_indexer_backward);

FM_END_C

#endif
