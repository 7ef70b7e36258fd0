#include "indexer/paged_passes.cuh"

namespace {

constexpr int THREADS = 256;

__global__ __launch_bounds__(THREADS) void fill_outside(const fm_paged_indexer_problem p) {
  const int query = (int)blockIdx.x;
  float *row = (float *)fm_at(&p.indexer.scores, query, 0);
  for (int key = fm_paged_length(p, query) + (int)(blockIdx.y * THREADS + threadIdx.x);
       key < p.score_columns; key += (int)gridDim.y * THREADS)
    row[key] = -INFINITY;
}

/* Reserves workspace for a pass of `planned` queries and, unless `score` is null, runs the pass
 * that starts at `first`. */
fm_status topk_pass(const fm_paged_indexer_problem &p, int32_t planned, int32_t first,
                    fm_paged_scorer score, const fm_exec *exec, fm_arena *arena) {
  const fm_indexer_problem &in = p.indexer;
  const int32_t rows = (int32_t)fm_min(planned, in.queries - first);
  const int64_t pitch = fm_round_up(fm_max(in.keys, 1), 32);
  uint32_t *keys = (uint32_t *)fm_arena_take(arena, planned * pitch, sizeof *keys);
  const fm_paged_pass pass = {first, first + rows, keys, pitch, true, 0, first == 0};
  if (score)
    FM_TRY(score(p, pass, exec));
  return fm_run_levels({fm_paged_selection(p, pass), planned, true}, exec, arena, score);
}

size_t topk_bytes(const fm_paged_indexer_problem &p, int32_t planned, const fm_exec *exec) {
  fm_arena arena = {};
  topk_pass(p, planned, 0, nullptr, exec, &arena);
  return fm_arena_bytes(&arena);
}

int32_t plan_topk(const fm_paged_indexer_problem &p, const fm_exec *exec) {
  return fm_queries_in_budget(fm_paged_max_queries(p.indexer),
                              [&](int32_t planned) { return topk_bytes(p, planned, exec); });
}

} // namespace

fm_topk_problem fm_paged_selection(const fm_paged_indexer_problem &p, const fm_paged_pass &pass) {
  const fm_indexer_problem &in = p.indexer;
  fm_topk_problem selection = {};
  selection.x = {pass.out, {pass.pitch, 1}, pass.as_keys ? FM_I32 : FM_F32, sizeof *pass.out};
  selection.starts = fm_view_from(in.starts, pass.first_query);
  selection.ends = fm_view_from(in.ends, pass.first_query);
  selection.values = fm_view_from(in.values, pass.first_query);
  selection.indices = fm_view_from(in.indices, pass.first_query);
  selection.table = p.table;
  selection.first_query = pass.first_query;
  selection.rows = pass.end_query - pass.first_query;
  selection.width = selection.longest = in.keys;
  selection.k = in.topk;
  selection.sorted = in.sorted;
  selection.relative = in.relative;
  selection.slots = p.slots;
  return selection;
}

fm_status fm_paged_run_scores(const fm_paged_indexer_problem &p, fm_paged_scorer score,
                              const fm_exec *exec) {
  const fm_indexer_problem &in = p.indexer;
  for (int32_t first = 0, end; first < in.queries; first = end) {
    end = (int32_t)fm_min(first + fm_paged_max_queries(in), in.queries);
    FM_TRY(score(p,
                 {first, end, (uint32_t *)fm_at(&in.scores, first, 0), in.scores.stride[0], false,
                  fm_bits_of(-INFINITY), first == 0},
                 exec));
  }
  if (in.keep_outside)
    return FM_OK;
  const dim3 grid(in.queries, (unsigned)fm_min(fm_ceil_div(p.score_columns, 32 * THREADS), 1024));
  return fm_launch(fill_outside, {grid, THREADS, 0}, exec, p);
}

size_t fm_paged_topk_workspace(const void *problem, const fm_exec *exec) {
  const fm_paged_indexer_problem &p = *(const fm_paged_indexer_problem *)problem;
  return topk_bytes(p, plan_topk(p, exec), exec);
}

fm_status fm_paged_run_topk(const fm_paged_indexer_problem &p, fm_paged_scorer score,
                            const fm_exec *exec) {
  const int32_t planned = plan_topk(p, exec);
  for (int32_t first = 0; first < p.indexer.queries; first += planned) {
    fm_arena arena = fm_arena_of(exec);
    FM_TRY(topk_pass(p, planned, first, score, exec, &arena));
  }
  return FM_OK;
}
