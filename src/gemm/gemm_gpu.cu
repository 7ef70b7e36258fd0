/* The block-scaled matrix product on any GPU, with the kernel for all but e4m3 by e4m3. Its tiles
 * are 64 or 32 rows by 128 columns, and it walks K in slices of 64 with the main loop of
 * gpu/product.cuh. Loaders widen every format exactly to f16, or to bf16 if either operand needs
 * it, and each slice's fp32 partial sums are then scaled.
 *
 * Bound by instruction issue: loading, widening and scaling outnumber the MMAs by eight. */
#include "gemm/gpu/kernel.cuh"

namespace {

using namespace fm_portable_gemm;

constexpr int FEW_ROWS = 32, MANY_ROWS = 64, COLUMNS = 128;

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

  template <class Store>
  FM_DEVICE void multiply(const sources &from, fm_gemm_rows a_rows, fm_gemm_rows b_rows, int first,
                          int end, Store store) {
    block sums = {from.halves};
    a_loader a(from.a, a_rows, from.halves);
    b_loader b(from.b, b_rows, from.halves);
    fm_multiply_block(fm_shared<shared_layout>(), sums, a, b, first, end, store);
  }

  static plan plan_of(const fm_gemm_problem &p, const fm_exec *exec, fm_arena *arena) {
    return plan_with<tiling>(p, {CTAS_PER_SM, sizeof(shared_layout)}, exec, arena);
  }
};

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

/* Either height gives a row the same bits. */
template <fm_dtype TYPE, int MOST_BITS> auto planner_for(const fm_gemm_problem &p) {
  return p.expected_rows <= FEW_ROWS ? &tiling<TYPE, MOST_BITS, FEW_ROWS>::plan_of
                                     : &tiling<TYPE, MOST_BITS, MANY_ROWS>::plan_of;
}

/* e5m2's least values are subnormal in f16, which gfx90a multiplies as zero. */
bool needs_bf16(fm_format format) {
  return format == FM_FORMAT_BF16 || (FM_WARP_SIZE == 64 && format == FM_FORMAT_E5M2);
}

plan plan_of(const fm_gemm_problem &p, const fm_exec *exec, fm_arena *arena) {
  if (p.a.format == FM_FORMAT_E4M3 && p.b.format == FM_FORMAT_E4M3)
    return plan_fp8(p, exec, arena);
  const bool any_f16 = p.a.format == FM_FORMAT_F16 || p.b.format == FM_FORMAT_F16;
  if (fm_is_adjusted(&p.a) || fm_is_adjusted(&p.b))
    return (any_f16 ? tiling<FM_F16, 16, FEW_ROWS, true>::plan_of
                    : tiling<FM_BF16, 16, FEW_ROWS, true>::plan_of)(p, exec, arena);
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
