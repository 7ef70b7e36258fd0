/* Merging the parts that split attention leaves. A lane has 16 bytes of one head's row, and when
 * parts are many, SHARERS lanes divide them. Bound by the latency of L2. */
#include "attention/softmax.cuh"
#include "gpu/launch.cuh"
#include "quant/lane.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int LANE_BYTES = 16;

FM_DEVICE fm_spanning_query own_span(const fm_split &split) {
  const int query = (int)blockIdx.z;
  if (!split.even_workers)
    return split.spanning[query];
  return {query, query * split.even_workers, (query + 1) * split.even_workers - 1};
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
    const float weight = fm_exp2(row.shift - softmax.shift()) * row.total;
    softmax.lane_total += weight;
#pragma unroll
    for (int i = 0; i < COLUMNS; i++)
      sum.at[i] += weight * part.at[i];
  }

  __device__ __forceinline__ void add_lane_xor(int mask) {
    advance(fm_from_lane_xor(softmax.largest, mask));
    softmax.lane_total += fm_from_lane_xor(softmax.lane_total, mask);
#pragma unroll
    for (float &value : sum.at)
      value += fm_from_lane_xor(value, mask);
  }
};

/* A lane reads BATCH parts at a time. */
template <fm_dtype TYPE, int SHARERS, int BATCH>
__global__ __launch_bounds__(THREADS) void merge(const fm_sparse_problem p, const fm_split split) {
  constexpr int COLUMNS = LANE_BYTES / (TYPE == FM_F32 ? 4 : 2);
  constexpr int SPAN = FM_WAVE / SHARERS;
  static_assert(SPAN * LANE_BYTES % FM_LINE_BYTES == 0);
  const int wave = (int)blockIdx.x * (THREADS / FM_WAVE) + fm_wave_index();
  const uint32_t offset = (wave * SPAN + fm_lane() % SPAN) * COLUMNS;
  const int own_head = (int)(offset / (uint32_t)split.parts.stride[1]);
  const int column = (int)(offset % (uint32_t)split.parts.stride[1]);
  const int head = (int)blockIdx.y * split.tile_heads + own_head;
  const bool exists = own_head < split.tile_heads && head < p.heads && column < p.value_dim;
  fm_await_predecessor();
  const fm_spanning_query span = own_span(split);
  if (span.first_worker == span.last_worker)
    return;

  running_sum<COLUMNS> merged;
  for (int first = span.first_worker; first <= span.last_worker; first += SHARERS * BATCH) {
    fm_row_stats stats[BATCH];
    fm_lane_codes<TYPE, COLUMNS> codes[BATCH] = {};
    void *from[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int worker = first + i * SHARERS + fm_lane() / SPAN;
      const int part = split.part(worker, (int)blockIdx.y, worker == span.first_worker);
      stats[i] = {-INFINITY, -INFINITY, 0};
      if (exists && worker <= span.last_worker) {
        from[i] = (char *)split.parts.data +
                  (part * (uint32_t)split.parts.stride[0] + offset) * (LANE_BYTES / COLUMNS);
        stats[i] = split.stats[part * split.tile_heads + own_head];
        codes[i] = codes->template load<true>(from[i], 0, COLUMNS);
      }
    }
    float peak = -INFINITY;
#pragma unroll
    for (const fm_row_stats &row : stats)
      peak = fmaxf(peak, row.peak);
    merged.advance(peak);
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      merged.add(stats[i], codes[i].widen());
    fm_wave_sync();
#pragma unroll
    for (void *line : from)
      if (line && fm_lane() % (FM_LINE_BYTES / LANE_BYTES) == 0)
        fm_discard_line(line);
  }
#pragma unroll
  for (int mask = SPAN; mask < FM_WAVE; mask *= 2)
    merged.add_lane_xor(mask);
  if (!exists || fm_lane() >= SPAN)
    return;
  const fm_online_softmax &softmax = merged.softmax;
  const float factor = softmax.conclude(
      p, span.query, head, {softmax.largest, softmax.largest, softmax.lane_total}, column == 0);
#pragma unroll
  for (float &value : merged.sum.at)
    value *= factor;
  merged.sum.to_bf16().store((uint16_t *)fm_at(&p.out, span.query, head) + column,
                             p.value_dim - column);
}

template <fm_dtype TYPE, int SHARERS, int BATCH>
fm_status launch(const fm_sparse_problem &p, const fm_split &split, const fm_exec *exec) {
  const int64_t lanes = split.parts.stride[0] * split.parts.element_size / LANE_BYTES * SHARERS;
  const dim3 blocks((unsigned)fm_ceil_div(lanes, THREADS), split.grid(p).y,
                    (unsigned)fm_min(p.queries, split.workers));
  return fm_launch(merge<TYPE, SHARERS, BATCH>, {blocks, THREADS, 0, true}, exec, p, split);
}

} // namespace

fm_status fm_merge_parts(const fm_sparse_problem &p, const fm_split &split, const fm_exec *exec) {
  if (!split.cuts_queries)
    return FM_OK;
  const int64_t parts = split.workers / p.queries; /* of a typical query */
  if (split.parts.dtype == FM_F32)
    return launch<FM_F32, 1, 4>(p, split, exec);
  return parts > 8   ? launch<FM_BF16, 4, 8>(p, split, exec)
         : parts > 4 ? launch<FM_BF16, 1, 8>(p, split, exec)
         : parts > 2 ? launch<FM_BF16, 1, 4>(p, split, exec)
                     : launch<FM_BF16, 1, 2>(p, split, exec);
}
