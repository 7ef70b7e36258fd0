/* Dense attention's planning kernel, which counts the units of work, and its split-KV combine. Both
 * are bound by latency. */
#include "attention/dense/schedule.cuh"
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"
#include "gpu/numeric.cuh"

namespace {

constexpr int MIN_UNITS_PER_CTA = 4; /* fewer cost more to combine than they save */
constexpr int COUNT_THREADS = 256;
constexpr int COMBINE_WARPS = 4;
constexpr int COMBINE_COLUMNS = 4; /* a lane's */
constexpr int COMBINE_BATCH = 8;   /* partials in flight */

/* An inclusive scan over the CTA. */
template <class Combine> FM_DEVICE int64_t scan(int64_t own, Combine combine) {
  __shared__ int64_t through[COUNT_THREADS];
  const int thread = (int)threadIdx.x;
  for (int distance = 1; distance < COUNT_THREADS; distance *= 2) {
    through[thread] = own;
    __syncthreads();
    own = thread >= distance ? combine(own, through[thread - distance]) : own;
    __syncthreads();
  }
  return own;
}

FM_DEVICE void order_offsets(const fm_dense_problem &p, int32_t *copy) {
  __shared__ int32_t carried;
  int32_t highest = 0;
  for (int first = 0; first <= p.sequences; first += COUNT_THREADS) {
    const int b = first + (int)threadIdx.x;
    const int64_t own = b <= p.sequences ? fm_length_or(&p.q_offsets, b, p.queries, 0) : 0;
    highest =
        (int32_t)scan(fm_max(own, highest), [](int64_t x, int64_t y) { return fm_max(x, y); });
    if (b <= p.sequences)
      copy[b] = highest;
    if (threadIdx.x == COUNT_THREADS - 1)
      carried = highest;
    __syncthreads();
    highest = carried;
  }
}

/* A CTA for each fm_dense_work, in which each thread has a run of sequences. */
__global__ __launch_bounds__(COUNT_THREADS) void count_units(fm_dense_problem p,
                                                             const fm_dense_work first,
                                                             const fm_dense_work second) {
  fm_grid_dependency_sync();
  const fm_dense_work work = blockIdx.x ? second : first;
  if (p.q_offsets.data)
    order_offsets(p, work.q_offsets);
  p.q_offsets = fm_dense_ordered_offsets(&p, work.q_offsets);
  const int thread = (int)threadIdx.x;
  const int count = fm_dense_sequence_count(&p);
  const int each = (count + COUNT_THREADS - 1) / COUNT_THREADS;
  const int end = min((thread + 1) * each, count);
  int64_t own = 0;
  for (int b = thread * each; b < end; b++) {
    const fm_dense_sequence sequence = fm_dense_sequence_at(&p, b);
    const int64_t rows = (int64_t)sequence.queries * work.group;
    work.starts[b] = own;
    own += fm_quotient(rows + work.tile_rows - 1, work.tile_rows) *
           fm_dense_tile_cost(p, work, sequence);
  }
  const int64_t sum = scan(own, fm_plus{});
  for (int b = thread * each; b < end; b++)
    work.starts[b] += sum - own;
  if (thread == COUNT_THREADS - 1) {
    work.starts[count] = sum;
    *work.counter = 0;
    *work.units_per_cta =
        fm_max(fm_quotient(sum + work.ctas - 1, work.ctas), work.splits ? MIN_UNITS_PER_CTA : 1);
  }
}

/* Some columns of a row, over some of its partials. */
struct combined_columns {
  fm_dense_stats stats = {-INFINITY, 0};
  fm_lane_floats<COMBINE_COLUMNS> sum = {};

  /* The other's sum is `unit` times `values`. */
  __device__ __forceinline__ void add(fm_dense_stats other, float unit,
                                      const fm_lane_floats<COMBINE_COLUMNS> &values) {
    const bool rises = other.row_max > stats.row_max;
    const float gap = other.row_max == stats.row_max ? 0 : other.row_max - stats.row_max;
    const float ratio = fm_exp2(-fabsf(gap) * FM_LOG2_E);
    const float kept = rises ? ratio : 1;
    const float taken = rises ? 1 : ratio;
    stats = {fmaxf(stats.row_max, other.row_max), stats.row_sum * kept + taken * other.row_sum};
#pragma unroll
    for (int c = 0; c < COMBINE_COLUMNS; c++)
      sum.at[c] = sum.at[c] * kept + taken * unit * values.at[c];
  }

