/* Counting dense attention's units, and merging its parts. Both are bound by latency. */
#include "dense/work.cuh"
#include "gpu/launch.cuh"
#include "gpu/pairs.cuh"
#include "quant/lane.cuh"

namespace {

constexpr int LEAST_STRETCH = 4; /* a shorter one costs more to merge than it saves */
constexpr int COUNT_THREADS = 256;
constexpr int MERGE_WAVES = 4;
constexpr int MERGE_COLUMNS = 4; /* a lane's */
constexpr int MERGE_BATCH = 8;   /* parts in flight */

/* One block, in which each thread has a run of sequences. */
__global__ __launch_bounds__(COUNT_THREADS) void count_units(const fm_dense_problem p,
                                                             const fm_dense_work work) {
  __shared__ int64_t through[COUNT_THREADS];
  fm_await_predecessor();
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
  int64_t sum = own;
  for (int distance = 1; distance < COUNT_THREADS; distance *= 2) {
    through[thread] = sum;
    __syncthreads();
    sum += thread >= distance ? through[thread - distance] : 0;
    __syncthreads();
  }
  for (int b = thread * each; b < end; b++)
    work.starts[b] += sum - own;
  if (thread == COUNT_THREADS - 1) {
    work.starts[count] = sum;
    *work.stretch =
        fm_max(fm_quotient(sum + work.workers - 1, work.workers), work.splits ? LEAST_STRETCH : 1);
  }
}

FM_DEVICE void merge_columns(const fm_dense_problem &p, const fm_dense_work &work,
                             const fm_dense_span &span, int row, int column) {
  using codes = fm_lane_codes<FM_F32, MERGE_COLUMNS>;
  fm_dense_stats merged = {-INFINITY, 0};
  fm_lane_floats<MERGE_COLUMNS> sum = {};
  for (int first = work.worker(); first <= span.last_worker; first += MERGE_BATCH) {
    fm_dense_stats stats[MERGE_BATCH];
    codes parts[MERGE_BATCH] = {};
#pragma unroll
    for (int i = 0; i < MERGE_BATCH; i++) {
      const int64_t at = work.part_row(first + i, first + i == work.worker(), row);
      stats[i] = {-INFINITY, 0};
      if (first + i <= span.last_worker) {
        stats[i] = work.stats[at];
        parts[i] = codes::load<true>(work.parts + at * p.value_dim, column, MERGE_COLUMNS);
      }
    }
#pragma unroll
    for (int i = 0; i < MERGE_BATCH; i++) {
      const bool rises = stats[i].largest > merged.largest;
      const float gap = stats[i].largest == merged.largest ? 0 : stats[i].largest - merged.largest;
      const float ratio = fm_exp2(-fabsf(gap) * FM_LOG2_E);
      const float kept = rises ? ratio : 1;
      const float weight = (rises ? 1 : ratio) * stats[i].total;
      merged = {fmaxf(merged.largest, stats[i].largest), merged.total * kept + weight};
#pragma unroll
      for (int c = 0; c < MERGE_COLUMNS; c++)
        sum.at[c] = sum.at[c] * kept + weight * parts[i].widen().at[c];
    }
  }
  const int query = work.query_of(span.rows, row);
  const int head = work.head_of(span.rows, row);
  const float factor = fm_dense_conclude(p, query, head, merged, column == 0);
  fm_packet<MERGE_COLUMNS / 2, uint16_t> out;
#pragma unroll
  for (int c = 0; c < MERGE_COLUMNS; c += 2)
    out.word[c / 2] = fm_narrow_pair(p.out.dtype, sum.at[c] * factor, sum.at[c + 1] * factor);
  out.store((uint16_t *)fm_at(&p.out, query, head) + column, MERGE_COLUMNS);
}

/* The workers' grid, with a third dimension over rows, of which a wave takes one at a time. */
__global__ __launch_bounds__(MERGE_WAVES *FM_WAVE) void merge(const fm_dense_problem p,
                                                              const fm_dense_work work) {
  fm_await_predecessor();
  const fm_dense_span span = work.spans[work.worker()];
  for (int row = (int)blockIdx.z * MERGE_WAVES + fm_wave_index(); row < span.rows.count;
       row += (int)gridDim.z * MERGE_WAVES)
    for (int column = fm_lane() * MERGE_COLUMNS; column < p.value_dim;
         column += FM_WAVE * MERGE_COLUMNS)
      merge_columns(p, work, span, row, column);
}

/* The rows of a key head in an average sequence. */
int64_t usual_rows(const fm_dense_problem &p) {
  return fm_ceil_div((int64_t)p.queries * (p.heads / p.kv_heads), fm_max(p.sequences, 1));
}

} // namespace

