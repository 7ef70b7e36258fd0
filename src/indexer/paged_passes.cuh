/* How both GPU back ends run the paged indexer. A persistent kernel scores a pass of queries; for
 * top-k it leaves the scores, as sort keys, in the workspace for the top-k kernels. At decode those
 * are 3% of the bytes that scoring reads, and mostly stay in L2. */
#ifndef FM_INDEXER_PAGED_PASSES_CUH
#define FM_INDEXER_PAGED_PASSES_CUH

#include "indexer/paged.h"
#include "topk/levels.cuh"

struct fm_paged_pass {
  int32_t first_query, end_query;
  uint32_t *out; /* row 0 is first_query's */
  int64_t pitch;
  bool as_keys = false;                        /* sort keys, or else scores */
  uint32_t masked = 0;                         /* what a masked key leaves */
  bool is_first = false;                       /* launch of its call */
  int32_t shortest = 0, longest = FM_MAX_ROWS; /* queries of other lengths are not scored */
};

typedef fm_status (*fm_paged_scorer)(const fm_paged_indexer_problem &, const fm_paged_pass &,
                                     const fm_exec *);

fm_status fm_paged_run_scores(const fm_paged_indexer_problem &p, fm_paged_scorer score,
                              const fm_exec *exec);
fm_status fm_paged_run_topk(const fm_paged_indexer_problem &p, fm_paged_scorer score,
                            const fm_exec *exec);
size_t fm_paged_topk_workspace(const void *problem, const fm_exec *exec);

constexpr int64_t FM_PAGED_WORKSPACE_BUDGET = 256 << 20;

/* How many of `queries` a pass takes, given the workspace that bytes_for(a number of them) asks. */
template <class Bytes> static int32_t fm_queries_in_budget(int64_t queries, Bytes bytes_for) {
  for (int64_t bytes;
       queries > 1 && (bytes = (int64_t)bytes_for((int32_t)queries)) > FM_PAGED_WORKSPACE_BUDGET;) {
    queries = fm_max(queries * FM_PAGED_WORKSPACE_BUDGET / bytes, 1);
    queries -= queries > 8 ? queries % 8 : 0; /* whole groups */
  }
  return (int32_t)queries;
}

/* Tables are as wide as a model's context, which few sequences approach. */
constexpr int FM_USUAL_LONGEST = 1 << 17;

/* Whether most queries have many neighbours with the same keys. Flat keys count as one sequence. */
static inline bool fm_is_prefill(const fm_paged_indexer_problem &p) {
  return p.indexer.queries > 8 * fm_max(p.table.sequence_count, 1);
}

/* Keeps a pass's count of tiles within int32. */
static inline int64_t fm_paged_max_queries(const fm_indexer_problem &p) {
  return fm_min(p.queries, FM_MAX_ROWS / (p.keys / 64 + 16));
}

/* The selection among what the pass leaves. */
fm_topk_problem fm_paged_selection(const fm_paged_indexer_problem &p, const fm_paged_pass &pass);

FM_DEVICE int fm_paged_length(const fm_paged_indexer_problem &p, int query) {
  return fm_indexer_range(&p.indexer, query).end;
}

FM_DEVICE int fm_scored_length(const fm_paged_indexer_problem &p, const fm_paged_pass &pass,
                               int query) {
  const int length = fm_paged_length(p, query);
  return pass.shortest <= length && length <= pass.longest ? length : 0;
}

FM_DEVICE uint32_t *fm_pass_row(const fm_paged_pass &pass, int query) {
  return pass.out + (query - pass.first_query) * pass.pitch;
}

/* What the pass stores for a score. */
FM_DEVICE uint32_t fm_pass_bits(const fm_paged_pass &pass, float score, bool masked) {
  return masked ? pass.masked : pass.as_keys ? fm_sort_key(score, 1) : fm_bits_of(score);
}

/* Consecutive queries of one sequence, which share the loads of its keys. */
struct fm_query_group {
  int first, count;
  int sequence; /* -1 if masked */
  int length;   /* the longest */
};

