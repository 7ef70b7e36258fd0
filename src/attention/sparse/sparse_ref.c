/* The definition of sparse attention. */
#include "attention/sparse/sparse_f32.h"

/* Reads the row that an entry names, and returns false if it is masked. */
static bool read_row(const fm_sparse_problem *p, const fm_sparse_list *list, int64_t t, int32_t j,
                     double *values) {
  const int32_t slot = fm_sparse_slot(list, t, j, fm_sparse_length(list, t));
  if (slot < 0)
    return false;
  const fm_kv_row row = fm_kv_locate(&list->cache, slot);
  const double scale = fm_sparse_value_scale(p);
  for (int32_t d = 0; d < list->cache.dim; d++)
    values[d] = p->q.dtype == FM_F32
                    ? fm_sparse_f32_row(list, slot)[d]
                    : fm_bf16_to_float(fm_kv_element(&list->cache, row, d, 1)) * scale;
  return true;
}

static double logit(const fm_sparse_problem *p, int64_t t, int64_t h, const double *key) {
  const void *q = fm_at(&p->q, t, h);
  double dot = 0;
  for (int64_t d = 0; d < p->dim; d++)
    dot += fm_load_float(q, p->q.dtype, d) * key[d];
  return dot * p->scale * fm_float_or(&p->q_scale, 0, 0, 1);
}

static void attend(const fm_sparse_problem *p, int64_t t, int64_t h) {
  const fm_sparse_list *const end = p->lists + FM_SPARSE_LISTS;
  double row[FM_KV_MAX_DIM] = {0};
  double row_max = -INFINITY;
  for (const fm_sparse_list *list = p->lists; list < end; list++)
    for (int32_t j = 0; j < fm_sparse_length(list, t); j++, fm_checkpoint_at(j))
      if (read_row(p, list, t, j, row))
        row_max = fmax(row_max, logit(p, t, h, row));

  double row_sum = 0;
  double sum[FM_KV_MAX_DIM] = {0};
  for (const fm_sparse_list *list = p->lists; list < end; list++)
    for (int32_t j = 0; j < fm_sparse_length(list, t); j++, fm_checkpoint_at(j)) {
      if (!read_row(p, list, t, j, row))
        continue;
      const double prob = exp(logit(p, t, h, row) - row_max);
      row_sum += prob;
      for (int64_t d = 0; d < p->value_dim; d++)
        sum[d] += prob * row[d];
    }

  const double lse = row_max + log(row_sum);
  const double sink = fm_float_or(&p->sink, h, 0, -INFINITY);
  const double factor = row_sum == 0 ? 0 : 1 / (row_sum * (1 + exp(sink - lse)));
  void *out = fm_at(&p->out, t, h);
  for (int64_t d = 0; d < p->value_dim; d++)
    fm_store_float(out, p->out.dtype, d, (float)(sum[d] * factor));
  if (p->lse.data)
    *(float *)fm_at(&p->lse, t, h) = (float)lse;
  if (p->max_logits.data)
    *(float *)fm_at(&p->max_logits, t, h) = (float)(isnan(row_sum) ? row_sum : row_max);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_sparse_problem *p = problem;
  for (int64_t t = 0; t < p->queries; t++)
    for (int64_t h = 0; h < p->heads; h++, fm_checkpoint())
      attend(p, t, h);
  return FM_OK;
}

const fm_kernel fm_sparse_attention_reference = {
    .name = "sparse_attention.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
