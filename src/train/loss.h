/* The indexer's loss, as the calls that it is made of and the step of its own between them. */
#ifndef FM_TRAIN_LOSS_H
#define FM_TRAIN_LOSS_H

#include "train/gradients.h"
#include "train/head_sum.h"

FM_BEGIN_C

typedef struct fm_loss_problem {
  fm_indexer_gradients indexer; /* without grad_scores */
  fm_head_sum_problem mass;     /* only its inputs */
  fm_view grad_loss, loss;
  bool has_gradients;
} fm_loss_problem;

fm_status fm_check_loss(const void *given, fm_checker *checker, void *problem);

/* The step that compares the scores of `count` queries, at least one, with their mass. It writes
 * their losses and puts the scores' gradient in the scores' place. It touches only the columns that
 * may have keys, where what is skipped has a score of -inf and no mass. */
typedef struct fm_divergence_problem {
  const fm_loss_problem *loss;
  int32_t first, count;
  float *scores;
  const float *mass;
  int64_t pitch; /* of both */
} fm_divergence_problem;

/* One query's share of that. */
typedef struct fm_divergence_row {
  float *scores;
  const float *mass;
  int32_t length;
  float factor; /* of the gradient */
  float *loss;
} fm_divergence_row;

FM_INLINE fm_divergence_row fm_divergence_row_of(const fm_loss_problem *loss,
                                                 const fm_divergence_problem *p, int32_t row) {
  const int32_t t = p->first + row;
  const fm_query_keys own = fm_keys_of(&loss->indexer.base.lists, t);
  const int64_t offset = row * p->pitch + own.first_column;
  const fm_divergence_row share = {
      p->scores + offset, p->mass + offset, own.end_column - own.first_column,
      fm_float_or(&loss->grad_loss, t, 0, 1.0f), (float *)fm_at(&loss->loss, t, 0)};
  return share;
}

extern const fm_kernel fm_divergence_reference, fm_divergence_gpu;
FM_DECLARE_CPU_KERNELS(fm_divergence);

FM_END_C

#endif
