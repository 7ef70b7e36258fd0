/* The indexer's scores on Hopper, from flat keys or FP8 pages. In a persistent CTA, four producer
 * warps each fill one stage of a TMA pipeline of keys, which are the M side of wgmma, 64 at a time.
 * Four consumer warpgroups each have 128 heads of their own queries in shared memory as the N side,
 * and run their epilogues (ReLU and weighted sum) while the others multiply; with few queries they
 * divide the keys instead. Heads are ordered so that a lane's 32 columns are 32 heads of one query,
 * which leaves little or nothing to reduce across lanes. Bound by memory bandwidth in decode, and
 * in prefill by the tensor cores and by power.
 *
 * If a top-k's scores do not fit in the workspace, a CTA first scores a sample of its keys and
 * guesses thresholds that pass a little more than topk into lists. A guess that proves too high
 * costs a second pass over the keys, never a wrong result. */
#include "indexer/sm90/consumer.cuh"
#include "indexer/sm90/producer.cuh"

namespace {

using namespace fm_indexer_sm90;

constexpr int PRODUCER_REGISTERS = 32, CONSUMER_REGISTERS = 112;

/* The consumer warps of the grid set the scores outside the ranges to -inf. */
template <class T> FM_DEVICE void fill_outside(const arguments &args) {
  const int warps = (int)gridDim.x * (CONSUMERS / FM_WARP_SIZE);
  const int splits = max(warps / args.job.queries, 1);
#pragma unroll 1
  for (int i = fm_uniform(fm_warp_index()) * (int)gridDim.x + (int)blockIdx.x;
       i < args.job.queries * splits; i += warps) {
    const fm_range range = range_of<T>(args.job, i / splits);
    const int length = range.end - range.start;
    float *row = (float *)args.job.rows + i / splits * args.job.pitch;
    for (int key = i % splits * FM_WARP_SIZE + fm_lane(); key < args.keys - length;
         key += splits * FM_WARP_SIZE)
      row[key < range.start ? key : key + length] = -INFINITY;
  }
}

/* In a prefill they are too many for the top-k's CTAs, so a consumer warp takes each. */
template <class T> FM_DEVICE void select_unscored(const arguments &args) {
  constexpr int BATCH = 8; /* so that the look-ups overlap */
  const fm_scorer_job &job = args.job;
  const fm_table_reader &table = job.table;
#pragma unroll 1
  for (int query = fm_uniform(fm_warp_index()) * (int)gridDim.x + (int)blockIdx.x;
       query < job.queries; query += (int)gridDim.x * (CONSUMERS / FM_WARP_SIZE)) {
    const int sequence = T::READS_PAGES
                             ? job.sequences.settle(job.sequences.request(
                                   query, table.sequence_queries.quotient(job.first_query + query)))
                             : 0;
    const fm_range range = range_of<T>(job, query);
    const int length =
        T::READS_PAGES && !table.has_sequence(sequence) ? 0 : range.end - range.start;
    if (length > job.unscored)
      continue;
    int32_t *to = job.indices.data + query * job.indices.pitch;
    int count = 0;
#pragma unroll 1
    for (int first = fm_lane(); T::READS_PAGES && first - fm_lane() < length;
         first += BATCH * FM_WARP_SIZE) {
      fm_pending_index pages[BATCH];
#pragma unroll
      for (int i = 0, key = first; i < BATCH; i++, key += FM_WARP_SIZE)
        pages[i] = table.request(sequence, key, key < length);
#pragma unroll
      for (int i = 0, key = first; i < BATCH; i++, key += FM_WARP_SIZE) {
        const uint32_t present = fm_ballot(table.exists(pages[i]));
        if (table.exists(pages[i]))
          to[count + __popc(present & ((1u << fm_lane()) - 1))] =
              job.indices.slots
                  ? pages[i].low * table.page_size.value + table.page_size.remainder(key)
                  : key;
        count += __popc(present);
      }
    }
    const int origin = job.indices.relative ? 0 : range.start;
#pragma unroll 4
    for (int i = count + fm_lane(); i < job.unscored; i += FM_WARP_SIZE)
      to[i] = !T::READS_PAGES && i < length ? origin + i : -1;
  }
}

template <class T> FM_DEVICE void count_blocks(const fm_scorer_job &job) {
#pragma unroll 1
  for (int query = (int)(blockIdx.x * CONSUMERS + threadIdx.x); query < job.queries;
       query += (int)gridDim.x * CONSUMERS) {
    const fm_range range = range_of<T>(job, query);
    job.maxima.counts[query] = (range.end - range.start - 1) >> BLOCK_BITS;
  }
}

template <class T> FM_DEVICE void set_up(const arguments &args) {
  auto &shared = T::shared();
  const int warp = fm_uniform(fm_warp_index());
  if (warp <= STAGES && fm_elect_one()) {
    shared.full[warp].init(1 + FM_WARP_SIZE);
    shared.empty[warp].init(CONSUMERS);
    if (warp == 2)
      shared.between_passes.init(THREADS);
    if (warp < 2) {
      shared.planned[warp].init(FM_WARP_SIZE);
      shared.scored[warp].init(CONSUMERS);
    }
    fm_fence_barrier_init();
  }
  if (warp == STAGES + 1)
    fm_prefetch_tma_desc(args.k_desc);
  if (!T::READS_PAGES && !args.k_scale.data)
    for (int i = 0; i < STAGES; i++)
      if (threadIdx.x < T::STAGE_KEYS)
        shared.k_scales[i * T::STAGE_KEYS + threadIdx.x] = 1.0f;
}

template <class T>
__global__ __launch_bounds__(THREADS, 1) void score(const __grid_constant__ arguments args) {
  const bool produces = fm_warpgroup_index() == WARPGROUPS;
  if (!produces)
    set_up<T>(args);
  else if (const int query = fm_lane() * (FM_LINE_BYTES / (int)sizeof(int32_t));
           args.job.ends.data && query < args.job.queries) /* L2 is coherent */
    fm_prefetch(args.job.ends.data + query * args.job.ends.pitch);
  /* In this order, so that the top-k may read the lengths before it waits. */
  fm_grid_dependency_wait();
  fm_launch_dependents();
  if (__builtin_expect(produces, true)) {
    fm_reg_dealloc<PRODUCER_REGISTERS>();
    produce<T>(args);
  } else {
    if (args.chunks > 1)
      total_chunks<T>(args);
    sync_roles();
    const fm_table_reader &table = args.job.table;
    fm_prefetch_blindly(args, T::ROW_BYTES, args.job.first_query, args.job.queries,
                        table.page_size.value, [&](int sequence, int key) {
                          return T::READS_PAGES && table.has_sequence(sequence)
                                     ? table.entry(sequence, key)
                                     : nullptr;
                        });
    if (!T::READS_PAGES && __builtin_expect(args.job.fills_outside, false))
      fill_outside<T>(args);
    if (__builtin_expect(args.job.indices.data != nullptr, false))
      select_unscored<T>(args);
    if (T::KEEPS_MAXIMA)
      count_blocks<T>(args.job);
    fm_reg_alloc<CONSUMER_REGISTERS>();
    consume<T>(args);
  }
}

template <class T>
fm_status launch(const fm_indexer_problem &p, const fm_scorer_job &job, const fm_exec *exec) {
  const fm_key_cache &cache = job.cache;
  constexpr bool reads_pages = T::READS_PAGES;
  const int run = reads_pages && !job.sequences.data ? job.table.sequence_queries.value : 1;
  arguments args = {};
  args.job = job;
  args.ctas = fm_divisor32::of(exec->num_sms);
  args.list_ctas = fm_divisor32::of((int32_t)fm_max(job.list_ctas, 1));
  /* A chunk ends where a sequence does, if it can. */
  args.chunk_queries = FM_WARP_SIZE - (run <= T::QUERIES ? FM_WARP_SIZE % run : 0);
  args.chunks = (int32_t)fm_ceil_div(job.queries, args.chunk_queries);
  args.box_bits = __builtin_ctz(TILE_KEYS | (reads_pages ? cache.page_size : 0));
  args.room_tiles = job.is_packed ? job.room / TILE_KEYS : INT32_MAX;
  args.keys = p.keys;
  args.heads = p.heads;
  args.topk = fm_indexer_max_selected(&p);
  args.reads_keys_once = p.queries <= T::QUERIES * (int64_t)(reads_pages ? job.table.sequences : 1);
  args.q = p.q;
  args.weights = p.weights;
  args.q_scale = p.q_scale;
  args.k_scale = p.k_scale;
  args.k = p.k;
  const fm_tma_dim axes[] = {{T::ROW_BYTES, 1, T::WIDTH},
                             {reads_pages ? cache.page_size : p.keys,
                              reads_pages ? T::ROW_BYTES : p.k.stride[0] * p.k.element_size,
                              1 << args.box_bits},
                             {reads_pages ? cache.pages : 1, cache.page_bytes, 1}};
  if (axes[1].size > 0 && axes[2].size > 0)
    FM_TRY(
        fm_make_tma_desc(reads_pages ? cache.data : p.k.data, FM_COUNT(axes), axes, &args.k_desc));
  return fm_launch(score<T>,
                   {dim3(exec->num_sms), THREADS, sizeof(typename T::shared_layout), true}, exec,
                   args);
}

using launcher = decltype(&fm_launch_scorer);

template <fm_dtype TYPE, int DIM, bool READS_PAGES = false> launcher launcher_by_heads(int heads) {
  return lanes_for(heads) == 1   ? launch<tiling<TYPE, DIM, 1, READS_PAGES>>
         : lanes_for(heads) == 2 ? launch<tiling<TYPE, DIM, 2, READS_PAGES>>
                                 : launch<tiling<TYPE, DIM, 4, READS_PAGES>>;
}

template <fm_dtype TYPE> launcher launcher_by_dim(const fm_indexer_problem &p) {
  if (p.dim == 32)
    return launcher_by_heads<TYPE, 32>(p.heads);
  if (p.dim == 64)
    return launcher_by_heads<TYPE, 64>(p.heads);
  return launcher_by_heads<TYPE, 128>(p.heads);
}

} // namespace