  __device__ __forceinline__ void add_lane_xor(int mask) {
    fm_lane_floats<COMBINE_COLUMNS> values;
#pragma unroll
    for (int c = 0; c < COMBINE_COLUMNS; c++)
      values.at[c] = fm_shuffle_xor(sum.at[c], mask);
    add({fm_shuffle_xor(stats.row_max, mask), fm_shuffle_xor(stats.row_sum, mask)}, 1, values);
  }
};

/* `ways` neighbouring lanes, a power of two, share the columns and divide the partials. */
FM_DEVICE void combine_columns(const fm_dense_problem &p, const fm_dense_work &work,
                               const fm_dense_span &span, int ways, int row, int column) {
  using codes = fm_lane_codes<FM_F32, COMBINE_COLUMNS>;
  const int way = fm_lane() & (ways - 1);
  combined_columns combined;
  for (int first = span.first_cta + way; first <= span.last_cta && column < p.value_dim;
       first += COMBINE_BATCH * ways) {
    fm_dense_stats stats[COMBINE_BATCH];
    codes partials[COMBINE_BATCH] = {};
#pragma unroll
    for (int i = 0; i < COMBINE_BATCH; i++) {
      const int cta = first + i * ways;
      const int64_t at = work.partial_row(cta, cta == span.first_cta, row);
      stats[i] = {-INFINITY, 0};
      if (cta <= span.last_cta) {
        stats[i] = work.stats[at];
        partials[i] = codes::load<true>(work.partials + at * p.value_dim, column, COMBINE_COLUMNS);
      }
    }
#pragma unroll
    for (int i = 0; i < COMBINE_BATCH; i++)
      combined.add(stats[i], stats[i].row_sum, partials[i].widen());
  }
  for (int mask = 1; mask < ways; mask *= 2)
    combined.add_lane_xor(mask);
  if (way > 0 || column >= p.value_dim)
    return;
  const int query = work.query_of(span.rows, row);
  const int head = work.head_of(span.rows, row);
  const float factor = fm_dense_finalize(p, query, head, combined.stats, column == 0);
  fm_packet<COMBINE_COLUMNS / 2, uint16_t> out;
#pragma unroll
  for (int c = 0; c < COMBINE_COLUMNS; c += 2)
    out.word[c / 2] =
        fm_narrow_pair(p.out.dtype, combined.sum.at[c] * factor, combined.sum.at[c + 1] * factor);
  out.store((uint16_t *)fm_at(&p.out, query, head) + column, COMBINE_COLUMNS);
}

/* Runs on the attention kernel's grid, with a third dimension for many rows. A tile's slices of
 * rows are shared by all of its CTAs but the last. The more partials it has, the narrower a slice,
 * so that a lane waits for only one batch of loads. */
__global__
__launch_bounds__(COMBINE_WARPS *FM_WARP_SIZE) void combine_splits(const fm_dense_problem p,
                                                                   const fm_dense_work work) {
  fm_grid_dependency_sync();
  const fm_dense_span span = work.spans[work.cta()];
  const int sharers = span.last_cta - span.first_cta;
  int ways = 1;
  while (ways < FM_WARP_SIZE && ways * COMBINE_BATCH <= sharers)
    ways *= 2;
  const int width = FM_WARP_SIZE / ways * COMBINE_COLUMNS;
  const int across = (p.value_dim + width - 1) / width;
  const int block = (work.cta() - span.first_cta) * (int)gridDim.z + (int)blockIdx.z;
  for (int slice = block * COMBINE_WARPS + fm_warp_index(); slice < span.rows.count * across;
       slice += sharers * (int)gridDim.z * COMBINE_WARPS)
    combine_columns(p, work, span, ways, slice / across,
                    slice % across * width + fm_lane() / ways * COMBINE_COLUMNS);
}

/* The rows of a key head in an average sequence. */
int64_t usual_rows(const fm_dense_problem &p) {
  return fm_ceil_div((int64_t)p.queries * (p.heads / p.kv_heads), fm_max(p.sequences, 1));
}

} // namespace

