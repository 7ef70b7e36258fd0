/* Sparse attention's split-KV combine. A lane has 16 bytes of one head's row, and when partials are
 * many, SHARERS lanes divide them. Bound by the latency of L2. */
#include "attention/sparse/epilogue.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int LANE_BYTES = 16;

template <bool SPARE_CTAS>
FM_DEVICE fm_spanning_query span_of(const fm_sparse_problem &p, const fm_split_kv &split,
                                    int query) {
  if (!split.even_ctas)
    return split.spanning[query];
  const int busy = SPARE_CTAS ? (fm_query_steps(p, query) + FM_CHAIN_STEPS - 1) / FM_CHAIN_STEPS
                              : split.even_ctas;
  return {query, {query * split.even_ctas, query * split.even_ctas + busy - 1}};
}

/* A lane's columns of every partial in its CTA's tile of heads, read BATCH partials at a time. */
template <fm_dtype TYPE, int SHARERS, int BATCH> struct lane_combiner {
  static constexpr int COLUMNS = LANE_BYTES / (TYPE == FM_F32 ? 4 : 2);
  static constexpr int SPAN = FM_WARP_SIZE / SHARERS;
  static_assert(SPAN * LANE_BYTES % FM_LINE_BYTES == 0);
  using combiner = fm_combiner<TYPE, COLUMNS, FM_BASE_2>;
  using codes = typename combiner::codes;

  const fm_split_kv &split;
  const uint32_t block; /* of those that share a tile */
  const uint32_t number =
      (block * (THREADS / FM_WARP_SIZE) + fm_warp_index()) * SPAN + fm_lane() % SPAN;
  const int own_head = (int)(number * COLUMNS / (uint32_t)split.partials.stride[1]);
  const int column = (int)(number * COLUMNS % (uint32_t)split.partials.stride[1]);

  __device__ __forceinline__ codes *codes_of(uint32_t partial) const {
    return (codes *)split.partials.data +
           (partial * ((uint32_t)split.partials.stride[0] / COLUMNS) + number);
  }

  /* Drops the partials from L2 without a write-back. The lanes of a cache line take them in
   * turn. */
  __device__ __forceinline__ void discard(fm_cta_span span) const {
    constexpr int LINE_LANES = FM_LINE_BYTES / LANE_BYTES;
    const int in_line = fm_lane() % LINE_LANES;
    fm_warp_sync();
#pragma unroll 1
    for (int cta = span.first + fm_lane() / SPAN * LINE_LANES + in_line; cta <= span.last;
         cta += SHARERS * LINE_LANES)
      fm_discard_line(codes_of(split.partial(cta, (int)blockIdx.y, cta == span.first)) - in_line);
  }

  /* A dry run reads no partials and writes nothing. */
  __device__ __forceinline__ void run(const fm_sparse_problem &p, fm_spanning_query span,
                                      bool is_dry_run) const {
    combiner combined;
    combined.template add<BATCH>(
        span.ctas, fm_lane() / SPAN, SHARERS, !is_dry_run, [&](int cta, bool begins) {
          const uint32_t at = split.partial(cta, (int)blockIdx.y, begins);
          return typename combiner::partial{split.stats[at * split.tile_heads + own_head],
                                            *codes_of(at)};
        });
#pragma unroll
    for (int mask = SPAN; mask < FM_WARP_SIZE; mask *= 2)
      combined.add_lane_xor(mask);

    const int head = (int)blockIdx.y * split.tile_heads + own_head;
    const bool stores =
        !is_dry_run && fm_lane() < SPAN && head < fm_query_heads(p, split, span.query);
    combined.scale(fm_sparse_finalize(p, span.query, min(head, p.heads - 1), combined.stats(),
                                      stores && column == 0));
    fm_narrow<FM_BF16>(combined.acc)
        .store((uint16_t *)fm_at(&p.out, span.query, head) + column,
               stores ? p.value_dim - column : 0);
    if (!is_dry_run)
      discard(span.ctas);
  }
};

/* Fetching the instructions takes as long as running them. So when PDL can start this kernel on
 * idle SMs beside the attention, a dry run first warms the instruction cache. */
