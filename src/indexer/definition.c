#include "indexer/definition.h"

#include "core/arena.h"
#include "topk/heap.h"

static float score(const fm_indexer_problem *p, const fm_indexer_operands *operands, int32_t t,
                   int32_t slot) {
  if (slot < 0)
    return -INFINITY;
  double sum = 0;
  for (int32_t h = 0; h < p->heads; h++) {
    const double dot = operands->dot(p, t, h, slot);
    sum += fm_indexer_weight(p, t, h) * (dot < 0 ? 0 : dot); /* keeps a NaN */
  }
  return (float)(sum * operands->key_scale(p, slot)) + 0.0f; /* -0 + 0 is +0 */
}

void fm_indexer_define_scores(const fm_indexer_problem *p, const fm_indexer_operands *operands,
                              int32_t columns) {
  for (int32_t t = 0; t < p->queries; t++) {
    const fm_range range = fm_indexer_range(p, t);
    float *scores = fm_at(&p->scores, t, 0);
    for (int32_t s = 0; s < columns; s++, fm_checkpoint())
      if (range.start <= s && s < range.end)
        scores[s] = score(p, operands, t, operands->slot(p, t, s));
      else if (!p->keep_outside)
        scores[s] = -INFINITY;
  }
}

static void select_row(const fm_indexer_problem *p, const fm_indexer_operands *operands, int32_t t,
                       uint64_t *room) {
  const fm_range range = fm_indexer_range(p, t);
  int64_t unmasked = 0;
  for (int32_t s = range.start; s < range.end; s++, fm_checkpoint_at(s))
    unmasked += operands->slot(p, t, s) >= 0;
  const fm_heap best = fm_heap_start(room, fm_min(p->topk, unmasked));
  for (int32_t s = range.start; s < range.end; s++, fm_checkpoint()) {
    const int32_t slot = operands->slot(p, t, s);
    if (slot >= 0)
      fm_heap_offer(best, fm_rank(score(p, operands, t, slot), s));
  }
  fm_heap_sort(best, p->sorted);
  for (int64_t i = 0; i < p->topk; i++)
    fm_indexer_emit(p, t, range.start, i, fm_heap_rank(best, i));
}

static uint64_t *take_heap(const fm_indexer_problem *p, fm_arena *arena) {
  return fm_arena_take(arena, fm_indexer_max_selected(p), sizeof(uint64_t));
}

size_t fm_indexer_define_topk_workspace(const void *problem, const fm_exec *exec) {
  (void)exec;
  fm_arena arena = {0};
  take_heap(problem, &arena);
  return fm_arena_bytes(&arena);
}

void fm_indexer_define_topk(const fm_indexer_problem *p, const fm_indexer_operands *operands,
                            const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  uint64_t *heap = take_heap(p, &arena);
  for (int32_t t = 0; t < p->queries; t++)
    select_row(p, operands, t, heap);
}
