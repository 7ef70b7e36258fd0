/* The definition of the indexer's gradients. */
#include "core/arena.h"
#include "train/gradients.h"
#include "train/rows_ref.h"

typedef struct sums {
  double *grad_q; /* [D], of one head */
  double *grad_k; /* [S, D] */
} sums;

static sums take_sums(const fm_gradients *p, fm_arena *arena) {
  double *grad_q = fm_arena_take(arena, p->dim, sizeof(double));
  return (sums){grad_q, fm_arena_take(arena, (int64_t)p->lists.keys * p->dim, sizeof(double))};
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  (void)exec;
  fm_arena arena = {0};
  take_sums(problem, &arena);
  return fm_arena_bytes(&arena);
}

static void add_head(const fm_indexer_gradients *p, int32_t t, int32_t h, sums sum) {
  const int32_t dim = p->base.dim;
  const fm_query_keys own = fm_keys_of(&p->base.lists, t);
  const uint16_t *q = fm_at(&p->base.q, t, h);
  double grad_weight = 0;
  memset(sum.grad_q, 0, dim * sizeof(double));
  for (int32_t column = own.first_column; column < own.end_column;
       column++, fm_checkpoint_at(column)) {
    const int64_t s = fm_key_in(&p->base.lists, own, column);
    if (s < 0)
      continue;
    const uint16_t *k = fm_at(&p->base.k, s, 0);
    const double z = fm_row_dot(q, k, dim);
    const double g = fm_grad_score(p, t, column);
    const double a = z > 0 ? g * fm_head_weight(p, t, h) : 0;
    grad_weight += g * fm_plain_relu(z);
    fm_add_row(sum.grad_q, a, k, dim);
    fm_add_row(sum.grad_k + s * dim, a, q, dim);
  }
  fm_store_float(fm_at(&p->grad_weights, t, h), p->grad_weights.dtype, 0, (float)grad_weight);
  fm_store_row(fm_at(&p->base.grad_q, t, h), p->base.grad_q.dtype, sum.grad_q, dim);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_gradients *p = problem;
  fm_arena arena = fm_arena_of(exec);
  const sums sum = take_sums(p, &arena);
  if (!sum.grad_q || !sum.grad_k)
    __builtin_unreachable(); /* a running call has its workspace */
  for (int64_t s = 0; s < p->lists.keys; s++, fm_checkpoint_at(s))
    for (int32_t d = 0; d < p->dim; d++)
      sum.grad_k[s * p->dim + d] = p->accumulate ? ((const float *)fm_at(&p->grad_k, s, 0))[d] : 0;
  for (int32_t t = 0; t < p->lists.queries; t++)
    for (int32_t h = 0; h < p->heads; h++, fm_checkpoint())
      add_head(problem, t, h, sum);
  for (int64_t s = 0; s < p->lists.keys; s++)
    fm_store_row(fm_at(&p->grad_k, s, 0), p->grad_k.dtype, sum.grad_k + s * p->dim, p->dim);
  return FM_OK;
}

const fm_kernel fm_indexer_backward_reference = {"indexer_backward.reference", FM_BACKEND_REFERENCE,
                                                 NULL, workspace, run};
