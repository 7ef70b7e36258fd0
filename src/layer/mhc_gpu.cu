/* mHC before a sublayer on any GPU: the projection's partials, then the gates, and then the mix
 * unless the first kernel could collapse the streams. For the gates a warp takes a token. Sixteen
 * lanes hold comb as a 4 x 4 matrix and sum its lines by shuffles, four hold pre, four post, and
 * one the sum of squares. That kernel is bound by the latency of Sinkhorn's steps. */
#include "gpu/launch.cuh"
#include "gpu/numeric.cuh"
#include "layer/mhc_partials.cuh"
#include "layer/rms_norm.h"

namespace {

constexpr int THREADS = 128, CTAS_PER_SM = 8;
constexpr int SIDE = FM_MHC_MAX_STREAMS;
constexpr int PRE_ROW = SIDE, POST_ROW = SIDE + 1, SQUARES_LANE = (SIDE + 2) * SIDE;

FM_DEVICE float row_sum(float x) { return fm_warp_reduce(x, fm_plus{}, SIDE); }

FM_DEVICE float column_sum(float x) {
  x += fm_shuffle_xor(x, SIDE);
  return x + fm_shuffle_xor(x, 2 * SIDE);
}

/* Lanes outside the matrix hold zero. */
FM_DEVICE float sinkhorn(const fm_mhc_problem &p, float logit, bool is_inside) {
  const float row_max = fm_warp_reduce(is_inside ? logit : -INFINITY, fm_maximum{}, SIDE);
  const float power = is_inside ? expf(logit - row_max) : 0;
  const float powers = row_sum(power);
  float x = is_inside ? power / powers + p.epsilon : 0;
#pragma unroll 1
  for (int iteration = 0; iteration < p.iterations; iteration++) {
    if (iteration > 0)
      x = fm_rounded_product(x, fm_fast_reciprocal(row_sum(x) + p.epsilon));
    x = fm_rounded_product(x, fm_fast_reciprocal(column_sum(x) + p.epsilon));
  }
  return x;
}

__global__ __launch_bounds__(THREADS, CTAS_PER_SM) void make_gates(const fm_mhc_problem p,
                                                                   const fm_mhc_partials partials) {
  const int64_t token = (int64_t)blockIdx.x * (THREADS / FM_WARP_SIZE) + fm_warp_index();
  const int s = p.count, i = fm_lane() / SIDE, j = fm_lane() % SIDE;
  const int part = i == PRE_ROW ? 0 : i == POST_ROW ? 1 : 2;
  const int column = part < 2 ? part * s + j : (2 + i) * s + j;
  const bool has_gate = j < s && (part < 2 || i < s) && column < p.columns;
  fm_grid_dependency_sync();
  if (token >= p.tokens)
    return;

  const float scale = has_gate ? fm_float_or(&p.scale, part, 0, 0) : 0;
  const float base = has_gate ? fm_float_or(&p.base, column, 0, 0) : 0;
  const float sum = partials.total(token, has_gate ? column : p.columns);
  const float factor = fm_rms_factor(fm_shuffle(sum, SQUARES_LANE), s * p.dim, p.norm_epsilon);
  const float logit = fmaf(sum * factor, scale, base);
  const float sigmoid = 1.0f / (1.0f + expf(-logit));
  if (has_gate && part == 0)
    *fm_gate_at(&p.pre, token, j, 0) = sigmoid + p.epsilon;
  if (!p.post.data)
    return;
  if (has_gate && part == 1)
    *fm_gate_at(&p.post, token, j, 0) = 2 * sigmoid;
  const float balanced = sinkhorn(p, logit, has_gate && part == 2);
  if (has_gate && part == 2)
    *fm_gate_at(&p.comb, token, i, j) = balanced;
}

/* A thread for each product, and for each sum of squares. */
__global__ __launch_bounds__(THREADS) void store_totals(const fm_mhc_problem p,
                                                        const fm_mhc_partials partials) {
  const int64_t at = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  const int64_t token = at / FM_MHC_SUMS;
  const int column = (int)(at % FM_MHC_SUMS);
  fm_grid_dependency_sync();
  if (token >= p.tokens || column > p.columns)
    return;
  void *to = column < p.columns ? fm_at(&p.projected, token, column) : fm_at(&p.squares, token, 0);
  *(float *)to = partials.total(token, column);
}

size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {};
  fm_plan_mhc_partials(*(const fm_mhc_problem *)problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_mhc_problem &p = *(const fm_mhc_problem *)problem;
  fm_arena arena = fm_arena_of(exec);
  const fm_mhc_partials partials = fm_plan_mhc_partials(p, exec, &arena);
  FM_TRY(fm_launch_mhc_partials(p, partials, exec));
  const int64_t threads = (int64_t)p.tokens * (p.only_projects ? FM_MHC_SUMS : FM_WARP_SIZE);
  const dim3 ctas((unsigned)fm_ceil_div(threads, THREADS));
  FM_TRY(fm_launch(p.only_projects ? store_totals : make_gates, {ctas, THREADS, 0, true}, exec, p,
                   partials));
  const fm_mix_problem collapse = fm_mhc_collapse(&p);
  return p.only_projects || p.previous_pre.data ? FM_OK : fm_mhc_mix_gpu.run(&collapse, exec);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_mhc_gpu = {"mhc.gpu", FM_BACKEND_GPU, nullptr, workspace, run};
