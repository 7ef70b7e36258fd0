/* The definition of sparse attention's gradients. */
#include "core/arena.h"
#include "train/gradients.h"
#include "train/rows_ref.h"

/* Adds to grad_q [D] and grad_kv [S, D], and returns the query's term of grad_sink[h]. */
static double add_head(const fm_attention_gradients *p, int32_t t, int32_t h, double *grad_q,
                       double *grad_kv) {
  const double lse = *(const float *)fm_at(&p->lse, t, h);
  if (isinf(lse))
    return 0;
  const uint16_t *q = fm_at(&p->base.q, t, h);
  const uint16_t *grad_out = fm_at(&p->base.grad_out, t, h);
  const double sink = fm_float_or(&p->sink, h, 0, -INFINITY);
  const double gate = 1 / (1 + exp(sink - lse));
  const double delta = fm_row_dot(grad_out, fm_at(&p->out, t, h), p->base.value_dim);
  const double grad_lse = fm_float_or(&p->grad_lse, t, h, 0);
  const fm_query_keys own = fm_keys_of(&p->base.lists, t);
  for (int32_t j = 0; j < own.end_column; j++, fm_checkpoint_at(j)) {
    const int64_t s = fm_key_in(&p->base.lists, own, j);
    if (s < 0)
      continue;
    const uint16_t *kv = fm_at(&p->base.k, s, 0);
    const double exponent = p->scale * fm_row_dot(q, kv, p->base.dim) - lse;
    const double probability = exponent > 0 ? 1 : exp(exponent);
    const double a =
        probability * (gate * (fm_row_dot(grad_out, kv, p->base.value_dim) - delta) + grad_lse);
    fm_add_row(grad_q, p->scale * a, kv, p->base.dim);
    fm_add_row(grad_kv + s * p->base.dim, p->scale * a, q, p->base.dim);
    fm_add_row(grad_kv + s * p->base.dim, probability * gate, grad_out, p->base.value_dim);
  }
  return -delta / (1 + exp(lse - sink));
}

static double *take_sums(const fm_attention_gradients *p, fm_arena *arena) {
  return fm_arena_take(arena, (int64_t)p->base.lists.keys * p->base.dim, sizeof(double));
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  (void)exec;
  fm_arena arena = {0};
  take_sums(problem, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_attention_gradients *p = problem;
  fm_arena arena = fm_arena_of(exec);
  double *grad_kv = take_sums(p, &arena);
  for (int64_t i = 0; i < (int64_t)p->base.lists.keys * p->base.dim; i++)
    grad_kv[i] = 0;
  for (int32_t h = 0; h < p->base.heads; h++) {
    double grad_sink = 0;
    for (int32_t t = 0; t < p->base.lists.queries; t++, fm_checkpoint()) {
      double grad_q[FM_ATTENTION_GRADIENTS_MAX_DIM] = {0};
      grad_sink += add_head(p, t, h, grad_q, grad_kv);
      fm_store_row(fm_at(&p->base.grad_q, t, h), FM_BF16, grad_q, p->base.dim);
    }
    if (p->grad_sink.data)
      *(float *)fm_at(&p->grad_sink, h, 0) = (float)grad_sink;
  }
  for (int64_t s = 0; s < p->base.lists.keys; s++)
    fm_store_row(fm_at(&p->base.grad_k, s, 0), p->base.grad_k.dtype, grad_kv + s * p->base.dim,
                 p->base.dim);
  return FM_OK;
}

const fm_kernel fm_sparse_attention_backward_reference = {
    "sparse_attention_backward.reference", FM_BACKEND_REFERENCE, NULL, workspace, run};
