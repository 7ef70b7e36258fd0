/* The block-scaled matrix product on any GPU. Persistent blocks take tiles of 64 or
 * 32 rows by 128 columns, and walk K in slices of 64 with the main loop of gpu/product.cuh. Loaders
 * widen every format exactly to f16, or to bf16 if either operand needs it, and each slice's fp32
 * sums are then scaled. A tile whose rows take several groups is multiplied once for each. If tiles
 * are too few to fill the GPU, K is split, and a second kernel adds the parts in order.
 * Bound by instructions: those that load, widen and scale outnumber the multiplications by eight.
 */
#include "gemm/gpu/loader.cuh"
#include "gemm/gpu/walk.cuh"
#include "gpu/launch.cuh"
#include "gpu/product_tiles.cuh"
#include "quant/lane.cuh"

namespace {

constexpr int FEW_ROWS = 32, MANY_ROWS = 64, COLUMNS = 128;
constexpr int SUM_THREADS = 256;
constexpr int RUN = 4; /* of sums */

struct sources {
  fm_gemm_source a, b;
  bool halves; /* whether a scale can change in the middle of a slice */
};

template <fm_dtype TYPE, int ROWS> struct tiling {
  using block =
      fm_tile_block<TYPE, fm_scaled_panel<ROWS, FM_GEMM_SLICE>,
                    fm_scaled_panel<COLUMNS, FM_GEMM_SLICE>, 1, FM_SHORT_OF_REGISTERS ? 8 : 4>;
  using a_loader = fm_gemm_loader<TYPE, ROWS, block::WAVES>;
  using b_loader = fm_gemm_loader<TYPE, COLUMNS, block::WAVES>;
  using shared_layout = fm_product_shared<block>;
  static_assert(sizeof(shared_layout) <= FM_PORTABLE_SHARED_BYTES);
  /* Blocks on a processor, as registers allow. */
  static constexpr int RESIDENT = ROWS == FEW_ROWS ? 3 : 2;
};

/* Adds at most `count` elements of an f32 or bf16 row. */
FM_DEVICE void add_run(fm_lane_floats<RUN> &sums, const void *row, fm_dtype dtype, int column,
                       int count) {
  const fm_lane_floats<RUN> terms =
      dtype == FM_F32 ? fm_lane_codes<FM_F32, RUN>::load(row, column, count).widen()
                      : fm_lane_codes<FM_BF16, RUN>::load(row, column, count).widen();
#pragma unroll
  for (int i = 0; i < RUN; i++)
    sums.at[i] += terms.at[i];
}

FM_DEVICE void store_f32(float *to, int count, const fm_lane_floats<RUN> &sums) {
  const fm_packet<RUN, uint32_t> codes = {{fm_bits_of(sums.at[0]), fm_bits_of(sums.at[1]),
                                           fm_bits_of(sums.at[2]), fm_bits_of(sums.at[3])}};
  codes.store((uint32_t *)to, count);
}

/* fm_gemm_finish for a run of a row. */
FM_DEVICE void finish_run(const fm_gemm_problem &p, int group, int row, int column,
                          fm_lane_floats<RUN> sums) {
  const int count = p.n - column;
#pragma unroll
  for (int i = 0; i < RUN; i++)
    if (p.bias.data && i < count) {
      const void *bias = fm_at(&p.bias, group, column + i);
      sums.at[i] +=
          p.bias.dtype == FM_F32 ? *(const float *)bias : fm_bf16_to_float(*(const uint16_t *)bias);
    }
  void *out = fm_gemm_out_row(&p, group, row);
  if (p.accumulate)
    add_run(sums, out, p.out.dtype, column, count);
  if (p.out.dtype == FM_F32)
    store_f32((float *)out + column, count, sums);
  else
    sums.to_bf16().store((uint16_t *)out + column, count);
}

template <class T>
FM_DEVICE void multiply_tile(const fm_gemm_problem &p, const sources &from,
                             const fm_depth_split &split, const fm_gemm_tile &tile, int group) {
  typename T::block block = {from.halves};
  typename T::a_loader a(from.a, {group, tile.first_row, tile.rows}, from.halves);
  typename T::b_loader b(from.b, {group, tile.first_column, tile.columns}, from.halves);
  const auto store = [&](int down, int across, float4 run) {
    if (!tile.takes(p, down, group) || across >= tile.columns)
      return;
    const fm_lane_floats<RUN> sums = {{run.x, run.y, run.z, run.w}};
    const int row = tile.first_row + down;
    const int column = tile.first_column + across;
    const int slab = p.grouping == FM_GEMM_GROUP_COUNTS ? group : 0;
    if (split.parts > 1)
      store_f32(split.own_sums() + (slab * p.m + row) * p.n + column, p.n - column, sums);
    else
      finish_run(p, group, row, column, sums);
  };
  fm_multiply_block(fm_shared<typename T::shared_layout>(), block, a, b, split.first(),
                    split.end(p.k), store);
  __syncthreads();
}

template <class T>
__global__ __launch_bounds__(T::block::THREADS,
                             T::RESIDENT) void multiply(const fm_gemm_problem p, const sources from,
                                                        const fm_depth_split split) {
  fm_await_predecessor();
  fm_gemm_walk<typename T::block> walk;
  fm_gemm_tile tile;
  for (int64_t number = blockIdx.x; walk.find(p, number, tile); number += gridDim.x)
    for (int group = -1; (group = tile.group_from(p, group + 1)) >= 0;)
      multiply_tile<T>(p, from, split, tile, group);
}

__global__ __launch_bounds__(SUM_THREADS) void add_parts(const fm_gemm_problem p,
                                                         const fm_depth_split split) {
  fm_await_predecessor();
  const int at = (int)(blockIdx.x * SUM_THREADS + threadIdx.x);
  if (at >= split.elements)
    return;
  const int row = at / p.n % p.m;
  const int group = fm_gemm_group_of(&p, at / p.n / p.m, row);
  if (group >= 0)
    fm_gemm_finish(&p, group, row, at % p.n, split.total(at));
}

struct plan {
  void (*kernel)(fm_gemm_problem, sources, fm_depth_split);
  fm_grid grid;
  fm_depth_split split;
};

template <class T> plan plan_with(const fm_gemm_problem &p, const fm_exec *exec, fm_arena *arena) {
  using walk = fm_gemm_walk<typename T::block>;
  const int64_t rows = (int64_t)fm_gemm_slabs(&p) * p.m;
  const int64_t usual_tiles = fm_min(p.groups, fm_ceil_div(rows, p.expected_rows)) *
                              fm_ceil_div(p.expected_rows, T::block::ROWS) * walk::across(p);
  const int resident = T::RESIDENT * exec->gpu_processors;
  const int run_terms = FM_GEMM_TILE_ROW_BYTES * 8 / fm_gemm_bits(p.b.format);
  const fm_depth_split split = fm_split_depth(
      p.k, run_terms, p.batch_invariant ? 1 : resident / usual_tiles, rows * p.n, arena);
  const dim3 blocks((unsigned)fm_min(walk::most_tiles(p), resident / split.parts), split.parts);
  return {multiply<T>, {blocks, T::block::THREADS, sizeof(typename T::shared_layout), true}, split};
}

/* Either height gives a row the same bits. */
template <fm_dtype TYPE> auto planner_for(const fm_gemm_problem &p) {
  return p.expected_rows <= FEW_ROWS ? &plan_with<tiling<TYPE, FEW_ROWS>>
                                     : &plan_with<tiling<TYPE, MANY_ROWS>>;
}

/* e5m2's least values are subnormal in f16, which gfx90a multiplies as zero. */
bool needs_bf16(fm_gemm_format format) {
  return format == FM_GEMM_BF16 || (FM_WAVE == 64 && format == FM_GEMM_E5M2);
}

plan plan_of(const fm_gemm_problem &p, const fm_exec *exec, fm_arena *arena) {
  const bool any_bf16 = needs_bf16(p.a.format) || needs_bf16(p.b.format);
  return (any_bf16 ? planner_for<FM_BF16>(p) : planner_for<FM_F16>(p))(p, exec, arena);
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
  FM_TRY(fm_launch(chosen.kernel, chosen.grid, exec, p, from, chosen.split));
  if (chosen.split.parts == 1)
    return FM_OK;
  const dim3 blocks((unsigned)fm_ceil_div(chosen.split.elements, SUM_THREADS));
  return fm_launch(add_parts, {blocks, SUM_THREADS, 0, true}, exec, p, chosen.split);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_gemm_gpu = {"gemm.gpu", FM_BACKEND_GPU, nullptr, workspace, run};
