#include "attention/sparse/schedule.cuh"
#include "gpu/vector.cuh"

namespace {

constexpr int COMBINE_COST = 3; /* in steps */
constexpr int MAX_ROUNDS = 8;   /* with more queries than this for each CTA, they even out */
constexpr int MAX_CTAS = 256;   /* times MAX_STEPS fits 32 bits */
constexpr int MAX_STEPS = 1 << 23;
constexpr int CHAINS_AT_ONCE = 1024;

bool is_ragged(const fm_sparse_problem &p) {
  return p.lists[0].lengths.dtype != FM_DTYPE_NONE || p.lists[1].lengths.dtype != FM_DTYPE_NONE;
}

int64_t ctas_for_tile(const fm_sparse_problem &p, int tile_heads, int resident_ctas) {
  return fm_clamp(resident_ctas / fm_ceil_div(p.heads, tile_heads), 1, MAX_CTAS);
}

/* What starting and ending a query costs, in steps, once CTAs may have more than two pieces. */
int query_cost(const fm_sparse_problem &p, int tile_heads, int64_t ctas) {
  return 2 * p.queries <= ctas ? 0 : tile_heads < 64 ? 1 : 2;
}

bool should_split(const fm_sparse_problem &p, int tile_heads, int64_t ctas) {
  const int64_t rounds = fm_ceil_div(p.queries, ctas);
  if (p.batch_invariant || rounds > MAX_ROUNDS || p.queries * fm_most_steps(&p) > MAX_STEPS)
    return false;
  /* A short prompt may have room for long lists, but its lengths do not pass its slots. */
  const auto likely = [&](const fm_sparse_list &list) {
    const bool is_prompt = 2 * p.queries > ctas && list.lengths.dtype != FM_DTYPE_NONE;
    return is_prompt ? (int32_t)fm_min(list.entries, list.cache.slots) : list.entries;
  };
  const int64_t steps = fm_steps_of(likely(p.lists[0]), likely(p.lists[1]));
  return (is_ragged(p) && steps > 3 * COMBINE_COST) ||
         rounds * steps >
             fm_ceil_div(p.queries * steps, ctas) + COMBINE_COST + query_cost(p, tile_heads, ctas);
}

/* A few CTAs fewer, if equal queries then start where the CTAs' ranges do: that makes fewer
 * partials. */
int64_t aligned_ctas(int64_t queries, int64_t ctas) {
  const int64_t rounds = fm_ceil_div(queries, ctas);
  const int64_t aligned = rounds == 1             ? ctas / queries * queries
                          : queries % rounds == 0 ? queries / rounds
                                                  : 0;
  return 10 * aligned >= 9 * ctas ? aligned : ctas;
}

void split_into_ranges(const fm_sparse_problem &p, int64_t ctas, fm_split_kv &split) {
  const int64_t steps = fm_most_steps(&p);
  split.ctas = (int32_t)fm_min(aligned_ctas(p.queries, ctas), p.queries * steps);
  split.query_cost = (float)query_cost(p, split.tile_heads, ctas);
  split.query_cost_by_step = split.query_cost / (float)steps;
  if (!is_ragged(p) && split.ctas % p.queries == 0) {
    split.even_steps = (int32_t)fm_ceil_div(steps, split.ctas / p.queries);
    split.even_ctas = (int32_t)fm_ceil_div(steps, split.even_steps);
    split.ctas = split.even_ctas * p.queries;
  }
}

} // namespace

fm_split_kv fm_plan_split_kv(const fm_sparse_problem &p, int tile_heads, int resident_ctas,
                             fm_dtype partial_type, fm_arena *arena) {
  const int64_t tiles = fm_ceil_div(p.heads, tile_heads);
  const int64_t ctas = ctas_for_tile(p, tile_heads, resident_ctas);
  fm_split_kv split = {};
  split.tile_heads = tile_heads;
  split.ctas = (int32_t)fm_min(ctas, p.queries);
  const int64_t steps = fm_most_steps(&p);
  split.splits_kv = should_split(p, tile_heads, ctas);
  if (steps > FM_CHAIN_STEPS && (!split.splits_kv || p.queries * steps > ctas * FM_CHAIN_STEPS)) {
    /* The splits stand at fixed steps, so a query's bits are its own. */
    split.splits_kv = split.has_spare_ctas = true;
    split.even_steps = FM_CHAIN_STEPS;
    split.even_ctas = (int32_t)fm_ceil_div(steps, FM_CHAIN_STEPS);
    split.ctas = split.even_ctas * p.queries;
  } else if (split.splits_kv) {
    split_into_ranges(p, ctas, split);
  } else {
    split.absent_queries = (int32_t)(fm_round_up(p.queries, split.ctas) - p.queries);
    return split;
  }

  /* Rows are whole cache lines, which the combine can then discard. */
  const int32_t size = (int32_t)fm_dtype_size(partial_type);
  const int64_t row = fm_round_up(p.value_dim, FM_LINE_BYTES / size);
  const int64_t rows = 2 * tiles * split.ctas * tile_heads;
  char *partials = (char *)fm_arena_take(arena, rows * row * size + FM_LINE_BYTES, 1);
  split.partials = {partials + (0 - (uintptr_t)partials) % FM_LINE_BYTES,
                    {tile_heads * row, row},
                    partial_type,
                    size};
  split.stats = (fm_row_stats *)fm_arena_take(arena, rows, sizeof(fm_row_stats));
  split.spanning = (fm_spanning_query *)fm_arena_take(arena, split.ctas, sizeof(fm_spanning_query));
  return split;
}

fm_split_kv fm_plan_step_ranges(const fm_sparse_problem &p, int tile_heads, int resident_ctas) {
  fm_split_kv split = {};
  split.tile_heads = tile_heads;
  split.splits_kv = true;
  split_into_ranges(p, ctas_for_tile(p, tile_heads, resident_ctas), split);
  return split;
}

int32_t fm_queries_at_once(const fm_sparse_problem &p) {
  const int64_t chains = fm_ceil_div(fm_most_steps(&p), FM_CHAIN_STEPS);
  return chains == 1 ? p.queries : (int32_t)fm_clamp(CHAINS_AT_ONCE / chains, 1, p.queries);
}

fm_sparse_problem fm_queries_from(const fm_sparse_problem &p, int32_t first) {
  fm_sparse_problem rest = p;
  rest.queries = (int32_t)fm_min(fm_queries_at_once(p), p.queries - first);
  fm_view *const by_query[] = {&rest.q,
                               &rest.out,
                               &rest.lse,
                               &rest.max_logits,
                               &rest.lists[0].indices,
                               &rest.lists[0].lengths,
                               &rest.lists[1].indices,
                               &rest.lists[1].lengths};
  for (fm_view *view : by_query)
    if (view->data)
      view->data = fm_at(view, first, 0);
  return rest;
}

size_t fm_split_kv_workspace(const fm_sparse_problem &p, int tile_heads, int resident_ctas,
                             fm_dtype partial_type) {
  const int32_t count = fm_queries_at_once(p);
  fm_arena first = {};
  fm_arena last = {};
  fm_plan_split_kv(count == p.queries ? p : fm_queries_from(p, 0), tile_heads, resident_ctas,
                   partial_type, &first);
  if (p.queries % count)
    fm_plan_split_kv(fm_queries_from(p, p.queries / count * count), tile_heads, resident_ctas,
                     partial_type, &last);
  return fm_arena_bytes(first.used > last.used ? &first : &last);
}
