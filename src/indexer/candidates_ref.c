/* The definition of a top-k among candidate blocks: every other key is masked. */
#include "indexer/candidates.h"
#include "indexer/definition.h"

static const fm_indexer_operands *operands_of(const fm_candidate_problem *p) {
  return fm_keys_are_paged(p) ? &fm_paged_operands : &fm_flat_operands;
}

static double flat_fp4_dot(const fm_indexer_problem *p, int32_t t, int32_t h, int32_t slot) {
  double sum = 0;
  for (int64_t d = 0; d < p->dim; d++)
    sum += (double)fm_paged_q(fm_paged_problem_of(p), t, h, d) *
           fm_load_fp4(fm_at(&p->k, slot, 0), fm_at(&p->k_scale, slot, 0), d);
  return sum;
}

static int32_t slot_of(const fm_indexer_problem *indexer, int32_t t, int32_t s) {
  const fm_candidate_problem *p = (const fm_candidate_problem *)indexer;
  const int32_t block = (s - fm_indexer_range(indexer, t).start) / p->size;
  for (int32_t j = 0; j < p->count; j++)
    if (fm_index_at(&p->candidates, t, j) == block)
      return operands_of(p)->slot(indexer, t, s);
  return -1;
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_candidate_problem *p = problem;
  const bool is_fp4 = p->all.cache.format == FM_KEYS_FP4;
  const fm_indexer_operands operands = {
      slot_of, is_fp4 && !fm_keys_are_paged(p) ? flat_fp4_dot : operands_of(p)->dot,
      (is_fp4 ? &fm_paged_operands : operands_of(p))->key_scale};
  fm_indexer_define_topk(&p->all.indexer, &operands, exec);
  for (int32_t t = 0; t < p->all.indexer.queries; t++, fm_checkpoint())
    fm_paged_emit_slots(&p->all, t);
  return FM_OK;
}

const fm_kernel fm_candidate_topk_reference = {.name = "candidate_topk.reference",
                                               .backend = FM_BACKEND_REFERENCE,
                                               .workspace = fm_indexer_define_topk_workspace,
                                               .run = run};
