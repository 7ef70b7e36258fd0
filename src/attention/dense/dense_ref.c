/* The definition of dense attention. */
#include "attention/dense/dense.h"

static double logit(const fm_dense_problem *p, const double *q, fm_key_place place,
                    int64_t kv_head) {
  const void *key = fm_head_row(&p->k, place, kv_head);
  double dot = 0;
  for (int64_t d = 0; d < p->dim; d++)
    dot += q[d] * fm_load_element(key, p->k.dtype, d);
  const double scaled = dot * p->scale * fm_float_or(&p->q_scale, 0, 0, 1) *
                        fm_dense_page_scale(p, place.page, kv_head, 0);
  return p->soft_cap == 0 ? scaled : p->soft_cap * tanh(scaled / p->soft_cap);
}

static void attend(const fm_dense_problem *p, const fm_dense_sequence *sequence, int32_t i,
                   int64_t h) {
  const int64_t t = sequence->first_query + i;
  const int64_t kv_head = h / (p->heads / p->kv_heads);
  const fm_key_range seen = fm_dense_visible(p, sequence, i);
  double q[FM_DENSE_MAX_DIM] = {0};
  for (int64_t d = 0; d < p->dim; d++)
    q[d] = fm_load_float(fm_at(&p->q, t, h), p->q.dtype, d);

  double row_max = -INFINITY;
  for (int32_t s = seen.begin; s < seen.end; s++, fm_checkpoint_at(s)) {
    const fm_key_place place = fm_dense_place(p, sequence, s);
    if (fm_dense_is_present(p, place))
      row_max = fmax(row_max, logit(p, q, place, kv_head));
  }

  double row_sum = 0;
  double sum[FM_DENSE_MAX_VALUE_DIM] = {0};
  for (int32_t s = seen.begin; s < seen.end; s++, fm_checkpoint_at(s)) {
    const fm_key_place place = fm_dense_place(p, sequence, s);
    if (!fm_dense_is_present(p, place))
      continue;
    const double prob = exp(logit(p, q, place, kv_head) - row_max);
    const double scaled = prob * fm_dense_page_scale(p, place.page, kv_head, 1);
    const void *value = fm_head_row(&p->v, place, kv_head);
    row_sum += prob;
    for (int64_t d = 0; d < p->value_dim; d++)
      sum[d] += scaled * fm_load_element(value, p->v.dtype, d);
  }

  const double lse = row_max + log(row_sum);
  const double sink = fm_float_or(&p->sink, h, 0, -INFINITY);
  const double factor = row_sum == 0 ? 0 : 1 / (row_sum * (1 + exp(sink - lse)));
  for (int64_t d = 0; d < p->value_dim; d++)
    fm_store_float(fm_at(&p->out, t, h), p->out.dtype, d, (float)(sum[d] * factor));
  if (p->lse.data)
    *(float *)fm_at(&p->lse, t, h) = (float)lse;
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_dense_problem *p = problem;
  int32_t taken = 0; /* the largest offset so far */
  for (int32_t b = 0; b < fm_dense_sequence_count(p); b++) {
    fm_dense_sequence sequence = fm_dense_sequence_at(p, b);
    if (b != p->sequences) { /* that one holds the rows before the first offset */
      const int32_t end = sequence.first_query + sequence.queries;
      sequence.first_query = (int32_t)fm_max(sequence.first_query, taken);
      taken = (int32_t)fm_max(taken, end);
      sequence.queries = taken - sequence.first_query;
    }
    for (int32_t i = 0; i < sequence.queries; i++)
      for (int64_t h = 0; h < p->heads; h++, fm_checkpoint())
        attend(p, &sequence, i, h);
  }
  return FM_OK;
}

const fm_kernel fm_paged_attention_reference = {
    .name = "paged_attention.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
