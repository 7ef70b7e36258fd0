/* The block-scaled matrix product on any GPU. Persistent CTAs take tiles of 64 or 32 rows by 128
 * columns, and walk K in slices of 64 with the main loop of gpu/product.cuh. Loaders widen every
 * format exactly to f16, or to bf16 if either operand needs it, and each slice's fp32 partial sums
 * are then scaled. A tile whose rows take several groups is multiplied once for each. Split-K is
 * used if tiles are too few to fill the GPU, or K is long.
 *
 * Bound by instruction issue: loading, widening and scaling outnumber the MMAs by eight. */
#include "gemm/gpu/loader.cuh"
#include "gemm/gpu/scheduler.cuh"
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"
#include "gpu/product_tiles.cuh"

namespace {

constexpr int FEW_ROWS = 32, MANY_ROWS = 64, COLUMNS = 128;
constexpr int RUN = 4; /* accumulators stored together */

struct sources {
  fm_gemm_source a, b;
  bool halves; /* whether a scale can change in the middle of a slice */
};

template <fm_dtype TYPE, int MOST_BITS, int ROWS, bool FINE = false> struct tiling {
  using block =
      fm_tile_block<TYPE, fm_scaled_panel<ROWS, FM_GEMM_SLICE>,
                    fm_scaled_panel<COLUMNS, FM_GEMM_SLICE>, 1, FM_SHORT_OF_REGISTERS ? 8 : 4>;
  using a_loader = fm_gemm_loader<TYPE, MOST_BITS, FINE, ROWS, block::WARPS>;
  using b_loader = fm_gemm_loader<TYPE, MOST_BITS, FINE, COLUMNS, block::WARPS>;
  using shared_layout = fm_product_shared<block>;
  static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);
  /* Limited by registers. */
  static constexpr int CTAS_PER_SM = ROWS == FEW_ROWS && !FINE ? 3 : 2;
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
  typename T::block block = {from.halves};
  typename T::a_loader a(from.a, {group, tile.first_row, tile.rows}, from.halves);
  typename T::b_loader b(from.b, {group, tile.first_column, tile.columns}, from.halves);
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
  fm_multiply_block(fm_shared<typename T::shared_layout>(), block, a, b, split.first(), split.end(),
                    store);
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

__global__ __launch_bounds__(FM_COMBINE_THREADS) void combine_split_k(const fm_gemm_problem p,
                                                                      const fm_split_k split) {
  fm_grid_dependency_sync();
  const int64_t at = fm_own_element();
  if (at >= split.elements)
    return;
  const int number = (int)fm_quotient(at, p.n);
  const int group = fm_gemm_group_of(&p, number / p.m, number % p.m);
  float sum = 0;
  if (group >= 0 && split.combine(at, sum))
    fm_gemm_epilogue(&p, group, number % p.m, at - (int64_t)number * p.n, sum);
}

struct plan {
  void (*kernel)(fm_gemm_problem, sources, fm_split_k);
  fm_grid grid;
  fm_split_k split;
};

template <class T> plan plan_with(const fm_gemm_problem &p, const fm_exec *exec, fm_arena *arena) {
  using scheduler = fm_gemm_scheduler<typename T::block>;
  const int64_t rows = (int64_t)fm_gemm_slabs(&p) * p.m;
  const int64_t usual_tiles = fm_min(p.groups, fm_ceil_div(rows, p.expected_rows)) *
                              fm_ceil_div(p.expected_rows, T::block::ROWS) * scheduler::across(p);
  const int resident = T::CTAS_PER_SM * exec->num_sms;
  const int run_terms = FM_GEMM_TILE_ROW_BYTES * 8 / fm_format_bits(p.b.format);
  const fm_split_k split =
      fm_plan_split_k(p.k, run_terms, p.batch_invariant ? 1 : resident / usual_tiles,
                      FM_LONGEST_CHAIN * FM_GEMM_BLOCK_STEP, rows * p.n, arena);
  const dim3 ctas((unsigned)fm_clamp(resident / split.parts, 1, scheduler::most_tiles(p)));
  return {multiply<T>, {ctas, T::block::THREADS, sizeof(typename T::shared_layout), true}, split};
}

/* Either height gives a row the same bits. */
template <fm_dtype TYPE, int MOST_BITS> auto planner_for(const fm_gemm_problem &p) {
  return p.expected_rows <= FEW_ROWS ? &plan_with<tiling<TYPE, MOST_BITS, FEW_ROWS>>
                                     : &plan_with<tiling<TYPE, MOST_BITS, MANY_ROWS>>;
}

/* e5m2's least values are subnormal in f16, which gfx90a multiplies as zero. */
bool needs_bf16(fm_format format) {
  return format == FM_FORMAT_BF16 || (FM_WARP_SIZE == 64 && format == FM_FORMAT_E5M2);
}

plan plan_of(const fm_gemm_problem &p, const fm_exec *exec, fm_arena *arena) {
  const bool any_f16 = p.a.format == FM_FORMAT_F16 || p.b.format == FM_FORMAT_F16;
  if (fm_is_adjusted(&p.a) || fm_is_adjusted(&p.b))
    return (any_f16 ? plan_with<tiling<FM_F16, 16, FEW_ROWS, true>>
                    : plan_with<tiling<FM_BF16, 16, FEW_ROWS, true>>)(p, exec, arena);
  if (any_f16)
    return planner_for<FM_F16, 16>(p)(p, exec, arena);
  const bool any_bf16 = needs_bf16(p.a.format) || needs_bf16(p.b.format);
  return (any_bf16 ? planner_for<FM_BF16, 16>(p) : planner_for<FM_F16, 8>(p))(p, exec, arena);
}

size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {};
  plan_of(*(const fm_gemm_problem *)problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_gemm_problem &p = *(const fm_gemm_problem *)problem;
  fm_arena arena = fm_arena_of(exec);
  const plan chosen = plan_of(p, exec, &arena);
  const sources from = {fm_gemm_source(p.a), fm_gemm_source(p.b),
                        (p.a.block_k | p.b.block_k) % FM_GEMM_SLICE != 0};
  if (p.chunks.signals)
    FM_TRY(fm_load_kernels(combine_split_k));
  return fm_multiply_as_chunks_arrive(p, exec, [&] {
    return chosen.split.for_each_round([&](const fm_split_k &round) -> fm_status {
      fm_grid grid = chosen.grid;
      grid.blocks.y = round.parts;
      FM_TRY(fm_launch(chosen.kernel, grid, exec, p, from, round));
      if (!round.is_split())
        return FM_OK;
      const dim3 ctas((unsigned)fm_ceil_div(round.elements, FM_COMBINE_THREADS));
      return fm_launch(combine_split_k, {ctas, FM_COMBINE_THREADS, 0, true}, exec, p, round);
    });
  });
}

} // namespace

FM_HOST_DATA const fm_kernel fm_gemm_gpu = {"gemm.gpu", FM_BACKEND_GPU, nullptr, workspace, run};
