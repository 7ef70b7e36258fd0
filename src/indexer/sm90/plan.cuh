/* Dividing the work by the ranges on the device. Neighbouring queries whose keys overlap form a
 * group. As in stream-K, the groups' tiles are laid end to end and each CTA takes an equal share.
 * Every CTA works this out for itself, which spares a launch. */
#ifndef FM_INDEXER_SM90_PLAN_CUH
#define FM_INDEXER_SM90_PLAN_CUH

#include "indexer/sm90/tiling.cuh"

namespace fm_indexer_sm90 {

/* Costs, in units of about 80 ns. With few queries a tile's is that of loading it. */
constexpr int GROUP_COST = 24, FULL_TILE_COST = 8;
constexpr int TILE_COSTS = 0x87540; /* a digit for each number of warpgroups that it needs */
constexpr int LEAST_SHARE = FULL_TILE_COST, LEAST_LIST_SHARE = 16 * FULL_TILE_COST;

template <class T> FM_DEVICE fm_range range_of(const fm_scorer_job &job, int query) {
  if (T::READS_PAGES)
    return {0, max(job.ends.settle(job.ends.request(query, 0)), 0)};
  const fm_pending_index start = job.starts.request(query, 0);
  const fm_pending_index end = job.ends.request(query, job.ends.limit);
  const int first = max(job.starts.settle(start), 0);
  return {first, max(job.ends.settle(end), first)};
}

/* A lane's query in a chunk. The first lane of a group, its head, also describes the group. */
template <class T> struct planned_query {
  fm_range range; /* empty if it is not scored */
  int sequence;
  int queries; /* 0 unless it is a head */
  int first_key, end_key, tiles;
  int tile_cost, cost;

  __device__ __forceinline__ planned_query(const arguments &args, int chunk) {
    const fm_scorer_job &job = args.job;
    const int lane = fm_lane();
    const int own = chunk * args.chunk_queries + lane;
    const int query = min(own, job.queries - 1);
    fm_pending_index given = {};
    if (T::READS_PAGES)
      given = job.sequences.request(query,
                                    job.table.sequence_queries.quotient(job.first_query + query));
    range = range_of<T>(job, query);
    sequence = T::READS_PAGES ? job.sequences.settle(given) : 0;
    const bool is_scored =
        lane < args.chunk_queries && own == query && range.end - range.start > job.unscored;
    range = is_scored ? range : fm_range{0, 0};

    const int last_start = T::READS_PAGES ? 0 : __shfl_up_sync(~0u, range.start, 1);
    const int last_sequence = T::READS_PAGES ? __shfl_up_sync(~0u, sequence, 1) : 0;
    const bool continues =
        (last_sequence == sequence) &
        !(T::KEEPS_MAXIMA && !T::READS_PAGES && (last_start ^ range.start) % (1 << BLOCK_BITS)) &
        (max(last_start, range.start) < min(__shfl_up_sync(~0u, range.end, 1), range.end));
    const uint32_t up_to_here = ~0u >> (31 - lane);
    const int run_start = 31 - __clz((int)((fm_ballot(!continues) | 1) & up_to_here));
    const bool is_first = (lane - run_start) % T::QUERIES == 0;
    const int left = __clz((int)__brev(fm_ballot(is_first) & ~up_to_here)) - lane;
    fm_range hull = range;
#pragma unroll
    for (int distance = 1; distance < T::QUERIES; distance *= 2) {
      const int step = distance < left ? distance : 0;
      hull = {T::READS_PAGES ? 0 : min(hull.start, fm_shuffle(hull.start, lane + step)),
              max(hull.end, fm_shuffle(hull.end, lane + step))};
    }
    queries = is_first && is_scored ? left : 0;
    first_key = T::KEEPS_MAXIMA ? hull.start : hull.start & -WARP_KEYS; /* so no block is cut */
    end_key = hull.end;
    tiles = queries ? (int)((uint32_t)(hull.end - first_key + TILE_KEYS - 1) / TILE_KEYS) : 0;
    const int warpgroups =
        (int)((uint32_t)(left + T::WARPGROUP_QUERIES - 1) / T::WARPGROUP_QUERIES);
    tile_cost = TILE_COSTS >> 4 * warpgroups & 15;
    cost = queries ? GROUP_COST + tiles * tile_cost : 0;
  }

  /* How many of its tiles start under that much of its cost. */
  __device__ __forceinline__ int tiles_under(int amount) const {
    return min((int)((uint32_t)max(amount - GROUP_COST + tile_cost - 1, 0) / tile_cost), tiles);
  }
  /* Of its packed rows, in tiles. */
  __device__ __forceinline__ int size() const { return queries * tiles; }
};

/* Called by the consumers. */
template <class T> FM_DEVICE void total_chunks(const arguments &args) {
#pragma unroll 1
  for (int chunk = fm_uniform(fm_warp_index()); chunk < args.chunks;
       chunk += CONSUMERS / FM_WARP_SIZE) {
    const planned_query<T> own(args, chunk);
    T::shared().chunk_totals[chunk] = {fm_warp_sum(own.cost), fm_warp_sum(own.size())};
  }
}

/* The cost and the size of the first `chunks`. */
template <class T> FM_DEVICE int2 sum_chunks(int chunks) {
  int2 sum = {};
#pragma unroll 1
  for (int chunk = fm_lane(); chunk < chunks; chunk += FM_WARP_SIZE)
    sum = {sum.x + T::shared().chunk_totals[chunk].x, sum.y + T::shared().chunk_totals[chunk].y};
  return {fm_warp_sum(sum.x), fm_warp_sum(sum.y)};
}

/* The chunk whose costs span `position`, which is under the total. */
template <class T> FM_DEVICE int chunk_at(int position, int chunks) {
#pragma unroll 1
  for (int first = 0;; first += FM_WARP_SIZE) {
    const int chunk = first + fm_lane();
    const int through = fm_warp_scan(chunk < chunks ? T::shared().chunk_totals[chunk].x : 0);
    if (const int before = fm_warp_count(through <= position); before < FM_WARP_SIZE)
      return first + before;
    position -= fm_shuffle(through, FM_WARP_SIZE - 1);
  }
}

/* The keys of a group that fall to the CTA. */
struct stretch {
  int first_key, end_key, sequence;
};

/* A stretch, and the chunk that its group is in. */
template <class T> struct planned_stretch : stretch {
  const planned_query<T> &own;
  int first_query; /* the chunk's */
  int head;
  int2 before; /* at a head, the cost and the size of all earlier groups */
};

/* A warp's walk through the CTA's share. A single chunk needs no total_chunks. */
template <class T> struct planner {
  int uses_lists = 0;
  int share = 0, position = -1, end = 0;

  /* Finds the next stretch, calls on_found(a planned_stretch), and returns whether there is one. */
  template <class OnFound>
  __device__ __forceinline__ bool next(const arguments &args, stretch &found, OnFound on_found) {
#pragma unroll 1
    while (position < end) {
      int chunk = 0;
      int2 before = {};
      if (__builtin_expect(args.chunks > 1, false)) {
        if (position < 0)
          divide(args, sum_chunks<T>(args.chunks));
        if (position >= end)
          break;
        chunk = chunk_at<T>(position, args.chunks);
        before = sum_chunks<T>(chunk);
      }
      const planned_query<T> own(args, chunk);
      before = {before.x + fm_warp_scan(own.cost) - own.cost,
                before.y + fm_warp_scan(own.size()) - own.size()};
      if (position < 0)
        divide(args, {fm_warp_sum(own.cost), fm_warp_sum(own.size())});

      /* A tile goes to the CTA in whose share it starts. */
      const int first_tile = own.tiles_under(position - before.x);
      const int end_tile = own.tiles_under(end - before.x);
      const uint32_t heads = fm_ballot(first_tile < end_tile);
      const int head = heads ? __ffs((int)heads) - 1 : FM_WARP_SIZE - 1;
      /* Into a uniform register, as the producers have few others. */
      const auto at_head = [&](int value) { return fm_uniform(fm_lane() == head ? value : 0); };
      position = max(position, at_head(before.x + own.cost));
      if (!heads)
        continue;
      found = {at_head(own.first_key + first_tile * TILE_KEYS),
               at_head(min(own.first_key + end_tile * TILE_KEYS, own.end_key)),
               at_head(own.sequence)};
      on_found(planned_stretch<T>{found, own, chunk * args.chunk_queries, head, before});
      return true;
    }
    return false;
  }

private:
  __device__ __forceinline__ void divide(const arguments &args, int2 totals) {
    uses_lists = totals.y > args.room_tiles;
    const fm_divisor32 ctas = uses_lists ? args.list_ctas : args.ctas;
    share =
        max(ctas.quotient(totals.x + ctas.value - 1), uses_lists ? LEAST_LIST_SHARE : LEAST_SHARE);
    position = (int)blockIdx.x < ctas.value ? (int)blockIdx.x * share : totals.x;
    end = min(position + share, totals.x);
  }
};

/* A warp describes the stretch to the consumers, and its group's first to the selection. Returns
 * the lane's query, or -1 if that is not in the group. */
template <class T>
FM_DEVICE int describe(const arguments &args, const planner<T> &plan,
                       const planned_stretch<T> &found, typename T::segment &to) {
  const fm_scorer_job &job = args.job;
  const planned_query<T> &own = found.own;
  const int row = (fm_lane() - found.head) & (FM_WARP_SIZE - 1);
  const int query = found.first_query + found.head + row;
  const int queries = fm_shuffle(own.queries, found.head);
  const int tiles = fm_shuffle(own.tiles, found.head);
  const int hull_start = T::READS_PAGES ? 0 : fm_shuffle(own.first_key, found.head);
  const int packed =
      (fm_shuffle(found.before.y, found.head) + row * tiles) * TILE_KEYS - hull_start;
  const bool reports = job.is_packed && found.first_key == hull_start && row < queries;
  if (reports)
    job.offsets[query] = plan.uses_lists ? -1 : packed + own.range.start;
  void *start = job.rows + (job.is_packed ? packed : (uint32_t)query * job.pitch) -
                (job.is_relative ? own.range.start : 0);
  if (__builtin_expect(plan.uses_lists, false)) { /* one for each query in each CTA of the group */
    const uint32_t origin = found.before.x + GROUP_COST;
    const uint32_t last = fm_shuffle(origin + (own.tiles - 1) * own.tile_cost, found.head);
    const uint32_t bound = row == 0 ? origin : last; /* one division serves both */
    const int first_cta = fm_shuffle((int)(bound / plan.share), found.head);
    const int splits = fm_shuffle((int)(bound / plan.share), found.head ^ 1) - first_cta + 1;
    const int first = query + min(job.queries, T::QUERIES) * first_cta + row * (splits - 1);
    const int list = first + (int)blockIdx.x - first_cta;
    if (reports)
      job.directory.spans[query] = {first, splits};
    if (row == 0) {
      to.first_list = list;
      to.splits = splits;
    }
    start = job.entries + (int64_t)list * job.capacity;
  }
  const int first_key = max(own.range.start, found.first_key);
  const int keys = row < queries ? max(min(own.range.end, found.end_key) - first_key, 0) : 0;
  if (row < T::QUERIES)
    to.rows[row] = {start, first_key, (uint32_t)keys};
  if (T::KEEPS_MAXIMA && row < T::QUERIES)
    to.maxima[row] =
        job.maxima.data + (uint32_t)query * job.maxima.pitch - (own.range.start >> BLOCK_BITS);
  if (row == 0) {
    to.first_query = job.first_query + query;
    to.queries = queries;
    to.first_key = found.first_key;
    to.end_key = found.end_key;
    to.sequence = found.sequence;
    to.slot_bits = T::STAGE_TILES == 1 ? 2 : min((uint32_t)(queries - 1) / T::WARPGROUP_QUERIES, 2);
    to.uses_lists = plan.uses_lists;
  }
  return row < queries ? job.first_query + query : -1;
}

} // namespace fm_indexer_sm90

#endif
