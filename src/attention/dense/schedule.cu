/* Planning dense attention, on the host and in a kernel that counts units of work. Bound by
 * latency. */
#include "attention/dense/schedule.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int MIN_UNITS_PER_CTA = 4; /* fewer cost more to combine than they save */
constexpr int COUNT_THREADS = 256;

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
  const int64_t even_tiles =
      fm_ceil_div(fm_dense_usual_rows(p), tile_rows) * fm_max(p.sequences, 1);
  const int64_t tiles =
      fm_min(ragged ? rows / tile_rows + fm_dense_sequence_count(&p) : even_tiles, INT32_MAX);
  const int64_t steps = fm_ceil_div(fm_min(fm_dense_most_keys(&p), p.window), step_keys);
  const int64_t resident = resident_ctas / p.kv_heads;
  /* With enough tiles of many rows, the hardware's CTA scheduler evens them out. */
  work.splits = !is_fixup && !p.batch_invariant && resident > 1 && steps > MIN_UNITS_PER_CTA &&
                (fm_dense_usual_rows(p) <= tile_rows || even_tiles < 2 * resident);
  work.ctas =
      (int32_t)(work.splits ? fm_min(resident, fm_ceil_div(tiles * (steps + 1), MIN_UNITS_PER_CTA))
                : is_fixup  ? fm_clamp(resident, 1, tiles)
                            : tiles);
  work.partial_rows = (int32_t)fm_min(ragged ? rows : fm_dense_usual_rows(p), tile_rows);
  if (fm_dense_most_keys(&p) > FM_DENSE_EPOCH)
    work.earlier = (float *)fm_arena_take(arena,
                                          (int64_t)work.ctas * p.kv_heads * work.partial_rows *
                                              (p.value_dim + work.SCALE_FLOATS),
                                          sizeof(float));
  if (!work.splits)
    return work;

  const int64_t partial_rows = (int64_t)2 * work.ctas * p.kv_heads * work.partial_rows;
  work.partials = (float *)fm_arena_take(arena, partial_rows * p.value_dim, sizeof(float));
  work.stats = (fm_row_stats *)fm_arena_take(arena, partial_rows, sizeof(fm_row_stats));
  work.spans = (fm_dense_span *)fm_arena_take(arena, work.ctas, sizeof(fm_dense_span));
  return work;
}

fm_status fm_count_dense_work(const fm_dense_problem &p, const fm_dense_work &work,
                              const fm_exec *exec, const fm_dense_work &other) {
  return fm_launch(count_units, {dim3(other.starts ? 2 : 1), COUNT_THREADS, 0}, exec, p, work,
                   other);
}
