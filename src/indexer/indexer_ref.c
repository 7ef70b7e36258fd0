/* The definition of the lightning indexer. */
#include "core/arena.h"
#include "indexer/indexer.h"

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

/* Restores a heap whose least element is first, after heap[at] has grown. */
static void sift_down(uint64_t *heap, int64_t size, int64_t at) {
  for (int64_t child = 2 * at + 1; child < size; at = child, child = 2 * at + 1) {
    child += child + 1 < size && heap[child + 1] < heap[child];
    if (heap[at] <= heap[child])
      return;
    const uint64_t parent = heap[at];
    heap[at] = heap[child];
    heap[child] = parent;
  }
}

static void sort_descending(uint64_t *values, int64_t size) {
  for (int64_t i = size / 2; i-- > 0;)
    sift_down(values, size, i);
  while (size-- > 1) {
    const uint64_t least = values[0];
    values[0] = values[size];
    values[size] = least;
    sift_down(values, size, 0);
  }
}

static void select_row(const fm_indexer_problem *p, int64_t t, uint64_t *best) {
  const fm_range range = fm_indexer_range(p, t);
  const int64_t count = fm_min(p->topk, range.end - range.start);
  for (int64_t i = 0; i < count; i++)
    best[i] = 0;
  for (int32_t s = range.start; s < range.end; s++) {
    const uint64_t rank = fm_rank(score(p, t, s), s);
    if (rank > best[0]) {
      best[0] = rank;
      sift_down(best, count, 0);
    }
  }
  if (!p->sorted)
    for (int64_t i = 0; i < count; i++)
      best[i] = fm_rank_swap(best[i]);
  sort_descending(best, count);
  for (int64_t i = 0; i < p->topk; i++)
    fm_indexer_emit(p, t, range.start, i,
                    i >= count  ? 0
                    : p->sorted ? best[i]
                                : fm_rank_swap(best[i]));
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
