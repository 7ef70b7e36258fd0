/* Merging the parts that split attention leaves. A lane has 16 bytes of one head's row, and when
 * parts are many, SHARERS lanes divide them. Bound by the latency of L2. */
#include "attention/softmax.cuh"
#include "gpu/lane.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int LANE_BYTES = 16;

template <bool SPARE_CTAS>
FM_DEVICE fm_spanning_query own_span(const fm_sparse_problem &p, const fm_split_kv &split) {
  const int query = (int)blockIdx.z;
  if (!split.even_ctas)
    return split.spanning[query];
  const int busy = SPARE_CTAS ? (fm_query_steps(p, query) + FM_CHAIN_STEPS - 1) / FM_CHAIN_STEPS
                              : split.even_ctas;
  return {query, query * split.even_ctas, query * split.even_ctas + busy - 1};
}

template <int COLUMNS> struct running_sum {
  fm_online_softmax softmax;
  fm_lane_floats<COLUMNS> sum = {};

  __device__ __forceinline__ void advance(float peak) {
    const float kept = softmax.advance(peak);
#pragma unroll
    for (float &value : sum.at)
      value *= kept;
  }

  __device__ __forceinline__ void add(fm_row_stats row, const fm_lane_floats<COLUMNS> &part) {
    const float weight = fm_exp2(row.shift - softmax.shift());
    softmax.lane_total += weight * row.total;
#pragma unroll
    for (int i = 0; i < COLUMNS; i++)
      sum.at[i] += weight * part.at[i];
  }

  __device__ __forceinline__ void add_lane_xor(int mask) {
    advance(fm_shuffle_xor(softmax.largest, mask));
    softmax.lane_total += fm_shuffle_xor(softmax.lane_total, mask);
#pragma unroll
    for (float &value : sum.at)
      value += fm_shuffle_xor(value, mask);
  }
};

/* A lane's columns of every part in its block's tile of heads. It reads BATCH parts at a time. */
template <fm_dtype TYPE, int SHARERS, int BATCH> struct lane_merger {
  static constexpr int COLUMNS = LANE_BYTES / (TYPE == FM_F32 ? 4 : 2);
  static constexpr int SPAN = FM_WARP_SIZE / SHARERS;
  static_assert(SPAN * LANE_BYTES % FM_LINE_BYTES == 0);
  using codes = fm_lane_codes<TYPE, COLUMNS>;

  const fm_split_kv &split;
  const uint32_t number =
      (blockIdx.x * (THREADS / FM_WARP_SIZE) + fm_warp_index()) * SPAN + fm_lane() % SPAN;
  const int own_head = (int)(number * COLUMNS / (uint32_t)split.parts.stride[1]);
  const int column = (int)(number * COLUMNS % (uint32_t)split.parts.stride[1]);

  /* Past the last part it is that one again, which spares the loads a branch. */
  __device__ __forceinline__ uint32_t part_at(fm_spanning_query span, int cta) const {
    return split.part(min(cta, span.last_cta), (int)blockIdx.y, cta == span.first_cta);
  }

  __device__ __forceinline__ codes *codes_of(uint32_t part) const {
    return (codes *)split.parts.data +
           (part * ((uint32_t)split.parts.stride[0] / COLUMNS) + number);
  }

  __device__ __forceinline__ void add_batch(running_sum<COLUMNS> &merged, fm_spanning_query span,
                                            int first, bool reads) const {
    first += fm_lane() / SPAN;
    fm_row_stats stats[BATCH] = {};
    codes values[BATCH] = {};
    if (reads)
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const uint32_t part = part_at(span, first + i * SHARERS);
        stats[i] = split.stats[part * split.tile_heads + own_head];
        values[i] = *codes_of(part);
      }
    fm_warp_sync();
    float peak = -INFINITY;
#pragma unroll
    for (const fm_row_stats &row : stats)
      peak = fmaxf(peak, row.peak);
    merged.advance(peak);
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i * SHARERS <= span.last_cta)
        merged.add(stats[i], values[i].widen());
  }

  /* The lanes of a line take its parts in turn. */
  __device__ __forceinline__ void discard(fm_spanning_query span) const {
    constexpr int LINE_LANES = FM_LINE_BYTES / LANE_BYTES;
    const int in_line = fm_lane() % LINE_LANES;
    fm_warp_sync();
#pragma unroll 1
    for (int cta = span.first_cta + fm_lane() / SPAN * LINE_LANES + in_line; cta <= span.last_cta;
         cta += SHARERS * LINE_LANES)
      fm_discard_line(codes_of(part_at(span, cta)) - in_line);
  }

  /* A rehearsal reads no parts and writes nothing. */
  __device__ __forceinline__ void run(const fm_sparse_problem &p, fm_spanning_query span,
                                      bool rehearses) const {
    running_sum<COLUMNS> merged;
#pragma unroll 1
    for (int first = span.first_cta; first <= span.last_cta; first += SHARERS * BATCH)
      add_batch(merged, span, first, !rehearses);
#pragma unroll
    for (int mask = SPAN; mask < FM_WARP_SIZE; mask *= 2)
      merged.add_lane_xor(mask);

    const int head = (int)blockIdx.y * split.tile_heads + own_head;
    const bool stores = !rehearses && fm_lane() < SPAN && head < p.heads;
    const fm_online_softmax &softmax = merged.softmax;
    const float factor = softmax.conclude(p, span.query, min(head, p.heads - 1),
                                          {softmax.largest, softmax.largest, softmax.lane_total},
                                          stores && column == 0);
#pragma unroll
    for (float &value : merged.sum.at)
      value *= factor;
    merged.sum.to_bf16().store((uint16_t *)fm_at(&p.out, span.query, head) + column,
                               stores ? p.value_dim - column : 0);
    if (!rehearses)
      discard(span);
  }
};

