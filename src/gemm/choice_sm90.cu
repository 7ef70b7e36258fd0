/* The cost model that chooses a Hopper kernel, its tiles and its split of K. */
#include "gemm/gpu/chunks.cuh"
#include "gemm/sm90/cost.cuh"
#include "gemm/sm90/one_wave.cuh"
#include "gemm/sm90/plan.cuh"

namespace fm_gemm_on_sm90 {
namespace {

constexpr float SPLIT_TIME = 1.2e-4f; /* for each element of a tile */

/* Under split-K a cluster takes a single tile, and all clusters must fit in one wave. */
int splits_for(const fm_gemm_problem &p, tile_shape shape, int num_sms) {
  if (!shape.can_split || p.batch_invariant || p.grouping == FM_GEMM_ROW_GROUPS)
    return 1;
  const int64_t tiles = most_row_tiles(p, shape.rows) * fm_ceil_div(p.n, shape.columns);
  const int64_t fitting =
      fm_max(fm_min(num_sms / tiles, 2), ctas_in_a_wave(MOST_SPLITS, num_sms) / tiles);
  return (int)fm_clamp(fm_min(fitting, p.k / (2 * shape.blocks * BLOCK_K)), 1, MOST_SPLITS);
}

float time_of(const fm_gemm_problem &p, const candidate &c, int splits, int num_sms) {
  const tile_shape shape = c.shape;
  const bool by_counts = p.grouping == FM_GEMM_GROUP_COUNTS;
  const int64_t groups = by_counts ? p.groups : fm_min(p.groups, p.m);
  const int64_t rows = p.grouping == FM_GEMM_UNGROUPED ? p.m : p.expected_rows;
  const int64_t ctas =
      groups * fm_ceil_div(rows, shape.rows) * fm_ceil_div(p.n, shape.columns) * splits;
  const int64_t blocks = fm_ceil_div(p.k, (int64_t)BLOCK_K * shape.blocks * splits) * shape.blocks;
  const int64_t bytes = fm_min(shape.rows, p.m) * fm_format_bytes(p.a.format, BLOCK_K) +
                        shape.columns * fm_format_bytes(p.b.format, BLOCK_K);
  const float each = (float)blocks * under_both(c.block_time, load_time(bytes, ctas, num_sms)) +
                     c.store_time +
                     (splits > 1 ? SPLIT_TIME * (float)(shape.rows * shape.columns) : 0);
  return under_both((float)fm_ceil_div(ctas, num_sms) * each, memory_time(p, groups, rows));
}

} // namespace

fm_status run_fastest(const fm_gemm_problem &p, std::initializer_list<candidate> candidates,
                      const fm_exec *exec) {
  const candidate *best = candidates.begin();
  int best_splits = 1;
  float best_time = INFINITY;
  for (const candidate &c : candidates) {
    for (int splits = splits_for(p, c.shape, exec->num_sms); splits > 0; splits--) {
      const float time = time_of(p, c, splits, exec->num_sms);
      if (time < best_time) {
        best = &c;
        best_splits = splits;
        best_time = time;
      }
    }
  }
  const wave_shape wave = best_wave_shape(p, exec->num_sms);
  return fm_multiply_as_chunks_arrive(p, exec, [&] {
    if (wave.time >= best_time)
      return best->launch(p, plan_for(p, best->shape, best_splits, exec), exec);
    /* Unsplit, the two have the same bits, and only the persistent kernel follows the chunks. */
    return p.chunks.signals && wave.splits == 1
               ? best->launch(p, plan_for(p, best->shape, 1, exec), exec)
               : launch_one_wave(p, wave, exec);
  });
}

} // namespace fm_gemm_on_sm90
