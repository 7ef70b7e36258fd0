/* The host cannot see the lengths, and the workspace cannot hold a row of the table's width for
 * every query. So one pass takes all the queries that are no longer than an equal share of it. The
 * longer ones follow, as many at a time as would fit at full width; those passes are mostly empty.
 * A query with no more keys than topk is not scored at all, unless its values are wanted. */
#include "indexer/paged_tiers.cuh"
#include "topk/sieve.cuh"

namespace {

constexpr int64_t LINE = FM_LINE_BYTES / sizeof(uint32_t);
constexpr int64_t MOST_KEYS = (FM_PAGED_WORKSPACE_BUDGET - FM_ARENA_ALIGNMENT) / sizeof(uint32_t);

int64_t full_pitch(const fm_indexer_problem &p) { return fm_round_up(fm_max(p.keys, 1), LINE); }

uint32_t *take_keys(const fm_indexer_problem &p, fm_arena *arena) {
  return (uint32_t *)fm_arena_take(arena, fm_min(p.queries * full_pitch(p), MOST_KEYS),
                                   sizeof(uint32_t));
}

bool suits_sieve(const fm_paged_indexer_problem &p) {
  return p.indexer.keys <= FM_SIEVE_LONGEST &&
         !fm_sieve_cannot_implement(fm_paged_selection(p, {}));
}

/* Runs the queries whose lengths are from `shortest` to `pitch`. */
fm_status run_tier(const fm_paged_indexer_problem &p, int32_t shortest, int64_t pitch,
                   fm_paged_scorer score, const fm_exec *exec) {
  const fm_indexer_problem &in = p.indexer;
  fm_arena arena = fm_arena_of(exec);
  uint32_t *keys = take_keys(in, &arena);
  const int32_t unread = fm_indexer_unscored(&in);
  const int32_t longest = (int32_t)fm_min(pitch, in.keys);
  int64_t queries = fm_min(MOST_KEYS / pitch, fm_paged_max_queries(in));
  queries -= queries < in.queries && queries > 8 ? queries % 8 : 0; /* whole groups */
  for (int32_t first = 0, end; first < in.queries; first = end) {
    end = (int32_t)fm_min(first + queries, in.queries);
    const bool is_first = first == 0 && shortest == 0;
    const fm_paged_pass pass = {first,    end,
                                keys,     pitch,
                                false,    FM_MASKED_SCORE,
                                is_first, (int32_t)fm_max(shortest, unread + 1),
                                longest};
    FM_TRY(score(p, pass, exec));
    FM_TRY(fm_launch_sieve({fm_paged_selection(p, pass), (int32_t)fm_min(longest, FM_USUAL_LONGEST),
                            true, nullptr, fm_is_prefill(p), shortest, longest},
                           exec));
  }
  return FM_OK;
}

} // namespace

fm_status fm_paged_run_tiers(const fm_paged_indexer_problem &p, fm_paged_scorer score,
                             const fm_exec *exec) {
  if (!suits_sieve(p))
    return fm_paged_run_topk(p, score, exec);
  const fm_indexer_problem &in = p.indexer;
  const int64_t share = MOST_KEYS / in.queries / LINE * LINE;
  if (share >= in.keys || share <= in.topk)
    return run_tier(p, 0, full_pitch(in), score, exec);
  FM_TRY(run_tier(p, 0, share, score, exec));
  return run_tier(p, (int32_t)share + 1, full_pitch(in), score, exec);
}

size_t fm_paged_tiers_workspace(const void *problem, const fm_exec *exec) {
  const fm_paged_indexer_problem &p = *(const fm_paged_indexer_problem *)problem;
  if (!suits_sieve(p))
    return fm_paged_topk_workspace(problem, exec);
  fm_arena arena = {};
  take_keys(p.indexer, &arena);
  return fm_arena_bytes(&arena);
}
