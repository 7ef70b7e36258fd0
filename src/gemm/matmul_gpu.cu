/* The plain matrix product on any GPU. A CTA has a 128 x 128 tile of out and walks K in slices,
 * prefetching the next into registers while it multiplies one of two stages in shared memory.
 * Split-K is used if tiles are too few to fill the GPU, or K is long. Bound by shared-memory
 * bandwidth on tensor cores, and by the FMA units in f32. */
#include "gemm/matmul.h"
#include "gpu/launch.cuh"
#include "gpu/matmul_fma.cuh"
#include "gpu/product.cuh"
#include "gpu/product_tiles.cuh"

namespace {

constexpr int CTAS_PER_SM = 2;
constexpr int TILE_DEPTH = 32; /* of a 16-bit slice, and a multiple of an f32 one's */

template <fm_dtype TYPE_, bool LEFT_ALONG_K, bool RIGHT_ALONG_K> struct tiling {
  static constexpr fm_dtype TYPE = TYPE_;
  template <bool ALONG_K> using panel = fm_tile_panel<FM_MATMUL_BLOCK, TILE_DEPTH, ALONG_K>;
  using block =
      std::conditional_t<TYPE == FM_F32, fm_fma_block<LEFT_ALONG_K, RIGHT_ALONG_K>,
                         fm_tile_block<TYPE, panel<LEFT_ALONG_K>, panel<RIGHT_ALONG_K>, 2>>;
  using element = typename fm_lane_codes<TYPE, 4>::element;
  using left = fm_slice<element, block::THREADS, block::DEPTH, LEFT_ALONG_K>;
  using right = fm_slice<element, block::THREADS, block::DEPTH, RIGHT_ALONG_K>;
};

FM_INLINE unsigned tiles_over(int size) { return (unsigned)fm_ceil_div(size, FM_MATMUL_BLOCK); }

template <class T>
__global__ __launch_bounds__(T::block::THREADS,
                             CTAS_PER_SM) void multiply(const fm_matmul_problem p,
                                                        const fm_split_k split) {
  __shared__ fm_product_shared<typename T::block> shared;
  fm_grid_dependency_sync();
  const fm_tile_origin<typename T::block> corner(blockIdx.x, tiles_over(p.rows),
                                                 tiles_over(p.columns));
  typename T::left left(p.left, corner.row, p.rows, split.first());
  typename T::right right(p.right, corner.column, p.columns, split.first());
  typename T::block block;
  const auto store = [&](int row, int column, float4 run) {
    fm_view out = p.out;
    if (split.is_split())
      out = {split.own_partials(), {p.columns, 1}, FM_F32, sizeof(float)};
    void *data = fm_at(&out, corner.row, corner.column);
    const int64_t offset = row * out.stride[0] + column * out.stride[1];
    const int count = row < p.rows - corner.row ? p.columns - corner.column - column : 0;
    const fm_lane_floats<4> acc = {{run.x, run.y, run.z, run.w}};
    if (T::TYPE == FM_F32 || out.dtype == FM_F32)
      fm_store_strided<FM_F32>(data, offset, out.stride[1], count, acc);
    else
      fm_store_strided<T::TYPE>(data, offset, out.stride[1], count, acc);
  };
  fm_multiply_block(shared, block, left, right, split.first(), split.end(), store);
}

__global__ __launch_bounds__(FM_COMBINE_THREADS) void combine_split_k(const fm_matmul_problem p,
                                                                      const fm_split_k split) {
  fm_grid_dependency_sync();
  const int64_t at = fm_own_element();
  float sum = 0;
  if (at >= split.elements || !split.combine(at, sum))
    return;
  const int64_t row = fm_quotient(at, p.columns);
  fm_store_float(fm_at(&p.out, row, at - row * p.columns), p.out.dtype, 0, sum);
}

int64_t all_tiles(const fm_matmul_problem &p) {
  return (int64_t)tiles_over(p.rows) * tiles_over(p.columns);
}

fm_split_k split_of(const fm_matmul_problem &p, const fm_exec *exec, fm_arena *arena) {
  const int64_t parts = p.batch_invariant ? 1 : CTAS_PER_SM * exec->num_sms / all_tiles(p);
  return fm_plan_split_k(p.depth, TILE_DEPTH, parts, fm_longest_product(p.out.dtype),
                         (int64_t)p.rows * p.columns, arena);
}

size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {};
  split_of(*(const fm_matmul_problem *)problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

template <class T>
fm_status launch(const fm_matmul_problem &p, const fm_split_k &split, const fm_exec *exec) {
  const dim3 ctas((unsigned)all_tiles(p), split.parts);
  return fm_launch(multiply<T>, {ctas, T::block::THREADS, 0}, exec, p, split);
}

template <bool LEFT_ALONG_K, bool RIGHT_ALONG_K> auto launcher_for(fm_dtype dtype) {
  return dtype == FM_F32    ? &launch<tiling<FM_F32, LEFT_ALONG_K, RIGHT_ALONG_K>>
         : dtype == FM_BF16 ? &launch<tiling<FM_BF16, LEFT_ALONG_K, RIGHT_ALONG_K>>
                            : &launch<tiling<FM_F16, LEFT_ALONG_K, RIGHT_ALONG_K>>;
}

/* Whether an operand's neighbours along K are closer than those in the next row. */
bool lies_along_k(const fm_view &view) {
  return view.stride[0] == 0 || (view.stride[1] && llabs(view.stride[1]) <= llabs(view.stride[0]));
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_matmul_problem &p = *(const fm_matmul_problem *)problem;
  const fm_dtype dtype = p.left.dtype;
  const decltype(launcher_for<true, true>(dtype)) launchers[2][2] = {
      {launcher_for<false, false>(dtype), launcher_for<false, true>(dtype)},
      {launcher_for<true, false>(dtype), launcher_for<true, true>(dtype)}};
  fm_arena arena = fm_arena_of(exec);
  return split_of(p, exec, &arena).for_each_round([&](const fm_split_k &round) -> fm_status {
    FM_TRY(launchers[lies_along_k(p.left)][lies_along_k(p.right)](p, round, exec));
    if (!round.is_split())
      return FM_OK;
    const dim3 ctas((unsigned)fm_ceil_div(round.elements, FM_COMBINE_THREADS));
    return fm_launch(combine_split_k, {ctas, FM_COMBINE_THREADS, 0, true}, exec, p, round);
  });
}

} // namespace

FM_HOST_DATA const fm_kernel fm_plain_matmul_gpu = {"plain_matmul.gpu", FM_BACKEND_GPU, nullptr,
                                                    workspace, run};