/* Fetching the code takes as long as running it. So a kernel that can start beside the attention,
 * on idle SMs, first runs through it on nothing. */
template <fm_dtype TYPE, int SHARERS, int BATCH, bool SPARE_CTAS>
__global__ __launch_bounds__(THREADS, BATCH > 4 ? 4 : 8) void merge(
    const __grid_constant__ fm_sparse_problem p, const __grid_constant__ fm_split_kv split,
    const bool has_time) {
  const lane_merger<TYPE, SHARERS, BATCH> merger = {split};
#pragma unroll 1
  for (int rehearsals = has_time; rehearsals >= 0; rehearsals--) {
    fm_spanning_query span = {0, 0, 1};
    if (!rehearsals) {
      fm_grid_dependency_sync();
      span = own_span<SPARE_CTAS>(p, split);
    }
    if (span.first_cta != span.last_cta)
      merger.run(p, span, rehearsals);
  }
}

template <fm_dtype TYPE, int SHARERS, int BATCH, bool SPARE_CTAS = false>
fm_status launch(const fm_sparse_problem &p, const fm_split_kv &split, const fm_exec *exec) {
  const int64_t lanes = split.parts.stride[0] * split.parts.element_size / LANE_BYTES * SHARERS;
  const dim3 blocks((unsigned)fm_ceil_div(lanes, THREADS), split.grid(p).y,
                    (unsigned)fm_min(p.queries, split.ctas));
  const bool has_time = 2 * split.ctas * (int)blocks.y <= exec->num_sms;
  return fm_launch(merge<TYPE, SHARERS, BATCH, SPARE_CTAS>, {blocks, THREADS, 0, true}, exec, p,
                   split, has_time);
}

} // namespace

fm_status fm_combine_splits(const fm_sparse_problem &p, const fm_split_kv &split,
                            const fm_exec *exec) {
  if (!split.cuts_queries)
    return FM_OK;
  const int64_t parts = split.ctas / p.queries; /* of a typical query */
  if (split.has_spare_ctas)
    return split.parts.dtype == FM_F32 ? launch<FM_F32, 1, 4, true>(p, split, exec)
                                       : launch<FM_BF16, 1, 4, true>(p, split, exec);
  if (split.parts.dtype == FM_F32)
    return launch<FM_F32, 1, 4>(p, split, exec);
  return parts > 8   ? launch<FM_BF16, 4, 8>(p, split, exec)
         : parts > 4 ? launch<FM_BF16, 1, 8>(p, split, exec)
         : parts > 2 ? launch<FM_BF16, 1, 4>(p, split, exec)
                     : launch<FM_BF16, 1, 2>(p, split, exec);
}