fm_dense_work fm_plan_dense_tiles(const fm_dense_problem &p, int tile_rows, fm_arena *arena) {
  fm_dense_work work = {};
  work.group = p.heads / p.kv_heads;
  work.tile_rows = tile_rows;
  work.ctas = 1;
  const int64_t count = fm_dense_sequence_count(&p);
  work.starts = (int64_t *)fm_arena_take(arena, count + 1, sizeof(int64_t));
  work.units_per_cta = (int64_t *)fm_arena_take(arena, 1, sizeof(int64_t));
  work.q_offsets = (int32_t *)fm_arena_take(arena, count, sizeof(int32_t));
  work.counter = (unsigned long long *)fm_arena_take(arena, 1, sizeof *work.counter);
  return work;
}

fm_dense_work fm_plan_dense_work(const fm_dense_problem &p, int tile_rows, int step_keys,
                                 int resident_ctas, bool is_fixup, fm_arena *arena) {
  const int64_t rows = (int64_t)p.queries * (p.heads / p.kv_heads);
  if (rows == 0)
    return {};
  fm_dense_work work = fm_plan_dense_tiles(p, tile_rows, arena);
  work.step_keys = step_keys;
  work.is_fixup = is_fixup;

  const bool ragged = p.q_offsets.dtype != FM_DTYPE_NONE;
  const int64_t even_tiles = fm_ceil_div(usual_rows(p), tile_rows) * fm_max(p.sequences, 1);
  const int64_t tiles =
      fm_min(ragged ? rows / tile_rows + fm_dense_sequence_count(&p) : even_tiles, INT32_MAX);
  const int64_t steps = fm_ceil_div(fm_min(fm_dense_most_keys(&p), p.window), step_keys);
  const int64_t resident = resident_ctas / p.kv_heads;
  /* With enough tiles of many rows, the hardware's CTA scheduler evens them out. */
  work.splits = !is_fixup && !p.batch_invariant && resident > 1 && steps > MIN_UNITS_PER_CTA &&
                (usual_rows(p) <= tile_rows || even_tiles < 2 * resident);
  work.ctas =
      (int32_t)(work.splits ? fm_min(resident, fm_ceil_div(tiles * (steps + 1), MIN_UNITS_PER_CTA))
                : is_fixup  ? fm_clamp(resident, 1, tiles)
                            : tiles);
  work.partial_rows = (int32_t)fm_min(ragged ? rows : usual_rows(p), tile_rows);
  if (fm_dense_most_keys(&p) > FM_DENSE_EPOCH)
    work.earlier = (float *)fm_arena_take(arena,
                                          (int64_t)work.ctas * p.kv_heads * work.partial_rows *
                                              (p.value_dim + work.SCALE_FLOATS),
                                          sizeof(float));
  if (!work.splits)
    return work;

  const int64_t partial_rows = (int64_t)2 * work.ctas * p.kv_heads * work.partial_rows;
  work.partials = (float *)fm_arena_take(arena, partial_rows * p.value_dim, sizeof(float));
  work.stats = (fm_dense_stats *)fm_arena_take(arena, partial_rows, sizeof(fm_dense_stats));
  work.spans = (fm_dense_span *)fm_arena_take(arena, work.ctas, sizeof(fm_dense_span));
  return work;
}

fm_status fm_count_dense_work(const fm_dense_problem &p, const fm_dense_work &work,
                              const fm_exec *exec, const fm_dense_work &other) {
  return fm_launch(count_units, {dim3(other.starts ? 2 : 1), COUNT_THREADS, 0}, exec, p, work,
                   other);
}

fm_status fm_combine_dense_splits(const fm_dense_problem &p, const fm_dense_work &work,
                                  const fm_exec *exec) {
  if (!work.splits)
    return FM_OK;
  dim3 blocks = work.grid(p);
  blocks.z = (unsigned)fm_ceil_div(fm_min(usual_rows(p), work.tile_rows), COMBINE_WARPS);
  return fm_launch(combine_splits, {blocks, COMBINE_WARPS * FM_WARP_SIZE, 0, true}, exec, p, work);
}
