/* Completing a row's outputs on the host, once its first `count` indices hold positions. */
#ifndef FM_TOPK_EMIT_H
#define FM_TOPK_EMIT_H

#include "topk/topk.h"

/* A row's softmax denominator, as exp(row_max / temperature) * row_sum. */
typedef struct fm_denominator {
  double row_max; /* -inf if the row has no number */
  double row_sum;
} fm_denominator;

/* logit - row_max, defined for equal infinities too. */
static inline double fm_shifted_logit(double logit, double row_max) {
  if (logit == -INFINITY)
    return -INFINITY;
  return logit == row_max ? 0 : logit - row_max;
}

void fm_emit_selection(const fm_topk_problem *p, int64_t row, int64_t count);
void fm_emit_logprobs(const fm_topk_problem *p, int64_t row, int64_t count,
                      fm_denominator denominator);

#endif
