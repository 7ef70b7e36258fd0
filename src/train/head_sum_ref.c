/* The definitions of the listed keys' scores and of the attention mass. */
#include "train/head_sum.h"
#include "train/rows_ref.h"

static float sum_over_heads(const fm_head_sum_problem *p, int32_t t, int32_t s) {
  double sum = 0;
  for (int32_t h = 0; h < p->heads; h++) {
    const uint16_t *k = fm_at(&p->k, s, h / (p->heads / p->groups));
    const double z = fm_row_dot(fm_at(&p->q, t, h), k, p->dim);
    const double own = fm_per_head(p, t, h);
    if (!p->is_mass)
      sum += own * fm_plain_relu(z);
    else if (own != -INFINITY)
      sum += exp(p->scale * z - own);
  }
  return (float)sum + 0.0f; /* -0 + 0 is +0 */
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_head_sum_problem *p = problem;
  for (int32_t t = 0; t < p->lists.queries; t++) {
    const fm_query_keys own = fm_keys_of(&p->lists, t);
    float *out = fm_at(&p->out, t, 0);
    for (int32_t column = 0; column < p->lists.columns; column++, fm_checkpoint()) {
      const int32_t s = fm_key_in(&p->lists, own, column);
      out[column] = s < 0 ? fm_sum_of_no_key(p) : sum_over_heads(p, t, s);
    }
  }
  return FM_OK;
}

const fm_kernel fm_indexer_selected_reference = {
    .name = "indexer_selected.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
const fm_kernel fm_attention_mass_reference = {
    .name = "attention_mass.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
