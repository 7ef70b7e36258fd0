/* Plans the scoring launches of both GPU back ends, and turns their lists into results. */
#include "indexer/lists.cuh"
#include "topk/sort.cuh"

namespace {

constexpr int THREADS = 256, CTAS_PER_SM = 3;
constexpr int SHARED_SORT_KEYS = 4096;
constexpr int BITMAP_KEYS = 200 << 10;
constexpr int MIN_SPLIT_KEYS = 1024;

using cta = fm_cta<THREADS>;

/* A launch reserves only as much of the last two as it needs. */
struct finish_shared {
  fm_select_scratch scratch;
  uint64_t boundary[FM_BRACKET_SIZE];
  int taken;
  union {
    uint64_t ranks[SHARED_SORT_KEYS];
    uint32_t words[SHARED_SORT_KEYS + BITMAP_KEYS / 32]; /* the result, then the bitmap */
  };
};
static_assert(sizeof(finish_shared) <= 48 << 10, "more must be the same in every launch");

/* Ascending positions come straight from a bitmap of the range; anything else takes a sort. */
FM_INLINE bool uses_bitmap(const fm_indexer_problem &p, int length) {
  return !p.sorted && !p.values.data && length <= BITMAP_KEYS && p.topk <= SHARED_SORT_KEYS;
}

FM_DEVICE void emit_by_sort(const fm_indexer_problem &p, int query, int start,
                            const fm_candidates<cta> &all, int total, int k, uint64_t *sort_space) {
  finish_shared &shared = fm_shared<finish_shared>();
  uint64_t *ranks =
      sort_space ? sort_space + (int64_t)blockIdx.x * fm_indexer_max_selected(&p) : shared.ranks;
  if (threadIdx.x == 0)
    shared.taken = 0;
  fm_select_candidates(all, total, k, shared.scratch, shared.boundary,
                       [&](fm_candidate c, bool taken) {
                         if (taken)
                           ranks[atomicAdd(&shared.taken, 1)] =
                               p.sorted ? fm_rank_of(c) : fm_rank_swap(fm_rank_of(c));
                       });
  fm_sort_descending(all.group, ranks, k);
  for (int slot = (int)threadIdx.x; slot < k; slot += THREADS)
    fm_indexer_emit(&p, query, start, slot, p.sorted ? ranks[slot] : fm_rank_swap(ranks[slot]));
}

FM_DEVICE void emit_by_bitmap(const fm_indexer_problem &p, int query, fm_range range,
                              const fm_candidates<cta> &all, int total, int k) {
  finish_shared &shared = fm_shared<finish_shared>();
  const int thread = (int)threadIdx.x;
  const int words = (range.end - range.start + 31) / 32;
  uint32_t *bitmap = shared.words + p.topk;
#pragma unroll 1
  for (int word = thread; word < words; word += THREADS)
    bitmap[word] = 0;
  fm_select_candidates(all, total, k, shared.scratch, shared.boundary,
                       [&](fm_candidate c, bool taken) {
                         const uint32_t bit = c.position - range.start;
                         fm_set_bits_if(taken, &bitmap[bit / 32], 1u << bit % 32);
                       });

  const int share = (words + THREADS - 1) / THREADS;
  const int end_word = min((thread + 1) * share, words);
  int own = 0;
#pragma unroll 1
  for (int word = thread * share; word < end_word; word++)
    own += __popc(bitmap[word]);
  uint32_t *to = shared.words + fm_group_scan(all.group, own, shared.scratch.search.partials) + own;
#pragma unroll 1
  for (int word = end_word - 1; word >= thread * share; word--)
    for (uint32_t bits = bitmap[word]; bits;) {
      const int bit = 31 - __clz((int)bits);
      bits ^= 1u << bit;
      *--to = word * 32 + bit;
    }
  __syncthreads();
  int32_t *out = (int32_t *)fm_at(&p.indices, query, 0);
  const int origin = p.relative ? 0 : range.start;
#pragma unroll 4
  for (int slot = thread; slot < k; slot += THREADS)
    out[slot] = (int32_t)shared.words[slot] + origin;
}

FM_DEVICE void finish_query(const fm_indexer_problem &p, const fm_indexer_pass &pass,
                            const fm_list_directory &directory, const fm_page_table &table,
                            int row) {
  const int query = pass.first_query + row;
  const fm_range range = fm_indexer_range(&p, query);
  if (range.end - range.start <= fm_indexer_unscored(&p)) {
    for (int slot = (int)threadIdx.x; slot < p.topk && !directory.is_used; slot += THREADS)
      fm_indexer_emit(&p, query, range.start, slot,
                      slot < range.end - range.start ? fm_rank(0, range.start + slot) : 0);
    return;
  }
  const auto [first_list, lists] = directory.spans
                                       ? directory.spans[row]
                                       : fm_list_directory::span{row * pass.splits, pass.splits};
  const fm_candidates<cta> all = {{},
                                  pass.entries + (int64_t)first_list * pass.capacity,
                                  pass.counts + first_list,
                                  lists,
                                  pass.capacity};
  int total = 0;
#pragma unroll 1
  for (int list = 1 + fm_lane(); list < all.lists; list += FM_WARP_SIZE)
    total += all.counts[list];
  total = all.head.left + fm_warp_sum(total);
  const int k = min(p.topk, total);
#pragma unroll 1
  for (int slot = k + (int)threadIdx.x; slot < p.topk; slot += THREADS)
    fm_indexer_emit(&p, query, 0, slot, 0);
  if (k > 0 && uses_bitmap(p, range.end - range.start))
    emit_by_bitmap(p, query, range, all, total, k);
  else if (k > 0)
    emit_by_sort(p, query, range.start, all, total, k, pass.sort_space);
  int32_t *out = (int32_t *)fm_at(&p.indices, query, 0);
#pragma unroll 4
  for (int slot = (int)threadIdx.x; slot < k && table.page_size; slot += THREADS)
    out[slot] = fm_slot_of(&table, fm_sequence_of(&table, query), out[slot]);
}

/* Combines each query's lists into its top-k. Bound by reading the lists. */
__global__ __launch_bounds__(THREADS, CTAS_PER_SM) void finish(const fm_indexer_problem p,
                                                               const fm_indexer_pass pass,
                                                               const fm_list_directory directory,
                                                               const fm_page_table table) {
  fm_grid_dependency_sync();
  if (directory.is_used && !*directory.is_used)
    return;
#pragma unroll 1
  for (int row = (int)blockIdx.x; row < pass.end_query - pass.first_query; row += (int)gridDim.x) {
    finish_query(p, pass, directory, table, row);
    __syncthreads();
  }
}

size_t finish_shared_bytes(const fm_indexer_problem &p) {
  const int64_t bitmap = (p.topk + fm_ceil_div(fm_min(p.keys, BITMAP_KEYS), 32)) * 4;
  const int64_t ranks = fm_min(p.topk, SHARED_SORT_KEYS) * 8;
  return offsetof(finish_shared, words) + fm_max(uses_bitmap(p, 0) ? bitmap : 0, ranks);
}

int64_t sort_keys(const fm_indexer_problem &p) {
  return fm_indexer_max_selected(&p) > SHARED_SORT_KEYS ? fm_indexer_max_selected(&p) : 0;
}

/* Split-KV fills the GPU when queries are few, but each split keeps a topk of its own, so more
 * splits are taken only for a clear gain. */
int choose_splits(int64_t queries, const fm_indexer_tiling &tiling, const fm_exec *exec,
                  int64_t max_splits) {
  const int64_t ctas = fm_ceil_div(queries, tiling.queries);
  const int64_t resident = (int64_t)exec->num_sms * tiling.ctas_per_sm;
  const auto time_with = [&](int splits) {
    return (double)fm_ceil_div(ctas * splits, resident) / splits;
  };
  int best = 1;
  for (int splits = 2; splits <= fm_min(max_splits, exec->num_sms); splits++)
    if (time_with(splits) < 0.9 * time_with(best))
      best = splits;
  return best;
}

fm_status launch_scoring(const fm_indexer_problem &p, const fm_indexer_tiling &tiling,
                         const fm_indexer_pass &pass, const fm_exec *exec) {
  const int64_t ctas = fm_ceil_div(pass.end_query - pass.first_query, tiling.queries);
  return tiling.launch(p, pass, dim3((unsigned)ctas, pass.splits), exec);
}

int64_t useful_splits(const fm_indexer_problem &p) { return fm_max(p.keys / MIN_SPLIT_KEYS, 1); }

/* The first pass, with as many queries as the budget allows. The layout ignores S. */
fm_indexer_pass plan_topk(const fm_indexer_problem &p, const fm_indexer_tiling &tiling,
                          const fm_exec *exec, fm_arena *arena) {
  const int64_t k = fm_indexer_max_selected(&p);
  /* Just short of 4k, so that 4096 queries with k = 2048 take one pass. */
  const int64_t capacity = fm_round_up(fm_max(4 * k - 16, k + FM_LIST_HEADROOM), 16);
  const int64_t max_lists = fm_indexer_max_lists(p, capacity);
  const int64_t even_share = fm_ceil_div(p.queries, fm_ceil_div(p.queries, max_lists));
  const int64_t queries =
      fm_min(fm_round_up(even_share, tiling.queries), fm_min(max_lists, p.queries));

  fm_indexer_pass pass = {};
  pass.end_query = (int32_t)queries;
  pass.splits = choose_splits(queries, tiling, exec, max_lists / queries);
  pass.capacity = (int32_t)capacity;
  fm_indexer_take_lists(p, queries * pass.splits, pass, arena);
  pass.splits = choose_splits(queries, tiling, exec, fm_min(pass.splits, useful_splits(p)));
  return pass;
}

} // namespace

