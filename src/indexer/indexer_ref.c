/* The definition of the lightning indexer. */
#include "core/arena.h"
#include "indexer/indexer.h"
#include "topk/heap.h"

static float score(const fm_indexer_problem *p, int64_t t, int64_t s) {
  const void *k = fm_at(&p->k, s, 0);
  double sum = 0;
  for (int64_t h = 0; h < p->heads; h++) {
    const void *q = fm_at(&p->q, t, h);
    double dot = 0;
    for (int64_t d = 0; d < p->dim; d++)
      dot += (double)fm_load_float(q, p->q.dtype, d) * fm_load_float(k, p->k.dtype, d);
    sum += fm_indexer_weight(p, t, h) * (dot < 0 ? 0 : dot); /* keeps a NaN */
  }
  return (float)(sum * fm_f32_or(&p->k_scale, s, 0, 1.0f)) + 0.0f; /* -0 + 0 is +0 */
}

static fm_status run_scores(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_indexer_problem *p = problem;
  for (int64_t t = 0; t < p->queries; t++) {
    const fm_range range = fm_indexer_range(p, t);
    float *scores = fm_at(&p->scores, t, 0);
    for (int64_t s = 0; s < p->keys; s++)
      if (range.start <= s && s < range.end)
        scores[s] = score(p, t, s);
      else if (!p->keep_outside)
        scores[s] = -INFINITY;
  }
  return FM_OK;
}

static void select_row(const fm_indexer_problem *p, int64_t t, uint64_t *room) {
  const fm_range range = fm_indexer_range(p, t);
  const fm_heap best = fm_heap_start(room, fm_min(p->topk, range.end - range.start));
  for (int32_t s = range.start; s < range.end; s++)
    fm_heap_offer(best, fm_rank(score(p, t, s), s));
  fm_heap_sort(best, p->sorted);
  for (int64_t slot = 0; slot < p->topk; slot++)
    fm_indexer_emit(p, t, range.start, slot, fm_heap_rank(best, slot));
}

static uint64_t *take_heap(const fm_indexer_problem *p, fm_arena *arena) {
  return fm_arena_take(arena, fm_indexer_most_selected(p), sizeof(uint64_t));
}

static size_t topk_workspace(const void *problem, const fm_exec *exec) {
  (void)exec;
  fm_arena arena = {0};
  take_heap(problem, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run_topk(const void *problem, const fm_exec *exec) {
  const fm_indexer_problem *p = problem;
  fm_arena arena = fm_arena_of(exec);
  uint64_t *heap = take_heap(p, &arena);
  for (int64_t t = 0; t < p->queries; t++)
    select_row(p, t, heap);
  return FM_OK;
}

const fm_kernel fm_indexer_scores_reference = {
    .name = "indexer_scores.reference", .backend = FM_BACKEND_REFERENCE, .run = run_scores};
const fm_kernel fm_indexer_topk_reference = {.name = "indexer_topk.reference",
                                             .backend = FM_BACKEND_REFERENCE,
                                             .workspace = topk_workspace,
                                             .run = run_topk};
