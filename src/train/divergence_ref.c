/* The definition of the indexer's loss and its gradient, given the scores and the mass. */
#include "train/loss.h"

static void compare(fm_divergence_row row) {
  double row_max = -INFINITY;
  double total_mass = 0;
  for (int32_t j = 0; j < row.length; j++) {
    row_max = fmax(row_max, row.scores[j]);
    total_mass += row.mass[j];
  }
  double row_sum = 0;
  for (int32_t j = 0; j < row.length; j++)
    row_sum += exp(row.scores[j] - row_max);
  double loss = 0;
  for (int32_t j = 0; j < row.length; j++) {
    const double log_softmax = row.scores[j] - row_max - log(row_sum);
    const double p = row.mass[j] / total_mass;
    if (row.mass[j] != 0)
      loss += p * (log(p) - log_softmax);
    row.scores[j] = total_mass == 0 ? 0 : (float)(row.factor * (exp(log_softmax) - p));
  }
  *row.loss = (float)loss;
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_divergence_problem *p = problem;
  for (int32_t row = 0; row < p->count; row++, fm_checkpoint())
    compare(fm_divergence_row_of(p->loss, p, row));
  return FM_OK;
}

const fm_kernel fm_divergence_reference = {
    .name = "divergence.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