int32_t fm_scorer_max_queries(const fm_indexer_problem &p) {
  constexpr int64_t LEAST_CHUNK = 22; /* of sequences with 11 queries */
  const int64_t most_cost = GROUP_COST + (p.keys / TILE_KEYS + 2) * FULL_TILE_COST;
  return (int32_t)fm_clamp(FM_MAX_ROWS / most_cost, 1, MAX_CHUNKS * LEAST_CHUNK);
}

int32_t fm_scorer_group_queries(const fm_indexer_problem &p) {
  return WARPGROUPS * COLUMNS / LANE_HEADS / lanes_for(p.heads);
}

const char *fm_scorer_cannot_implement(const fm_indexer_problem &p) {
  if (p.dim != 32 && p.dim != 64 && p.dim != 128)
    return "D of 32, 64 or 128";
  if (p.heads > 4 * LANE_HEADS)
    return "H of at most 128";
  return fm_rows_aligned(&p.q, 2, 16) ? nullptr : "the rows of q aligned to 16 bytes";
}

bool fm_scorer_can_read(const fm_key_cache &cache) {
  return cache.format == FM_KEYS_FP8 && cache.key_bytes == 128 &&
         cache.page_size % WARP_KEYS == 0 &&
         fm_tma_can_address({cache.data, {cache.page_bytes}, FM_U8, 1});
}

bool fm_scorer_can_keep_maxima(const fm_indexer_problem &p) {
  return p.q.dtype == FM_E4M3 && p.dim == 128 && lanes_for(p.heads) == 1;
}

fm_status fm_launch_scorer(const fm_indexer_problem &p, const fm_scorer_job &job,
                           const fm_exec *exec) {
  if (job.maxima.data)
    return job.table.is_given ? launch<tiling<FM_E4M3, 128, 1, true, true>>(p, job, exec)
                              : launch<tiling<FM_E4M3, 128, 1, false, true>>(p, job, exec);
  if (job.table.is_given)
    return launcher_by_heads<FM_E4M3, 128, true>(p.heads)(p, job, exec);
  return (p.q.dtype == FM_E4M3 ? launcher_by_dim<FM_E4M3>(p) : launcher_by_dim<FM_BF16>(p))(p, job,
                                                                                            exec);
}
