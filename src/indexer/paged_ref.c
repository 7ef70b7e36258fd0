/* The reference for keys in a paged cache. */
#include "indexer/definition.h"
#include "indexer/paged.h"

static int32_t slot_of(const fm_indexer_problem *indexer, int32_t t, int32_t s) {
  const fm_page_table *table = &fm_paged_problem_of(indexer)->table;
  const int32_t sequence = fm_sequence_of(table, t);
  return sequence < 0 ? -1 : fm_slot_of(table, sequence, s);
}

static const uint8_t *scales_of(const fm_key_cache *cache, int32_t slot) {
  return fm_cached_scale(cache, slot / cache->page_size, slot % cache->page_size);
}

static double dot(const fm_indexer_problem *indexer, int32_t t, int32_t h, int32_t slot) {
  const fm_paged_indexer_problem *p = fm_paged_problem_of(indexer);
  const fm_key_cache *cache = &p->cache;
  const uint8_t *key = fm_cached_key(cache, slot / cache->page_size, slot % cache->page_size);
  const uint8_t *scales = scales_of(cache, slot);
  double sum = 0;
  for (int64_t d = 0; d < indexer->dim; d++) {
    const float k = cache->format == FM_KEYS_FP4 ? fm_load_fp4(key, scales, d)
                                                 : fm_load_float(key, indexer->q.dtype, d);
    sum += (double)fm_paged_q(p, t, h, d) * k;
  }
  return sum;
}

static float key_scale(const fm_indexer_problem *indexer, int32_t slot) {
  const fm_key_cache *cache = &fm_paged_problem_of(indexer)->cache;
  return cache->format == FM_KEYS_FP8 ? fm_load_float(scales_of(cache, slot), FM_F32, 0) : 1.0f;
}

const fm_indexer_operands fm_paged_operands = {slot_of, dot, key_scale};

static fm_status run_scores(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_paged_indexer_problem *p = problem;
  fm_indexer_define_scores(&p->indexer, &fm_paged_operands, p->score_columns);
  return FM_OK;
}

static fm_status run_topk(const void *problem, const fm_exec *exec) {
  const fm_paged_indexer_problem *p = problem;
  fm_indexer_define_topk(&p->indexer, &fm_paged_operands, exec);
  for (int32_t t = 0; t < p->indexer.queries; t++, fm_checkpoint())
    fm_paged_emit_slots(p, t);
  return FM_OK;
}

const fm_kernel fm_paged_indexer_scores_reference = {
    .name = "paged_indexer_scores.reference", .backend = FM_BACKEND_REFERENCE, .run = run_scores};
const fm_kernel fm_paged_indexer_topk_reference = {.name = "paged_indexer_topk.reference",
                                                   .backend = FM_BACKEND_REFERENCE,
                                                   .workspace = fm_indexer_define_topk_workspace,
                                                   .run = run_topk};
