/* How the GPU kernels fuse scoring with top-k. A scoring CTA takes a few queries and a split of
 * their keys. It appends each score that reaches its query's threshold to a list in the workspace,
 * and when a list fills it keeps the best and raises the threshold. A second kernel then selects
 * from each query's lists. */
#ifndef FM_INDEXER_LISTS_CUH
#define FM_INDEXER_LISTS_CUH

#include "core/arena.h"
#include "core/pages.h"
#include "gpu/launch.cuh"
#include "indexer/indexer.h"
#include "topk/select.cuh"

/* A list's capacity is at least topk plus this. */
constexpr int FM_LIST_HEADROOM = 5120;

/* One launch of a scoring kernel: grid x runs over tiles of queries, grid y over splits. */
struct fm_indexer_pass {
  int32_t first_query, end_query;
  int32_t splits;
  int32_t capacity;      /* of a list; the rest is for top-k alone */
  fm_candidate *entries; /* [query][split][capacity] */
  int32_t *counts;       /* [query][split] */
  uint64_t *sort_space;  /* [query][topk], if shared memory cannot hold that many */
};

/* Where a kernel that plans on the device has put each query's lists, instead. */
struct fm_list_directory {
  struct alignas(8) span {
    int32_t first, count;
  } *spans;
  /* If given, says whether there are any, and the queries that need no score are done elsewhere. */
  int32_t *is_used;
};

constexpr int64_t FM_INDEXER_WORKSPACE_BUDGET = 256 << 20;

/* How many lists of that capacity the budget holds. */
int64_t fm_indexer_max_lists(const fm_indexer_problem &p, int64_t capacity);

/* Takes the pass's workspace, for its end_query queries. */
void fm_indexer_take_lists(const fm_indexer_problem &p, int64_t lists, fm_indexer_pass &pass,
                           fm_arena *arena);

/* Selects from the lists. With a table, the result is in slots. */
fm_status fm_indexer_finish(const fm_indexer_problem &p, const fm_indexer_pass &pass,
                            fm_list_directory directory, const fm_page_table *table,
                            const fm_exec *exec);

/* How a scoring kernel divides queries among CTAs. */
struct fm_indexer_tiling {
  int queries;     /* in a CTA */
  int ctas_per_sm; /* CTAs resident at once */
  fm_status (*launch)(const fm_indexer_problem &, const fm_indexer_pass &, dim3 grid,
                      const fm_exec *);
};

fm_status fm_indexer_run_scores(const fm_indexer_problem &p, const fm_indexer_tiling &tiling,
                                const fm_exec *exec);
size_t fm_indexer_topk_bytes(const fm_indexer_problem &p, const fm_indexer_tiling &tiling,
                             const fm_exec *exec);
fm_status fm_indexer_run_topk(const fm_indexer_problem &p, const fm_indexer_tiling &tiling,
                              const fm_exec *exec);

/* The CTA's first query. Late queries tend to have the longest ranges, so they start first. */
FM_DEVICE int fm_cta_first_query(const fm_indexer_pass &pass, int queries) {
  return pass.first_query + (int)(gridDim.x - 1 - blockIdx.x) * queries;
}

FM_DEVICE int64_t fm_list_index(const fm_indexer_pass &pass, int query) {
  return (int64_t)(query - pass.first_query) * pass.splits + blockIdx.y;
}

FM_DEVICE fm_candidate *fm_list_of(const fm_indexer_pass &pass, int query) {
  return pass.entries + fm_list_index(pass, query) * pass.capacity;
}

/* The keys to score. */
FM_DEVICE fm_range fm_pass_range(const fm_indexer_problem &p, const fm_indexer_pass &pass,
                                 int query) {
  const fm_range range = query < pass.end_query ? fm_indexer_range(&p, query) : fm_range{0, 0};
  return range.end - range.start > fm_indexer_unscored(&p) ? range : fm_range{0, 0};
}

FM_DEVICE bool fm_in_range(fm_range range, int key) {
  return (uint32_t)(key - range.start) < (uint32_t)(range.end - range.start);
}

FM_DEVICE bool fm_meets_range(fm_range range, int first, int count) {
  return max(range.start, first) < min(range.end, first + count);
}

/* The tiles of KEYS keys that a CTA scores. They come in bit-reversed order, so that the first
 * tiles sample the whole range and no trend in the scores keeps the thresholds low. */
template <int KEYS> struct fm_key_walk {
  int first_tile, tiles;
  int step, steps;

  /* Warp-collective. Each lane passes one query's range, or an empty one. */
  __device__ __forceinline__ void start(fm_range range) {
    const bool empty = range.start == range.end;
    const int start = (int)(fm_warp_min(empty ? INT32_MAX : range.start) / KEYS);
    const int end = (int)((fm_warp_max(empty ? 0 : range.end) + KEYS - 1) / KEYS);
    const int all = max(end - start, 0);
    const int share = (all + (int)gridDim.y - 1) / (int)gridDim.y;
    const int skipped = min((int)blockIdx.y * share, all);
    first_tile = start + skipped;
    tiles = min(share, all - skipped);
    step = 0;
    steps = tiles > 1 ? 1 << (32 - __clz(tiles - 1)) : tiles;
  }

  /* The first key of the next tile, or -1. */
  __device__ __forceinline__ int next() {
    step += tile() >= tiles; /* only odd steps can fall outside */
    const int first_key = step < steps ? (first_tile + tile()) * KEYS : -1;
    step = min(step + 1, steps);
    return first_key;
  }

  __device__ __forceinline__ int tile() const { return (int)__umulhi(__brev(step), steps); }
};

/* The CTA's share of setting its queries' scores outside their ranges to -inf. */
FM_DEVICE void fm_fill_outside(const fm_indexer_problem &p, int first_query, int queries) {
  const int step = (int)(gridDim.y * blockDim.x);
  for (int query = first_query; query < min(first_query + queries, p.queries); query++) {
    const fm_range range = fm_indexer_range(&p, query);
    const int length = range.end - range.start;
    float *row = (float *)fm_at(&p.scores, query, 0);
    for (int i = (int)(blockIdx.y * blockDim.x + threadIdx.x); i < p.keys - length; i += step)
      row[i < range.start ? i : i + length] = -INFINITY;
  }
}

#endif
