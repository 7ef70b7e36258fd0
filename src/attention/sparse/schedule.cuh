/* Scheduling sparse attention over a grid of (CTAs, tiles of heads). A step is 64 entries of one of
 * a query's two lists. Without split-KV, CTAs take the queries in rounds. With it, each CTA takes
 * an equal range of all queries' steps, as in stream-K, and finds that range itself from the
 * lengths. A query that spans CTAs leaves partials in the workspace for fm_combine_splits. */
#ifndef FM_ATTENTION_SPARSE_SCHEDULE_CUH
#define FM_ATTENTION_SPARSE_SCHEDULE_CUH

#include "attention/sparse/sparse.h"
#include "attention/split_kv.cuh"
#include "core/arena.h"

constexpr int FM_STEP = 64; /* entries of one list */
/* The most steps in one accumulator, since tensor cores round toward zero. */
constexpr int FM_CHAIN_STEPS = 2048;

struct fm_spanning_query {
  int32_t query;
  fm_cta_span ctas;
};

struct fm_split_kv {
  int32_t ctas, tile_heads;
  bool splits_kv;
  /* If nonzero, each query has this many CTAs, and each of them `even_steps` steps. */
  int32_t even_ctas, even_steps;
  /* What starting and ending a query costs, in steps, and that over the most steps of a query. */
  float query_cost, query_cost_by_step;
  int32_t absent_queries; /* of the first round */
  int32_t absent_heads;   /* of the last query */
  bool has_spare_ctas; /* some of those may lie past their query's lists; not if FM_USUAL_TYPES */
  fm_view partials;    /* f32 or bf16 [partial, head of the tile, V], unnormalized */
  fm_row_stats *stats; /* [partial, head of the tile], in base 2 */
  /* Unless even: one for each query, or if there are fewer CTAs, for the last query of each. */
  fm_spanning_query *spanning;

  dim3 grid(const fm_sparse_problem &p) const {
    return {(unsigned)ctas, (unsigned)fm_ceil_div(p.heads, tile_heads)};
  }

  __device__ __forceinline__ int partial(int cta, int tile, bool begins) const {
    return fm_partial_number(tile, ctas, cta, begins);
  }
};

/* Empty lists take one step too, wholly masked. */
FM_INLINE int32_t fm_steps_of(int32_t length, int32_t extra_length) {
  const uint32_t steps =
      ((uint32_t)length + FM_STEP - 1) / FM_STEP + ((uint32_t)extra_length + FM_STEP - 1) / FM_STEP;
  return steps ? (int32_t)steps : 1;
}

FM_INLINE int64_t fm_most_steps(const fm_sparse_problem *p) {
  return fm_steps_of(p->lists[0].entries, p->lists[1].entries);
}

/* `resident_ctas` is how many the GPU runs at once. */
fm_split_kv fm_plan_split_kv(const fm_sparse_problem &p, int tile_heads, int resident_ctas,
                             fm_dtype partial_type, fm_arena *arena);

/* Equal ranges of steps, for a kernel that leaves no partials. */
fm_split_kv fm_plan_step_ranges(const fm_sparse_problem &p, int tile_heads, int resident_ctas);

/* How many queries go in a launch: all, unless their lists are so long that each leaves
 * partials. */
int32_t fm_queries_at_once(const fm_sparse_problem &p);
/* The problem of the launch that starts with that query. */
fm_sparse_problem fm_queries_from(const fm_sparse_problem &p, int32_t first);
/* Of the plan of any launch. */
size_t fm_split_kv_workspace(const fm_sparse_problem &p, int tile_heads, int resident_ctas,
                             fm_dtype partial_type);

template <class Launch> fm_status fm_for_each_launch(const fm_sparse_problem &p, Launch launch) {
  const int32_t count = fm_queries_at_once(p);
  if (count == p.queries)
    return launch(p);
  for (int32_t first = 0; first < p.queries; first += count)
    FM_TRY(launch(fm_queries_from(p, first)));
  return FM_OK;
}

fm_status fm_combine_splits(const fm_sparse_problem &p, const fm_split_kv &split,
                            const fm_exec *exec);

/* Two ways to run one call, of which the device has set `*chosen` to the one that it ran. */
struct fm_sparse_way {
  fm_sparse_problem p;
  fm_split_kv split;
};

fm_status fm_combine_chosen_splits(const fm_sparse_way &first, const fm_sparse_way &second,
                                   const int32_t *chosen, const fm_exec *exec);

/* A CTA's steps. */
struct fm_cta_range {
  int32_t first_query, first_step, last_query, end_step;
};

FM_DEVICE int fm_query_steps(const fm_sparse_problem &p, int query) {
  return fm_steps_of(fm_sparse_length(&p.lists[0], query), fm_sparse_length(&p.lists[1], query));
}

FM_DEVICE int fm_query_heads(const fm_sparse_problem &p, const fm_split_kv &split, int query) {
  return p.heads - (query == p.queries - 1 ? split.absent_heads : 0);
}

/* Rounds alternate in direction, which evens out lists that grow along a prompt. */
FM_DEVICE int fm_next_query(const fm_split_kv &split, int query) {
  if (split.splits_kv)
    return query + 1;
  return query + 2 * (split.ctas - (int)((uint32_t)(query + split.absent_queries) % split.ctas)) -
         1;
}

/* The empty steps that stand before a query's own when ranges are cut. With them, steps are in
 * proportion to a query's whole cost. The longest have none, so equal queries are cut evenly. */
