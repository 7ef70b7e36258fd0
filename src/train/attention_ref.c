/* The definition of sparse attention's gradients. */
#include "basic/store.h"
#include "core/arena.h"
#include "train/attention.h"

static double dot(const uint16_t *a, const uint16_t *b, int32_t length) {
  double sum = 0;
  for (int32_t d = 0; d < length; d++)
    sum += (double)fm_bf16_to_float(a[d]) * fm_bf16_to_float(b[d]);
  return sum;
}

static void add_row(double *sums, double factor, const uint16_t *row, int32_t length) {
  for (int32_t d = 0; d < length; d++)
    sums[d] += factor * fm_bf16_to_float(row[d]);
}

static void store_row(void *row, fm_dtype dtype, const double *sums, int32_t length) {
  for (int32_t d = 0; d < length; d++)
    fm_store_float(row, dtype, d, (float)sums[d]);
}

/* Adds to grad_q [D] and grad_kv [S, D], and returns the query's term of grad_sink[h]. */
static double add_head(const fm_backward_problem *p, int32_t t, int32_t h, double *grad_q,
                       double *grad_kv) {
  const double lse = *(const float *)fm_at(&p->lse, t, h);
  if (isinf(lse))
    return 0;
  const uint16_t *q = fm_at(&p->q, t, h);
  const uint16_t *grad_out = fm_at(&p->grad_out, t, h);
  const double sink = fm_f32_or(&p->sink, h, 0, -INFINITY);
  const double gate = 1 / (1 + exp(sink - lse));
  const double delta = dot(grad_out, fm_at(&p->out, t, h), p->value_dim);
  const double grad_lse = fm_f32_or(&p->grad_lse, t, h, 0);
  const int32_t length = fm_backward_length(p, t);
  for (int32_t j = 0; j < length; j++) {
    const int64_t s = fm_backward_key(p, t, j, length);
    if (s < 0)
      continue;
    const uint16_t *kv = fm_at(&p->kv, s, 0);
    const double exponent = p->scale * dot(q, kv, p->dim) - lse;
    const double weight = exponent > 0 ? 1 : exp(exponent);
    const double a = weight * (gate * (dot(grad_out, kv, p->value_dim) - delta) + grad_lse);
    add_row(grad_q, p->scale * a, kv, p->dim);
    add_row(grad_kv + s * p->dim, p->scale * a, q, p->dim);
    add_row(grad_kv + s * p->dim, weight * gate, grad_out, p->value_dim);
  }
  return -delta / (1 + exp(lse - sink));
}

static double *take_sums(const fm_backward_problem *p, fm_arena *arena) {
  return fm_arena_take(arena, (int64_t)p->keys * p->dim, sizeof(double));
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  (void)exec;
  fm_arena arena = {0};
  take_sums(problem, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_backward_problem *p = problem;
  fm_arena arena = fm_arena_of(exec);
  double *grad_kv = take_sums(p, &arena);
  for (int64_t i = 0; i < (int64_t)p->keys * p->dim; i++)
    grad_kv[i] = 0;
  for (int32_t h = 0; h < p->heads; h++) {
    double grad_sink = 0;
    for (int32_t t = 0; t < p->queries; t++) {
      double grad_q[FM_BACKWARD_MAX_DIM] = {0};
      grad_sink += add_head(p, t, h, grad_q, grad_kv);
      store_row(fm_at(&p->grad_q, t, h), FM_BF16, grad_q, p->dim);
    }
    if (p->grad_sink.data)
      *(float *)fm_at(&p->grad_sink, h, 0) = (float)grad_sink;
  }
  for (int64_t s = 0; s < p->keys; s++)
    store_row(fm_at(&p->grad_kv, s, 0), p->grad_kv.dtype, grad_kv + s * p->dim, p->dim);
  return FM_OK;
}

const fm_kernel fm_sparse_attention_backward_reference = {.name =
                                                              "sparse_attention_backward.reference",
                                                          .backend = FM_BACKEND_REFERENCE,
                                                          .workspace = workspace,
                                                          .run = run};