fm_dense_work fm_plan_dense_work(const fm_dense_problem &p, int tile_rows, int step_keys,
                                 int blocks, fm_arena *arena) {
  fm_dense_work work = {};
  work.group = p.heads / p.kv_heads;
  work.tile_rows = tile_rows;
  work.step_keys = step_keys;
  const int64_t rows = (int64_t)p.queries * work.group;
  if (rows == 0)
    return work;
  const int64_t count = fm_dense_sequence_count(&p);
  work.starts = (int64_t *)fm_arena_take(arena, count + 1, sizeof(int64_t));
  work.stretch = (int64_t *)fm_arena_take(arena, 1, sizeof(int64_t));

  /* Offsets that decrease can make more tiles than this, and then stretches are longer. */
  const bool ragged = p.q_offsets.dtype != FM_DTYPE_NONE;
  const int64_t even_tiles = fm_ceil_div(usual_rows(p), tile_rows) * fm_max(p.sequences, 1);
  const int64_t tiles = fm_min(ragged ? rows / tile_rows + count : even_tiles, INT32_MAX);
  const int64_t steps =
      fm_ceil_div(fm_min((int64_t)p.most_pages * p.page_size, p.window), step_keys);
  const int64_t resident = blocks / p.kv_heads;
  /* With enough tiles of many rows, the GPU's own scheduling evens them out. */
  work.splits = !p.batch_invariant && resident > 1 && steps > LEAST_STRETCH &&
                (usual_rows(p) <= tile_rows || even_tiles < 2 * resident);
  work.workers = (int32_t)tiles;
  if (!work.splits)
    return work;

  work.workers = (int32_t)fm_min(resident, fm_ceil_div(tiles * (steps + 1), LEAST_STRETCH));
  work.part_rows = (int32_t)fm_min(ragged ? rows : usual_rows(p), tile_rows);
  const int64_t part_rows = (int64_t)2 * work.workers * p.kv_heads * work.part_rows;
  work.parts = (float *)fm_arena_take(arena, part_rows * p.value_dim, sizeof(float));
  work.stats = (fm_dense_stats *)fm_arena_take(arena, part_rows, sizeof(fm_dense_stats));
  work.spans = (fm_dense_span *)fm_arena_take(arena, work.workers, sizeof(fm_dense_span));
  return work;
}

fm_status fm_count_dense_work(const fm_dense_problem &p, const fm_dense_work &work,
                              const fm_exec *exec) {
  return fm_launch(count_units, {dim3(1), COUNT_THREADS, 0}, exec, p, work);
}

fm_status fm_merge_dense_parts(const fm_dense_problem &p, const fm_dense_work &work,
                               const fm_exec *exec) {
  if (!work.splits)
    return FM_OK;
  dim3 blocks = work.grid(p);
  blocks.z = (unsigned)fm_ceil_div(fm_min(usual_rows(p), work.tile_rows), MERGE_WAVES);
  return fm_launch(merge, {blocks, MERGE_WAVES * FM_WAVE, 0, true}, exec, p, work);
}