/* Shared memory. */
struct fm_schedule_scratch {
  int partials[FM_MAX_GROUP_WARPS];
  int start_query, start_offset;
};

/* The tile scheduler. As in stream-K, each CTA takes an equal range of all the pass's tiles of KEYS
 * keys, computed from the lengths on the device. */
template <int THREADS, int KEYS> struct fm_paged_schedule {
  /* Starting on a group costs about as much as this many tiles. */
  static constexpr int OVERHEAD = 512 / KEYS;
  const fm_paged_indexer_problem &p;
  const fm_paged_pass &pass;
  int max_queries; /* in a group; a power of two */

  __device__ __forceinline__ bool starts_group(int query) const {
    if (query == pass.first_query || query == pass.end_query)
      return true;
    if (!p.table.sequences.data)
      return (query % p.table.queries_per_sequence & (max_queries - 1)) == 0;
    return (query & (max_queries - 1)) == 0 ||
           fm_sequence_of(&p.table, query) != fm_sequence_of(&p.table, query - 1);
  }

  FM_DEVICE int cost_of(int length) { return length ? OVERHEAD + (length + KEYS - 1) / KEYS : 1; }

  /* A group's cost if the query starts one, or else 0. */
  __device__ __forceinline__ int cost_at(int query) const {
    if (!starts_group(query))
      return 0;
    int length = 0;
    do
      length = max(length, fm_scored_length(p, pass, query));
    while (!starts_group(++query));
    return cost_of(length);
  }

  /* Warp-collective. As it has no loop, the compiler keeps the caller's loops in uniform
   * registers. */
  __device__ __forceinline__ fm_query_group group_at(int first) const {
    const int query = min(first + fm_lane(), pass.end_query - 1);
    const int length = fm_scored_length(p, pass, query);
    const int count = (int)fm_warp_min(starts_group(query + 1) ? fm_lane() + 1 : FM_WARP_SIZE);
    return {first, count, fm_sequence_of(&p.table, first),
            (int)fm_warp_max(fm_lane() < count ? length : 0)};
  }

  /* The CTA calls score(group, first tile, end tile) for each group in its range. */
  template <class Score>
  __device__ __forceinline__ void run(fm_schedule_scratch &shared, Score score) const {
    auto &[partials, start_query, start_offset] = shared;
    if (pass.is_first) /* of the call's own kernels, none writes what the schedule reads */
      fm_grid_dependency_wait();
    const int each = (pass.end_query - pass.first_query + THREADS - 1) / THREADS;
    const int first = pass.first_query + (int)threadIdx.x * each;
    int own = 0;
#pragma unroll 1
    for (int query = first; query < min(first + each, pass.end_query); query++)
      own += cost_at(query);
    const int before = fm_group_scan(fm_cta<THREADS>{}, own, partials);
    const int total = fm_group_total(fm_cta<THREADS>{}, partials);
    const int share = (total + (int)gridDim.x - 1) / (int)gridDim.x;
    const int begin = (int)blockIdx.x * share;
    if (before <= begin && begin < before + own) {
      int query = first;
      int offset = begin - before;
#pragma unroll 1
      for (int skipped; each > 1 && offset >= (skipped = cost_at(query)); query++)
        offset -= skipped;
      start_query = query;
      start_offset = offset;
    }
    fm_grid_dependency_sync();
    __syncthreads();
    int left = min(share, total - begin);
    if (left <= 0)
      return;
#pragma unroll 1
    for (int query = (int)fm_warp_max(start_query), offset = (int)fm_warp_max(start_offset);
         left > 0; offset = 0) {
      const fm_query_group group = group_at(query);
      const int end = min(cost_of(group.length), offset + left);
      if (end > max(offset, OVERHEAD))
        score(group, max(offset - OVERHEAD, 0), end - OVERHEAD);
      left -= end - offset;
      query += group.count;
    }
  }
};

#endif
