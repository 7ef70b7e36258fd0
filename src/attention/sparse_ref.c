/* The definition of sparse attention. */
#include "attention/sparse.h"

static double logit(const fm_sparse_problem *p, int64_t t, int64_t h, int64_t row) {
  const uint16_t *q = fm_at(&p->q, t, h);
  const uint16_t *key = fm_at(&p->kv, row, 0);
  double dot = 0;
  for (int64_t d = 0; d < p->dim; d++)
    dot += (double)fm_bf16_to_float(q[d]) * fm_bf16_to_float(key[d]);
  return dot * p->scale;
}

static void attend(const fm_sparse_problem *p, int64_t t, int64_t h) {
  const int32_t length = fm_sparse_length(p, t);
  double largest = -INFINITY;
  for (int32_t j = 0; j < length; j++) {
    const int32_t row = fm_sparse_row(p, t, j, length);
    if (row >= 0)
      largest = fmax(largest, logit(p, t, h, row));
  }

  double total = 0;
  double sum[FM_SPARSE_MAX_DIM] = {0};
  for (int32_t j = 0; j < length; j++) {
    const int32_t row = fm_sparse_row(p, t, j, length);
    if (row < 0)
      continue;
    const double weight = exp(logit(p, t, h, row) - largest);
    const uint16_t *value = fm_at(&p->kv, row, 0);
    total += weight;
    for (int64_t d = 0; d < p->value_dim; d++)
      sum[d] += weight * fm_bf16_to_float(value[d]);
  }

  const double lse = largest + log(total);
  const double sink = fm_f32_or(&p->sink, h, 0, -INFINITY);
  const double factor = total == 0 ? 0 : 1 / (total * (1 + exp(sink - lse)));
  uint16_t *out = fm_at(&p->out, t, h);
  for (int64_t d = 0; d < p->value_dim; d++)
    out[d] = fm_float_to_bf16((float)(sum[d] * factor));
  if (p->lse.data)
    *(float *)fm_at(&p->lse, t, h) = (float)lse;
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_sparse_problem *p = problem;
  for (int64_t t = 0; t < p->queries; t++)
    for (int64_t h = 0; h < p->heads; h++)
      attend(p, t, h);
  return FM_OK;
}

const fm_kernel fm_sparse_attention_reference = {
    .name = "sparse_attention.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
