/* Block quantization on any GPU. A team of 1 to 256 threads takes a quantization block, and each
 * thread holds four runs of 16 elements in registers, as stored, so blocks of up to 128 x 128 are
 * read once. A larger one is walked in such chunks, forward for its amax and backward to encode it,
 * and if there are few of them, several teams share each over two launches. Short blocks of one row
 * go to a team four at a time, a run from each. Bound by memory bandwidth, since finding a block,
 * which takes more instructions than encoding a run, is paid once for four.
 *
 * In small calls, which are bound by instruction fetch, and in unaligned ones, a thread has one
 * run. */
#include "core/arena.h"
#include "gpu/launch.cuh"
#include "quant/teams.cuh"

namespace {

constexpr int THREADS = FM_TEAMS_THREADS;
constexpr int RUN_BITS = 2;
constexpr int MANY_RUNS = 1 << RUN_BITS;
constexpr int64_t SMALL_CALL = 1 << 20; /* in elements */
constexpr int PIECES_PER_SM = 8;

constexpr int ctas_per_sm(fm_dtype type) { return type == FM_F32 ? 2 : 4; }

/* Piece blockIdx.y of a block strides over its chunks. */
struct sharing {
  int pieces;
  uint32_t *amaxes; /* [blocks, pieces] if there are several */
  bool amax_only;
};

template <fm_dtype TYPE, int RUNS>
__global__ __launch_bounds__(THREADS,
                             ctas_per_sm(TYPE)) void quantize_blocks(const fm_quantize_problem p,
                                                                     const fm_teams t,
                                                                     const sharing shared) {
  fm_held_runs<TYPE, RUNS> mine = {p, t, t.block(p)};
  const int pieces = shared.pieces;
  uint32_t amax_bits = 0;
  int64_t chunk = blockIdx.y;
  if (pieces > 1 && !shared.amax_only) {
#pragma unroll 1
    for (int piece = (int)threadIdx.x; piece < pieces; piece += THREADS)
      amax_bits = max(amax_bits, shared.amaxes[t.team() * pieces + piece]);
    chunk += fm_quotient(t.chunks - 1 - chunk, pieces) * pieces;
  }
  for (;; chunk += pieces) {
    mine.load(chunk);
    amax_bits = max(amax_bits, fm_amax_bits_of<RUNS>(p.format, mine.runs));
    if (chunk + pieces >= t.chunks)
      break;
  }
  amax_bits = t.reduce_max(amax_bits);

  const bool leads = t.member() == 0 && mine.block.rows >= 0;
  if (shared.amax_only) {
    if (leads)
      shared.amaxes[t.team() * pieces + blockIdx.y] = amax_bits;
    return;
  }
  const float scale = fm_quantize_block_scale(&p, amax_bits);
  if (leads && blockIdx.y == 0)
    fm_quantize_store_scale(&p, mine.block.scale, scale);
  const float factor = 1.0f / scale;
  for (;;) {
    mine.store([=](int) { return factor; });
    chunk -= pieces;
    if (chunk < 0)
      break;
    mine.load(chunk);
  }
}

/* A block of `p` is a stack of one-row blocks, whose scales are `scale_step` bytes apart. */
template <fm_dtype TYPE>
__global__ __launch_bounds__(THREADS,
                             ctas_per_sm(TYPE)) void quantize_stacks(const fm_quantize_problem p,
                                                                     const fm_teams t,
                                                                     const int64_t scale_step) {
  fm_held_runs<TYPE, MANY_RUNS> mine = {p, t, t.block(p)};
  mine.load(0);
  uint32_t amaxes[MANY_RUNS];
#pragma unroll
  for (int i = 0; i < MANY_RUNS; i++)
    amaxes[i] = fm_amax_bits_of<1>(p.format, &mine.runs[i]);
  t.reduce_in_warp(amaxes);
  mine.store([&](int i) {
    const float scale = fm_quantize_block_scale(&p, amaxes[i]);
    if (t.member() == 0)
      fm_quantize_store_scale(&p, (char *)mine.block.scale + i * scale_step, scale);
    return 1.0f / scale;
  });
}

bool has_whole_runs(const fm_quantize_problem &p) {
  return p.width > 0 && p.width % FM_QUANTIZE_RUN == 0 && p.block_k % FM_QUANTIZE_RUN == 0 &&
         fm_rows_aligned(&p.x, 3, 16) &&
         fm_rows_aligned(&p.out, 3, fm_format_bytes(p.format, FM_QUANTIZE_RUN));
}

bool is_small(const fm_quantize_problem &p) {
  return p.outer * p.inner * p.rows * p.width <= SMALL_CALL;
}

bool goes_in_stacks(const fm_quantize_problem &p) {
  return has_whole_runs(p) && !is_small(p) && p.block_rows == 1 && p.rows >= MANY_RUNS &&
         p.block_k <= FM_QUANTIZE_RUN * FM_WARP_SIZE;
}

int run_bits_for(const fm_quantize_problem &p) {
  const int block_bits =
      fm_bits_to_hold(p.block_rows) + fm_bits_to_hold(p.block_k / FM_QUANTIZE_RUN);
  const int least_bits = is_small(p) ? FM_TEAM_MOST_BITS + 1 : RUN_BITS + 1;
  return has_whole_runs(p) && block_bits >= least_bits ? RUN_BITS : 0;
}

sharing share(const fm_quantize_problem &p, const fm_teams &t, const fm_exec *exec,
              fm_arena *arena) {
  const int64_t pieces = fm_quantize_pieces(&p, PIECES_PER_SM * exec->num_sms, t.chunks);
  const int64_t amaxes = pieces > 1 ? fm_quantize_blocks(&p) * pieces : 0;
  return {(int)pieces, (uint32_t *)fm_arena_take(arena, amaxes, sizeof(uint32_t)), false};
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_quantize_problem &p = *(const fm_quantize_problem *)problem;
  fm_arena arena = {};
  share(p, fm_teams::of(p, run_bits_for(p)), exec, &arena);
  return fm_arena_bytes(&arena);
}

template <fm_dtype TYPE> fm_status launch_stacks(fm_quantize_problem p, const fm_exec *exec) {
  const int64_t scale_stride = p.scales.stride[2];
  p.block_rows = MANY_RUNS;
  p.blocks_down = fm_ceil_div(p.rows, MANY_RUNS);
  p.scales.stride[2] *= MANY_RUNS;
  fm_teams t = fm_teams::of(p, RUN_BITS);
  if (scale_stride == 1) /* so that a warp writes neighbouring scales */
    t.band_bits = 2;
  return fm_launch(quantize_stacks<TYPE>, {t.ctas(), THREADS, 0}, exec, p, t,
                   scale_stride * p.scales.element_size);
}

template <fm_dtype TYPE> fm_status launch(const fm_quantize_problem &p, const fm_exec *exec) {
  if (goes_in_stacks(p))
    return launch_stacks<TYPE>(p, exec);
  const int run_bits = run_bits_for(p);
  const fm_teams t = fm_teams::of(p, run_bits);
  fm_arena arena = fm_arena_of(exec);
  const sharing shared = share(p, t, exec, &arena);
  const auto kernel = run_bits ? quantize_blocks<TYPE, MANY_RUNS> : quantize_blocks<TYPE, 1>;
  const fm_grid grid = {dim3(t.ctas(), shared.pieces), THREADS, 0};
  if (shared.pieces > 1)
    FM_TRY(fm_launch(kernel, grid, exec, p, t, sharing{shared.pieces, shared.amaxes, true}));
  return fm_launch(kernel, grid, exec, p, t, shared);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_quantize_problem &p = *(const fm_quantize_problem *)problem;
  if (p.x.dtype == FM_F32)
    return launch<FM_F32>(p, exec);
  return p.x.dtype == FM_BF16 ? launch<FM_BF16>(p, exec) : launch<FM_F16>(p, exec);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_quantize_gpu = {"quantize.gpu", FM_BACKEND_GPU, nullptr, workspace,
                                                run};
