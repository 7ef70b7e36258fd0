/* The cost model that chooses a Hopper kernel, its tiles and its split of K. */
#include "gemm/gpu/chunks.cuh"
#include "gemm/sm90/cost.cuh"
#include "gemm/sm90/one_wave.cuh"
#include "gemm/sm90/plan.cuh"

namespace fm_gemm_on_sm90 {
namespace {

constexpr float LARGE_START = 0.6f;   /* that a tile of over 32 rows takes longer to begin */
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

/* A group's tiles, on average. Experts' counts are uneven: this takes them for sums of two
 * exponential draws, cut off at M. */
float row_tiles_of(const fm_gemm_problem &p, int tile_rows) {
  const auto even =
      (float)fm_ceil_div(p.grouping == FM_GEMM_UNGROUPED ? p.m : p.expected_rows, tile_rows);
  if (p.grouping < FM_GEMM_GROUP_ENDS || p.expected_rows == p.m)
    return even;
  if (even > 2)
    return (float)p.expected_rows / (float)tile_rows + 0.5f;
  float tiles = 1;
  for (int rows = tile_rows; rows < fm_min(p.m, 5 * (int64_t)p.expected_rows); rows += tile_rows) {
    const float x = 2 * (float)rows / (float)p.expected_rows;
    tiles += (1 + x) * expf(-x);
  }
  return tiles;
}

float time_of(const fm_gemm_problem &p, const candidate &c, int splits, int num_sms) {
  const tile_shape shape = c.shape;
  const bool by_counts = p.grouping == FM_GEMM_GROUP_COUNTS;
  const int64_t groups = by_counts ? p.groups : fm_min(p.groups, p.m);
  const int64_t rows = p.grouping == FM_GEMM_UNGROUPED ? p.m : p.expected_rows;
  const float row_tiles = row_tiles_of(p, shape.rows);
  const int64_t ctas =
      (int64_t)((float)groups * row_tiles) * fm_ceil_div(p.n, shape.columns) * splits;
  const int64_t blocks = fm_ceil_div(p.k, (int64_t)BLOCK_K * shape.blocks * splits) * shape.blocks;
  const int64_t bytes = fm_min(shape.rows, p.m) * fm_format_bytes(p.a.format, BLOCK_K) +
                        shape.columns * fm_format_bytes(p.b.format, BLOCK_K);
  const float each = (float)blocks * under_both(c.block_time, load_time(bytes, ctas, num_sms)) +
                     c.store_time +
                     (splits > 1 ? SPLIT_TIME * (float)(shape.rows * shape.columns) : 0);
  return under_both((float)fm_ceil_div(ctas, num_sms) * each, memory_time(p, groups, rows));
}

/* A flexible tiling at fewer rows. Widening takes as long as some 48 more would. */
candidate at_height(candidate c, int rows) {
  const auto work = [](int height) { return fmaxf((float)height, 0.55f * (float)height + 80); };
  c.block_time *= work(rows) / work(c.shape.rows);
  c.store_time *= (float)rows / (float)c.shape.rows;
  c.shape.rows = rows;
  return c;
}

struct choice {
  candidate tiling;
  int splits;
  float time;
};

choice best_tiling(const fm_gemm_problem &p, std::initializer_list<candidate> candidates,
                   int num_sms) {
  choice best = {*candidates.begin(), 1, INFINITY};
  for (const candidate &whole : candidates) {
    const int most = whole.shape.rows;
    /* Ids are promised to be fast if they change at multiples of 128 rows. */
    const bool by_ids = p.grouping == FM_GEMM_ROW_GROUPS;
    const int tallest = by_ids && most > 128 ? most / 128 * 128 : most;
    const int least = most > 128 && !by_ids ? next_height(least_height(most), most) : tallest;
    for (int rows = least; rows <= tallest; rows = next_height(rows, most)) {
      const candidate c = at_height(whole, rows);
      for (int splits = splits_for(p, c.shape, num_sms); splits > 0; splits--) {
        const float time = time_of(p, c, splits, num_sms);
        best = time < best.time ? choice{c, splits, time} : best;
      }
    }
  }
  return best;
}

} // namespace

fm_status run_fastest(const fm_gemm_problem &p, std::initializer_list<candidate> candidates,
                      const fm_exec *exec, float unit) {
  const choice best = best_tiling(p, candidates, exec->num_sms);
  const wave_shape wave = best_wave_shape(p, exec->num_sms);
  const auto launch_persistent = [&](int splits) {
    plan plan = plan_for(p, best.tiling.shape, splits, exec);
    plan.unit = unit;
    return best.tiling.launch(p, plan, exec);
  };
  return fm_multiply_as_chunks_arrive(p, exec, [&] {
    if (wave.time >= best.time + (best.tiling.shape.rows > 32 ? LARGE_START : 0))
      return launch_persistent(best.splits);
    /* Unsplit, the two have the same bits, and only the persistent kernel follows the chunks. */
    return p.chunks.signals && wave.splits == 1 ? launch_persistent(1)
                                                : launch_one_wave(p, wave, exec);
  });
}

} // namespace fm_gemm_on_sm90
