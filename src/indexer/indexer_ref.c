/* The reference for keys in one tensor. */
#include "indexer/definition.h"

static int32_t slot_of(const fm_indexer_problem *p, int32_t t, int32_t s) {
  (void)p;
  (void)t;
  return s;
}

static double dot(const fm_indexer_problem *p, int32_t t, int32_t h, int32_t slot) {
  const void *q = fm_at(&p->q, t, h);
  const void *k = fm_at(&p->k, slot, 0);
  double sum = 0;
  for (int64_t d = 0; d < p->dim; d++)
    sum += (double)fm_load_float(q, p->q.dtype, d) * fm_load_float(k, p->k.dtype, d);
  return sum;
}

static float key_scale(const fm_indexer_problem *p, int32_t slot) {
  return fm_float_or(&p->k_scale, slot, 0, 1.0f);
}

const fm_indexer_operands fm_flat_operands = {slot_of, dot, key_scale};

static fm_status run_scores(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_indexer_problem *p = problem;
  fm_indexer_define_scores(p, &fm_flat_operands, p->keys);
  return FM_OK;
}

static fm_status run_topk(const void *problem, const fm_exec *exec) {
  fm_indexer_define_topk(problem, &fm_flat_operands, exec);
  return FM_OK;
}

const fm_kernel fm_indexer_scores_reference = {
    .name = "indexer_scores.reference", .backend = FM_BACKEND_REFERENCE, .run = run_scores};
const fm_kernel fm_indexer_topk_reference = {.name = "indexer_topk.reference",
                                             .backend = FM_BACKEND_REFERENCE,
                                             .workspace = fm_indexer_define_topk_workspace,
                                             .run = run_topk};
