/* The definitions of the listed keys' scores and of the indexer's gradients. */
#include "basic/store.h"
#include "core/arena.h"
#include "train/indexer.h"

static double q_at(const fm_indexer_problem *in, int32_t t, int32_t h, int32_t d) {
  return fm_load_float(fm_at(&in->q, t, h), FM_BF16, d);
}

static double k_at(const fm_indexer_problem *in, int32_t s, int32_t d) {
  return fm_load_float(fm_at(&in->k, s, 0), FM_BF16, d);
}

static double dot(const fm_indexer_problem *in, int32_t t, int32_t h, int32_t s) {
  double z = 0;
  for (int32_t d = 0; d < in->dim; d++)
    z += q_at(in, t, h, d) * k_at(in, s, d);
  return z;
}

static double relu(double z) { return z < 0 ? 0 : z; /* keeps a NaN */ }

static float score(const fm_indexer_problem *in, int32_t t, int32_t s) {
  double sum = 0;
  for (int32_t h = 0; h < in->heads; h++)
    sum += fm_indexer_weight(in, t, h) * relu(dot(in, t, h, s));
  return (float)sum + 0.0f; /* -0 + 0 is +0 */
}

static fm_status run_selected(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_indexer_train_problem *p = problem;
  for (int32_t t = 0; t < p->in.queries; t++) {
    const fm_range range = fm_indexer_range(&p->in, t);
    float *scores = fm_at(&p->in.scores, t, 0);
    for (int32_t column = 0; column < p->columns; column++) {
      const int32_t s = fm_indexer_key(p, t, range, column);
      scores[column] = s < 0 ? -INFINITY : score(&p->in, t, s);
    }
  }
  return FM_OK;
}

typedef struct sums {
  double *grad_q; /* [D], of one head */
  double *grad_k; /* [S, D] */
} sums;

static sums take_sums(const fm_indexer_problem *in, fm_arena *arena) {
  double *grad_q = fm_arena_take(arena, in->dim, sizeof(double));
  return (sums){grad_q, fm_arena_take(arena, (int64_t)in->keys * in->dim, sizeof(double))};
}

static size_t backward_workspace(const void *problem, const fm_exec *exec) {
  (void)exec;
  fm_arena arena = {0};
  take_sums(problem, &arena);
  return fm_arena_bytes(&arena);
}

static void backward_of_head(const fm_indexer_train_problem *p, int32_t t, int32_t h, sums sum) {
  const fm_indexer_problem *in = &p->in;
  const fm_range range = fm_indexer_range(in, t);
  double grad_weight = 0;
  for (int32_t d = 0; d < in->dim; d++)
    sum.grad_q[d] = 0;
  for (int32_t column = 0; column < p->columns; column++) {
    const int32_t s = fm_indexer_key(p, t, range, column);
    if (s < 0)
      continue;
    const double z = dot(in, t, h, s);
    const double g = fm_indexer_grad_score(p, t, column);
    const double grad_z = g * fm_indexer_weight(in, t, h) * (z > 0);
    grad_weight += g * relu(z);
    for (int32_t d = 0; d < in->dim; d++) {
      sum.grad_q[d] += grad_z * k_at(in, s, d);
      sum.grad_k[(int64_t)s * in->dim + d] += grad_z * q_at(in, t, h, d);
    }
  }
  fm_store_float(fm_at(&p->grad_weights, t, h), p->grad_weights.dtype, 0, (float)grad_weight);
  for (int32_t d = 0; d < in->dim; d++)
    fm_store_float(fm_at(&p->grad_q, t, h), p->grad_q.dtype, d, (float)sum.grad_q[d]);
}

static fm_status run_backward(const void *problem, const fm_exec *exec) {
  const fm_indexer_train_problem *p = problem;
  const int64_t dim = p->in.dim;
  fm_arena arena = fm_arena_of(exec);
  const sums sum = take_sums(&p->in, &arena);
  for (int32_t s = 0; s < p->in.keys; s++)
    for (int32_t d = 0; d < dim; d++)
      sum.grad_k[s * dim + d] = p->accumulate ? ((const float *)fm_at(&p->grad_k, s, 0))[d] : 0;
  for (int32_t t = 0; t < p->in.queries; t++)
    for (int32_t h = 0; h < p->in.heads; h++)
      backward_of_head(p, t, h, sum);
  for (int32_t s = 0; s < p->in.keys; s++)
    for (int32_t d = 0; d < dim; d++)
      fm_store_float(fm_at(&p->grad_k, s, 0), p->grad_k.dtype, d, (float)sum.grad_k[s * dim + d]);
  return FM_OK;
}

const fm_kernel fm_indexer_selected_reference = {
    .name = "indexer_selected.reference", .backend = FM_BACKEND_REFERENCE, .run = run_selected};
const fm_kernel fm_indexer_backward_reference = {.name = "indexer_backward.reference",
                                                 .backend = FM_BACKEND_REFERENCE,
                                                 .workspace = backward_workspace,
                                                 .run = run_backward};
