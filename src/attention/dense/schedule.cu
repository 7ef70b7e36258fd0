/* Planning dense attention, on the host and in a kernel that counts units of work. Bound by
 * latency. */
#include "attention/dense/count.cuh"
#include "gpu/launch.cuh"

namespace {

__global__ __launch_bounds__(FM_COUNT_THREADS) void count_units(fm_dense_problem p,
                                                                const fm_dense_work work) {
  fm_prefetch_lengths(p);
  fm_grid_dependency_sync();
  fm_order_offsets(p, work.q_offsets);
  fm_count_dense_units(p, work);
}

} // namespace

fm_dense_work fm_plan_dense_work(const fm_dense_problem &p, int tile_rows, int step_keys,
                                 int resident_ctas, bool is_fixup, fm_arena *arena) {
  const int64_t rows = (int64_t)p.queries * (p.heads / p.kv_heads);
  if (rows == 0)
    return {};
  fm_dense_work work = {};
  work.group = p.heads / p.kv_heads;
  work.tile_rows = tile_rows;
  const int64_t count = fm_dense_sequence_count(&p);
  work.starts = (int64_t *)fm_arena_take(arena, count + 1, sizeof(int64_t));
  work.units_per_cta = (int64_t *)fm_arena_take(arena, 1, sizeof(int64_t));
  work.q_offsets = (int32_t *)fm_arena_take(arena, count, sizeof(int32_t));
  work.counter = (unsigned long long *)fm_arena_take(arena, 1, sizeof *work.counter);
  work.step_keys = step_keys;
  work.is_fixup = is_fixup;

  const bool ragged = p.q_offsets.dtype != FM_DTYPE_NONE;
  const int64_t even_tiles =
      fm_ceil_div(fm_dense_usual_rows(p), tile_rows) * fm_max(p.sequences, 1);
  const int64_t tiles = fm_min(ragged ? rows / tile_rows + count : even_tiles, INT32_MAX);
  const int64_t steps = fm_ceil_div(fm_min(fm_dense_most_keys(&p), p.window), step_keys);
  const int64_t resident = resident_ctas / p.kv_heads;
  /* With enough tiles of many rows, the hardware's CTA scheduler evens them out. */
  work.splits = !is_fixup && !p.batch_invariant && resident > 1 && steps > FM_LEAST_DENSE_UNITS &&
                (fm_dense_usual_rows(p) <= tile_rows || even_tiles < 2 * resident);
  work.ctas = (int32_t)(work.splits ? fm_min(resident,
                                             fm_ceil_div(tiles * (steps + 1), FM_LEAST_DENSE_UNITS))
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
                              const fm_exec *exec) {
  return fm_launch(count_units, {dim3(1), FM_COUNT_THREADS, 0, true}, exec, p, work);
}