template <fm_dtype TYPE, int SHARERS, int BATCH, bool SPARE_CTAS>
__global__ __launch_bounds__(THREADS, BATCH > 4 ? 4 : 8) void combine_splits(
    const __grid_constant__ fm_sparse_problem p, const __grid_constant__ fm_split_kv split,
    const bool has_time) {
  const lane_combiner<TYPE, SHARERS, BATCH> combiner = {split, blockIdx.x};
#pragma unroll 1
  for (int dry_runs = has_time; dry_runs >= 0; dry_runs--) {
    fm_spanning_query span = {0, {0, 1}};
    if (!dry_runs) {
      fm_grid_dependency_sync();
      span = span_of<SPARE_CTAS>(p, split, (int)blockIdx.z);
    }
    if (span.ctas.first != span.ctas.last)
      combiner.run(p, span, dry_runs);
  }
}

struct choice {
  fm_sparse_way ways[2];
  const int32_t *chosen;
};

/* Persistent, since the two ways' grids differ. Both have one tile of heads and bf16 partials. */
__global__ __launch_bounds__(THREADS, 8) void combine_chosen(const __grid_constant__ choice given) {
  fm_grid_dependency_sync();
  const auto &[p, split] = given.ways[*given.chosen];
  const uint32_t blocks = (uint32_t)split.partials.stride[0] * 2 / (LANE_BYTES * THREADS);
  const uint32_t items = blocks * min(p.queries, split.ctas);
#pragma unroll 1
  for (uint32_t item = blockIdx.x; item < items; item += gridDim.x) {
    const fm_spanning_query span = span_of<false>(p, split, (int)(item / blocks));
    if (span.ctas.first != span.ctas.last)
      lane_combiner<FM_BF16, 1, 4>{split, item % blocks}.run(p, span, false);
  }
}

template <fm_dtype TYPE, int SHARERS, int BATCH, bool SPARE_CTAS = false>
fm_status launch(const fm_sparse_problem &p, const fm_split_kv &split, const fm_exec *exec) {
  const int64_t lanes =
      split.partials.stride[0] * split.partials.element_size / LANE_BYTES * SHARERS;
  const dim3 blocks((unsigned)fm_ceil_div(lanes, THREADS), split.grid(p).y,
                    (unsigned)fm_min(p.queries, split.ctas));
  const bool has_time = 2 * split.ctas * (int)blocks.y <= exec->num_sms;
  return fm_launch(combine_splits<TYPE, SHARERS, BATCH, SPARE_CTAS>, {blocks, THREADS, 0, true},
                   exec, p, split, has_time);
}

} // namespace

fm_status fm_combine_splits(const fm_sparse_problem &p, const fm_split_kv &split,
                            const fm_exec *exec) {
  if (!split.splits_kv)
    return FM_OK;
  const int64_t partials = split.ctas / p.queries; /* of a typical query */
  if (split.has_spare_ctas)
    return split.partials.dtype == FM_F32 ? launch<FM_F32, 1, 4, true>(p, split, exec)
                                          : launch<FM_BF16, 1, 4, true>(p, split, exec);
  if (split.partials.dtype == FM_F32)
    return launch<FM_F32, 1, 4>(p, split, exec);
  /* Sharing a row among more lanes pays only while they make one wave. */
  const int64_t shared_ctas =
      (int64_t)p.queries * p.heads * p.value_dim * 2 * 4 / (LANE_BYTES * THREADS);
  return partials > 8 && shared_ctas <= partials / 2 * exec->num_sms
             ? launch<FM_BF16, 4, 8>(p, split, exec)
         : partials > 4 ? launch<FM_BF16, 1, 8>(p, split, exec)
         : partials > 2 ? launch<FM_BF16, 1, 4>(p, split, exec)
                        : launch<FM_BF16, 1, 2>(p, split, exec);
}

fm_status fm_combine_chosen_splits(const fm_sparse_way &first, const fm_sparse_way &second,
                                   const int32_t *chosen, const fm_exec *exec) {
  if (!first.split.splits_kv && !second.split.splits_kv)
    return FM_OK;
  return fm_launch(combine_chosen, {8 * exec->num_sms, THREADS, 0, true}, exec,
                   choice{{first, second}, chosen});
}
