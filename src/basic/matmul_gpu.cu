/* The plain matrix product on any GPU. A block has 128 x 128 of out and walks K in slices, loading
 * the next into registers while it multiplies one of two stages in shared memory. If out has too
 * few blocks to fill the GPU, K is split among more, and a second kernel adds their parts in order.
 * Bound by shared-memory bandwidth on tensor cores, and by the multiply-add units in f32. */
#include "basic/matmul.h"
#include "basic/matmul_fma.cuh"
#include "basic/matmul_tiles.cuh"
#include "core/arena.h"
#include "gpu/launch.cuh"

namespace {

constexpr int BLOCKS_PER_PROCESSOR = 2;
constexpr int BAND = 8;       /* rows of blocks that run together, and share slices in L2 */
constexpr int PART_UNIT = 32; /* whole slices of either kind */
constexpr int SHORTEST_PART = 256;
constexpr int SUM_THREADS = 256;

struct split {
  int parts, depth; /* of each */
  float *sums;      /* [parts, rows, columns], if there are several */
};

FM_INLINE unsigned blocks_over(int size) { return (unsigned)fm_ceil_div(size, FM_MATMUL_BLOCK); }

template <class Block>
__global__ __launch_bounds__(Block::THREADS,
                             BLOCKS_PER_PROCESSOR) void multiply(const fm_matmul_problem p,
                                                                 const split s) {
  __shared__ union {
    typename Block::stage stages[2];
    typename Block::outbox outbox;
  } shared;
  fm_await_predecessor();
  const unsigned per_band = BAND * blocks_over(p.columns);
  const unsigned top = blockIdx.x / per_band * BAND;
  const unsigned height = min(blocks_over(p.rows) - top, (unsigned)BAND);
  const int row = (int)(top + blockIdx.x % per_band % height) * FM_MATMUL_BLOCK;
  const int column = (int)(blockIdx.x % per_band / height) * FM_MATMUL_BLOCK;
  const int first = (int)blockIdx.y * s.depth;
  const int depth = min(p.depth - first, s.depth);

  typename Block::left_slice left(p.left, row, p.rows, first);
  typename Block::right_slice right(p.right, column, p.columns, first);
  Block block;
  /* A turn fetches one slice and adds the one before, so the first only fetches. */
  for (int k = 0, stage = 0; k < depth + Block::DEPTH; k += Block::DEPTH, stage ^= 1) {
    if (k < depth) {
      left.fetch(p.left, depth - k);
      right.fetch(p.right, depth - k);
    }
    if (k > 0)
      block.add(shared.stages[stage ^ 1]);
    if (k < depth)
      Block::fill(shared.stages[stage], left, right);
    __syncthreads();
  }

  fm_view out = p.out;
  if (s.parts > 1)
    out = {s.sums + (int64_t)blockIdx.y * p.rows * p.columns, {p.columns, 1}, FM_F32, 4};
  out.data = fm_at(&out, row, column);
  block.write(shared.outbox, out, p.rows - row, p.columns - column);
}

__global__ __launch_bounds__(SUM_THREADS) void add_parts(const fm_matmul_problem p, const split s) {
  fm_await_predecessor();
  const int elements = p.rows * p.columns;
  const int at = (int)(blockIdx.x * SUM_THREADS + threadIdx.x);
  if (at >= elements)
    return;
  fm_lane_floats<2> sum = {};
#pragma unroll 8
  for (int part = 0; part < s.parts; part++)
    sum.at[0] += s.sums[part * elements + at];
  void *out = fm_at(&p.out, at / p.columns, at % p.columns);
  fm_with_dtype(p.out.dtype,
                [&](auto type) { fm_run_store<decltype(type)::value>(out, 0, 1, 1, sum); });
}

int64_t all_blocks(const fm_matmul_problem &p) {
  return (int64_t)blocks_over(p.rows) * blocks_over(p.columns);
}

/* The parts together are no larger than the blocks that run at once, so an int indexes them. */
split split_of(const fm_matmul_problem &p, const fm_exec *exec, fm_arena *arena) {
  const int64_t wanted =
      fm_min(BLOCKS_PER_PROCESSOR * exec->gpu_processors / all_blocks(p), p.depth / SHORTEST_PART);
  if (p.batch_invariant || wanted < 2)
    return {1, p.depth, nullptr};
  const int64_t depth = fm_round_up(fm_ceil_div(p.depth, wanted), PART_UNIT);
  const int64_t parts = fm_ceil_div(p.depth, depth);
  return {(int)parts, (int)depth,
          (float *)fm_arena_take(arena, parts * p.rows * p.columns, sizeof(float))};
}

size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {};
  split_of(*(const fm_matmul_problem *)problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

template <class Block>
fm_status launch(const fm_matmul_problem &p, const split &s, const fm_exec *exec) {
  const dim3 blocks((unsigned)all_blocks(p), s.parts);
  return fm_launch(multiply<Block>, {blocks, Block::THREADS, 0}, exec, p, s);
}

template <bool LEFT_ALONG_K, bool RIGHT_ALONG_K> auto launcher_for(fm_dtype dtype) {
  if (dtype == FM_F32)
    return &launch<fm_fma_block<LEFT_ALONG_K, RIGHT_ALONG_K>>;
  return dtype == FM_BF16 ? &launch<fm_tile_block<FM_BF16, LEFT_ALONG_K, RIGHT_ALONG_K>>
                          : &launch<fm_tile_block<FM_F16, LEFT_ALONG_K, RIGHT_ALONG_K>>;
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
  const split s = split_of(p, exec, &arena);
  FM_TRY(launchers[lies_along_k(p.left)][lies_along_k(p.right)](p, s, exec));
  if (s.parts == 1)
    return FM_OK;
  const dim3 blocks((unsigned)fm_ceil_div((int64_t)p.rows * p.columns, SUM_THREADS));
  return fm_launch(add_parts, {blocks, SUM_THREADS, 0, true}, exec, p, s);
}

} // namespace

const fm_kernel fm_plain_matmul_gpu = {"plain_matmul.gpu", FM_BACKEND_GPU, nullptr, workspace, run};
