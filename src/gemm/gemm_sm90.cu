/* The block-scaled matrix product on Hopper: the tile shapes, and the choice among them. All of
 * them add a row's blocks in the same order and with the same roundings, so a call is
 * batch-invariant as long as it does not split K. The kernel is in sm90/kernel.cuh, and its tilings
 * in sm90/wide.cuh and sm90/narrow.cuh. */
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/narrow.cuh"
#include "gemm/sm90/wide.cuh"

namespace {

using namespace fm_gemm_on_sm90;

constexpr fm_format E4M3 = FM_FORMAT_E4M3, BF16 = FM_FORMAT_BF16, FP4 = FM_FORMAT_FP4;

/* Times are microseconds on an H100. */
struct candidate {
  fm_format a, b;
  tile_shape shape;
  fm_status (*launch)(const fm_gemm_problem &, const plan &, const fm_exec *);
  float block_time; /* for BLOCK_K of one tile, where memory keeps up */
  float store_time;
};

template <class T> constexpr candidate timed(float block_time, float store_time) {
  return {T::A, T::B, SHAPE<T>, launch<T>, block_time, store_time};
}

constexpr candidate CANDIDATES[] = {
    timed<wide<256>>(0.68f, 0.6f),
    timed<wide<192>>(0.54f, 0.5f),
    timed<wide<128>>(0.42f, 0.4f),
    timed<narrow<E4M3, E4M3, 64, 2>>(0.42f, 2),
    timed<narrow<E4M3, E4M3, 64, 1>>(0.24f, 1),
    timed<narrow<E4M3, E4M3, 32, 2>>(0.3f, 0.9f),
    timed<narrow<E4M3, E4M3, 16, 1>>(0.16f, 0.4f),
    timed<narrow<E4M3, FP4, 128, 2>>(0.8f, 3),
    timed<narrow<E4M3, FP4, 64, 2>>(0.6f, 2),
    timed<narrow<E4M3, FP4, 32, 4>>(0.8f, 1.5f),
    timed<narrow<E4M3, FP4, 16, 2>>(0.38f, 0.5f),
    timed<narrow<BF16, FP4, 64, 2>>(0.7f, 2),
    timed<narrow<BF16, FP4, 32, 2>>(0.54f, 0.9f),
};

constexpr double MEMORY_BYTES_PER_TIME = 3e6;
constexpr double SPLIT_TIME = 0.5;

/* Under split-K a cluster takes a single tile, and all clusters must fit in one wave. Clusters of
 * more than two CTAs leave some SMs unused. */
int splits_for(const fm_gemm_problem &p, tile_shape shape, int num_sms) {
  if (!shape.can_split || p.batch_invariant || p.grouping == FM_GEMM_ROW_GROUPS)
    return 1;
  const int64_t tiles = most_row_tiles(p, shape.rows) * fm_ceil_div(p.n, shape.columns);
  const int64_t fitting = fm_max(fm_min(num_sms / tiles, 2), num_sms * 7 / 8 / tiles);
  return (int)fm_clamp(fm_min(fitting, p.k / (2 * shape.blocks * BLOCK_K)), 1, MOST_SPLITS);
}

/* Where memory bounds several shapes alike, the one with the least work of its own wins. */
double time_of(const fm_gemm_problem &p, const candidate &c, int splits, int num_sms) {
  const bool by_counts = p.grouping == FM_GEMM_GROUP_COUNTS;
  const int64_t groups = by_counts ? p.groups : fm_min(p.groups, p.m);
  const int64_t rows = p.grouping == FM_GEMM_UNGROUPED ? p.m : p.expected_rows;
  const int64_t tiles =
      groups * fm_ceil_div(rows, c.shape.rows) * fm_ceil_div(p.n, c.shape.columns);
  const double each = (double)p.k / (BLOCK_K * splits) * c.block_time +
                      c.store_time / (float)splits + (splits > 1 ? SPLIT_TIME : 0);
  const double work = (double)fm_ceil_div(tiles * splits, num_sms) * each;
  const double memory =
      (double)(groups * p.n) * (double)fm_format_bytes(p.b.format, p.k) / MEMORY_BYTES_PER_TIME;
  return fmax(work, memory) + 0.1 * work;
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_gemm_problem &p = *(const fm_gemm_problem *)problem;
  const candidate *best = CANDIDATES;
  int best_splits = 1;
  double best_time = INFINITY;
  for (const candidate &c : CANDIDATES) {
    /* Wide tiles reach a few percent less memory bandwidth, which alone bounds small groups. */
    const bool too_wide = c.shape.can_pair && p.groups > 1 && 2 * p.expected_rows <= c.shape.rows;
    if (c.a != p.a.format || c.b != p.b.format || too_wide)
      continue;
    for (int splits = splits_for(p, c.shape, exec->num_sms); splits > 0; splits--) {
      const double time = time_of(p, c, splits, exec->num_sms);
      if (time < best_time) {
        best = &c;
        best_splits = splits;
        best_time = time;
      }
    }
  }
  return fm_multiply_as_chunks_arrive(
      p, exec, [&] { return best->launch(p, plan_for(p, best->shape, best_splits, exec), exec); });
}

const char *cannot_implement(const void *problem) {
  const fm_gemm_problem &p = *(const fm_gemm_problem *)problem;
  const bool has_f16 = p.out.dtype == FM_F16 || p.bias.dtype == FM_F16;
  if (!fm_is_readable(&p.group_table) || (has_f16 && !FM_ANY_TYPES))
    return "the usual types";
  return cannot_implement_operands(p);
}

} // namespace

const fm_kernel FM_TYPED_SYMBOL(fm_gemm_sm90) = {"gemm.sm90", FM_BACKEND_SM90, cannot_implement,
                                                 nullptr, run};
