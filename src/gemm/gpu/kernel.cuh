/* What the portable kernels of the block-scaled product share. Persistent CTAs take tiles, and one
 * whose rows take several groups is multiplied once for each. Split-K is used if tiles are too few
 * to fill the GPU, or K is long. A tiling T has
 *
 *   block           a fm_tile_block
 *   CTAS_PER_SM     as many as its registers allow
 *   multiply(from, a, b, first, end, store)
 *                   multiplies those rows over those terms, and drains the block into `store` */
#ifndef FM_GEMM_GPU_KERNEL_CUH
#define FM_GEMM_GPU_KERNEL_CUH

#include "gemm/gpu/loader.cuh"
#include "gemm/gpu/scheduler.cuh"
#include "gpu/launch.cuh"
#include "gpu/product_tiles.cuh"

namespace fm_portable_gemm {

constexpr int RUN = 4; /* accumulators stored together */

struct sources {
  fm_gemm_source a, b;
  bool halves; /* whether a scale can change in the middle of a slice */
};

/* fm_gemm_epilogue for a run of a row. */
FM_DEVICE void epilogue(const fm_gemm_problem &p, int group, int row, int column,
                        fm_lane_floats<RUN> acc) {
  const int count = p.n - column;
#pragma unroll
  for (int i = 0; i < RUN; i++)
    if (p.bias.data && i < count)
      acc.at[i] += fm_gemm_bias(&p, group, column + i);
  void *out = fm_gemm_out_row(&p, group, row);
  if (p.accumulate) {
    const fm_lane_floats<RUN> terms = fm_load_floats<false, RUN>(out, p.out.dtype, column, count);
#pragma unroll
    for (int i = 0; i < RUN; i++)
      acc.at[i] += terms.at[i];
  }
  fm_store_floats<false>(out, p.out.dtype, column, count, acc);
}

template <class T>
FM_DEVICE void multiply_tile(const fm_gemm_problem &p, const sources &from, const fm_split_k &split,
                             const fm_gemm_tile &tile, int group) {
  const auto store = [&](int down, int across, float4 run) {
    if (!tile.takes(p, down, group) || across >= tile.columns)
      return;
    const fm_lane_floats<RUN> acc = {{run.x, run.y, run.z, run.w}};
    const int row = tile.first_row + down;
    const int column = tile.first_column + across;
    const int slab = p.grouping == FM_GEMM_GROUP_COUNTS ? group : 0;
    if (split.is_split())
      fm_store_floats<false>(split.own_partials() + (int64_t)(slab * p.m + row) * p.n, FM_F32,
                             column, p.n - column, acc);
    else
      epilogue(p, group, row, column, acc);
  };
  T::multiply(from, {group, tile.first_row, tile.rows}, {group, tile.first_column, tile.columns},
              split.first(), split.end(), store);
  __syncthreads();
}

template <class T>
__global__ __launch_bounds__(T::block::THREADS,
                             T::CTAS_PER_SM) void multiply(const fm_gemm_problem p,
                                                           const sources from,
                                                           const fm_split_k split) {
  fm_grid_dependency_sync();
  fm_gemm_scheduler<typename T::block> scheduler;
  fm_gemm_tile tile;
  for (int64_t number = blockIdx.x; scheduler.find(p, number, tile); number += gridDim.x)
    for (int group = -1; (group = tile.group_from(p, group + 1)) >= 0;)
      multiply_tile<T>(p, from, split, fm_warp_uniform(tile), fm_warp_uniform(group));
}

struct plan {
  void (*kernel)(fm_gemm_problem, sources, fm_split_k);
  fm_grid grid;
  fm_split_k split;
};

struct occupancy {
  int ctas_per_sm;
  size_t shared_bytes;
};

template <class T>
plan plan_with(const fm_gemm_problem &p, occupancy each, const fm_exec *exec, fm_arena *arena) {
  using scheduler = fm_gemm_scheduler<typename T::block>;
  const int64_t rows = (int64_t)fm_gemm_slabs(&p) * p.m;
  const int64_t usual_tiles = fm_min(p.groups, fm_ceil_div(rows, p.expected_rows)) *
                              fm_ceil_div(p.expected_rows, T::block::ROWS) * scheduler::across(p);
  const int resident = each.ctas_per_sm * exec->num_sms;
  const int run_terms = FM_GEMM_TILE_ROW_BYTES * 8 / fm_format_bits(p.b.format);
  const fm_split_k split =
      fm_plan_split_k(p.k, run_terms, p.batch_invariant ? 1 : resident / usual_tiles,
                      FM_LONGEST_CHAIN * FM_GEMM_BLOCK_STEP, rows * p.n, arena);
  const dim3 ctas((unsigned)fm_clamp(resident / split.parts, 1, scheduler::most_tiles(p)));
  return {multiply<T>, {ctas, T::block::THREADS, each.shared_bytes, true}, split};
}

/* For e4m3 by e4m3. */
plan plan_fp8(const fm_gemm_problem &p, const fm_exec *exec, fm_arena *arena);

} // namespace fm_portable_gemm

#endif