int64_t fm_indexer_max_lists(const fm_indexer_problem &p, int64_t capacity) {
  constexpr int64_t DIRECTORY_BYTES = 16; /* a count, a span and an offset */
  const int64_t list_bytes = (capacity + sort_keys(p)) * 8 + DIRECTORY_BYTES;
  return fm_max((FM_INDEXER_WORKSPACE_BUDGET - 8 * FM_ARENA_ALIGNMENT) / list_bytes, 1);
}

void fm_indexer_take_lists(const fm_indexer_problem &p, int64_t lists, fm_indexer_pass &pass,
                           fm_arena *arena) {
  pass.entries = (fm_candidate *)fm_arena_take(arena, lists * pass.capacity, sizeof *pass.entries);
  pass.counts = (int32_t *)fm_arena_take(arena, lists, sizeof *pass.counts);
  if (sort_keys(p))
    pass.sort_space =
        (uint64_t *)fm_arena_take(arena, pass.end_query * sort_keys(p), sizeof(uint64_t));
}

fm_status fm_indexer_finish(const fm_indexer_problem &p, const fm_indexer_pass &pass,
                            fm_list_directory directory, const fm_page_table *table,
                            const fm_exec *exec) {
  int64_t ctas = pass.end_query - pass.first_query;
  if (directory.is_used) /* few, as they are likely to find nothing to do */
    ctas = fm_min(ctas, CTAS_PER_SM * exec->num_sms);
  return fm_launch(finish, {dim3((unsigned)ctas), THREADS, finish_shared_bytes(p), true}, exec, p,
                   pass, directory, table ? *table : fm_page_table{});
}

fm_status fm_indexer_run_scores(const fm_indexer_problem &p, const fm_indexer_tiling &tiling,
                                const fm_exec *exec) {
  fm_indexer_pass pass = {};
  pass.end_query = p.queries;
  pass.splits = choose_splits(p.queries, tiling, exec, useful_splits(p));
  return launch_scoring(p, tiling, pass, exec);
}

size_t fm_indexer_topk_bytes(const fm_indexer_problem &p, const fm_indexer_tiling &tiling,
                             const fm_exec *exec) {
  fm_arena arena = {};
  plan_topk(p, tiling, exec, &arena);
  return fm_arena_bytes(&arena);
}

fm_status fm_indexer_run_topk(const fm_indexer_problem &p, const fm_indexer_tiling &tiling,
                              const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  fm_indexer_pass pass = plan_topk(p, tiling, exec, &arena);
  const int32_t queries = pass.end_query;
  for (; pass.first_query < p.queries; pass.first_query = pass.end_query) {
    pass.end_query = (int32_t)fm_min(pass.first_query + queries, p.queries);
    FM_TRY(launch_scoring(p, tiling, pass, exec));
    FM_TRY(fm_indexer_finish(p, pass, {}, nullptr, exec));
  }
  return FM_OK;
}
