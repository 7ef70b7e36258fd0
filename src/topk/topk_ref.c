/* The definition of top-k, top-k with log-probabilities and argsort. */
#include "core/arena.h"
#include "topk/emit.h"
#include "topk/heap.h"

static float element(const fm_topk_problem *p, int64_t row, int64_t i) {
  return fm_load_float(fm_topk_range(p, row), p->x.dtype, i);
}

static fm_denominator denominator_of(const fm_topk_problem *p, int64_t row) {
  const int32_t length = fm_topk_length(p, row);
  const double temperature = fm_topk_temperature(p, row);
  fm_denominator d = {.row_max = -INFINITY};
  for (int32_t i = 0; i < length; i++, fm_checkpoint_at(i))
    if (element(p, row, i) > d.row_max)
      d.row_max = element(p, row, i);
  for (int32_t i = 0; i < length; i++, fm_checkpoint_at(i))
    if (!isnan(element(p, row, i)))
      d.row_sum += exp(fm_shifted_logit(element(p, row, i), d.row_max) / temperature);
  return d;
}

static void select_row(const fm_topk_problem *p, int64_t row, uint64_t *room) {
  const int32_t length = fm_topk_length(p, row);
  const fm_heap best = fm_heap_start(room, fm_min(p->k, length));
  for (int32_t i = 0; i < length; i++, fm_checkpoint_at(i))
    fm_heap_offer(best, fm_rank(p->smallest ? -element(p, row, i) : element(p, row, i), i));
  fm_heap_sort(best, p->sorted);
  for (int64_t slot = 0; slot < best.size; slot++, fm_checkpoint_at(slot))
    ((int32_t *)fm_at(&p->indices, row, 0))[slot] = fm_rank_position(best.ranks[slot]);
  if (p->logprobs)
    fm_emit_logprobs(p, row, best.size, denominator_of(p, row));
  else
    fm_emit_selection(p, row, best.size);
}

static uint64_t *take_ranks(const fm_topk_problem *p, fm_arena *arena) {
  return fm_arena_take(arena, fm_min(p->k, p->width), sizeof(uint64_t));
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  (void)exec;
  fm_arena arena = {0};
  take_ranks(problem, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_topk_problem *p = problem;
  fm_arena arena = fm_arena_of(exec);
  uint64_t *room = take_ranks(p, &arena);
  for (int64_t row = 0; row < p->rows; row++, fm_checkpoint())
    select_row(p, row, room);
  return FM_OK;
}

#define KERNEL(operation)           \
  {.name = operation ".reference",  \
   .backend = FM_BACKEND_REFERENCE, \
   .workspace = workspace,          \
   .run = run}

const fm_kernel fm_topk_reference = KERNEL("topk");
const fm_kernel fm_topk_logprobs_reference = KERNEL("topk_logprobs");
const fm_kernel fm_argsort_reference = KERNEL("argsort");