FM_DEVICE int fm_empty_steps(const fm_split_kv &split, int steps) {
  return (int)(split.query_cost - split.query_cost_by_step * (float)steps + 0.5f);
}

/* The CTA fills in `range`, and ends on a barrier. It and `scratch` are shared memory. */
template <int THREADS>
FM_DEVICE void fm_find_cta_range(const fm_sparse_problem &p, const fm_split_kv &split,
                                 fm_cta_range &range, int scratch[THREADS / FM_WARP_SIZE]) {
  const uint32_t cta = blockIdx.x;
  if (threadIdx.x == 0 && split.even_ctas) {
    const int query = (int)(cta / split.even_ctas);
    const int first_step = ((int)cta - query * split.even_ctas) * split.even_steps;
    const bool is_spare =
        FM_ANY_TYPES && split.has_spare_ctas && first_step >= fm_query_steps(p, query);
    range = {query, first_step, is_spare ? -1 : query, first_step + split.even_steps};
  } else if (threadIdx.x == 0) {
    const int query = (int)cta - split.absent_queries;
    range = {query < 0 ? fm_next_query(split, query) : query, 0,
             split.splits_kv ? -1 : p.queries - 1, INT32_MAX};
  }
  if (split.splits_kv && !split.even_ctas) {
    const int each = (p.queries + THREADS - 1) / THREADS;
    const int first = (int)threadIdx.x * each;
    const int end = min(first + each, p.queries);
    int own = 0;
    int steps = 0;
#pragma unroll 1
    for (int query = first; query < end; query++) {
      steps = fm_query_steps(p, query);
      own += steps + fm_empty_steps(split, steps);
    }
    uint32_t start = fm_group_scan(fm_cta<THREADS>{}, own, scratch);
    const uint32_t all_steps = fm_group_total(fm_cta<THREADS>{}, scratch);
    const uint32_t busy = min((uint32_t)split.ctas, all_steps);
    const bool by_query = p.queries <= split.ctas;
#pragma unroll 1
    for (int query = first; query < end; query++) {
      if (each > 1)
        steps = fm_query_steps(p, query);
      const uint32_t body = start + fm_empty_steps(split, steps);
      const uint32_t stop = body + steps;
      const uint32_t first_cta = ((body + 1) * busy - 1) / all_steps;
      const uint32_t last_cta = (stop * busy - 1) / all_steps;
      const uint32_t from = cta * all_steps / busy;
      const uint32_t to = (cta + 1) * all_steps / busy;
      if (start <= from && from < stop) {
        range.first_query = query;
        range.first_step = max((int)(from - body), 0);
      }
      const bool ends_range = start < to && to <= stop;
      if (ends_range) {
        range.last_query = to > body ? query : query - 1;
        range.end_step = to > body ? (int)(to - body) : INT32_MAX;
      }
      if (split.spanning && blockIdx.y == 0 && (by_query ? cta == 0 : ends_range))
        split.spanning[by_query ? query : cta] = {
            query, {(int)first_cta, (int)(by_query || first_cta == cta ? last_cta : first_cta)}};
      start = stop;
    }
  }
  __syncthreads();
}

/* The steps of one query that fall to this CTA. */
struct fm_piece {
  int query;
  int lengths[FM_SPARSE_LISTS];
  int step, end_step;
  int partial; /* -1 if they are the whole query */

  __device__ __forceinline__ fm_piece(const fm_sparse_problem &p, const fm_split_kv &split,
                                      const fm_cta_range &range, int query_)
      : query(query_),
        lengths{fm_sparse_length(&p.lists[0], query_), fm_sparse_length(&p.lists[1], query_)} {
    const int steps = fm_steps_of(lengths[0], lengths[1]);
    step = query == range.first_query ? range.first_step : 0;
    end_step = query == range.last_query ? min(range.end_step, steps) : steps;
    partial =
        end_step - step == steps ? -1 : split.partial((int)blockIdx.x, (int)blockIdx.y, step == 0);
  }
};

/* Where a piece's output goes: the first head of the CTA's tile, and the distance to the next. */
struct fm_destination {
  char *first;
  int64_t pitch;
  int heads;

  __device__ __forceinline__ fm_destination(char *first_, int64_t pitch_, int heads_)
      : first(first_), pitch(pitch_), heads(heads_) {}

  __device__ __forceinline__ fm_destination(const fm_sparse_problem &p, const fm_split_kv &split,
                                            int query, int partial) {
    const int first_head = (int)blockIdx.y * split.tile_heads;
    first = (char *)(partial < 0 ? fm_at(&p.out, query, first_head)
                                 : fm_at(&split.partials, partial, 0));
    pitch =
        partial < 0 ? 2 * p.out.stride[1] : split.partials.stride[1] * split.partials.element_size;
    heads = fm_query_heads(p, split, query) - first_head;
  }
};

/* Where a step of a query with these lengths starts. */
struct fm_step_start {
  int list, entry, length;

  __device__ __forceinline__ fm_step_start(const int (&lengths)[FM_SPARSE_LISTS], int step) {
    const int first_steps = (int)(((uint32_t)lengths[0] + FM_STEP - 1) / FM_STEP);
    list = step >= first_steps;
    entry = (list ? step - first_steps : step) * FM_STEP;
    length = list ? lengths[1] : lengths[0];
  }
};

#endif
