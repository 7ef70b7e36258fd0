/* RMSNorm on any GPU. A team of 16 to 256 threads takes a row, and each thread holds four runs of
 * it, so USUAL rows of up to 8192 elements are read once. Any other is walked in chunks, forward
 * for its squares and backward, from the cache, to scale it. D alone sets the team, and with it the
 * order of the sum. A CTA is one team, or 64 threads of smaller ones, so that a few rows still
 * spread over many SMs. Bound by memory bandwidth. */
#include "layer/rms_norm.h"
#include "layer/runs.cuh"

namespace {

constexpr int RUNS = 4;
constexpr int LEAST_TEAM = FM_LAYER_MAX_BLOCK / FM_RUN;
constexpr int LEAST_THREADS = 64, MOST_THREADS = 256;

FM_DEVICE float team_sum(float value, int team) {
  value = fm_warp_reduce(value, fm_plus{}, min(team, FM_WARP_SIZE));
  if (team <= FM_WARP_SIZE)
    return value;
  __shared__ float of_warps[MOST_THREADS / FM_WARP_SIZE];
  if (fm_lane() == 0)
    of_warps[fm_warp_index()] = value;
  __syncthreads();
  float sum = 0;
  for (int warp = 0; warp < team / FM_WARP_SIZE; warp++)
    sum += of_warps[warp];
  return sum;
}

FM_DEVICE fm_run_floats gather(const fm_view &vector, int first, int count) {
  fm_run_floats x;
  fm_with_dtype(vector.dtype, [&](auto type) {
    using codes = fm_lane_codes<decltype(type)::value, FM_RUN>;
    const auto *from = (const typename codes::element *)fm_at(&vector, first, 0);
    x = codes{fm_load_strided<sizeof(codes) / 4>(from, vector.stride[0], count)}.widen();
  });
  return x;
}

template <bool USUAL>
__global__ __launch_bounds__(MOST_THREADS) void normalize(const fm_rms_norm_problem p,
                                                          const int team) {
  using run = fm_run<USUAL>;
  constexpr int HELD = USUAL ? RUNS : 1;
  const int teammate = (int)threadIdx.x % team;
  const int row = (int)(blockIdx.x * (blockDim.x / team) + threadIdx.x / team);
  const int dim = row < p.rows ? p.dim : 0;
  const fm_vector_index index = fm_rms_norm_row(&p, min(row, p.rows - 1));
  const fm_dtype dtype = p.x.dtype;
  const int chunk = HELD * team * FM_RUN;
  int start = 0;
  const auto first = [&](int r) { return start + (r * team + teammate) * FM_RUN; };
  const auto load = [&](run(&runs)[HELD], const void *vector) {
#pragma unroll
    for (int r = 0; r < HELD; r++)
      runs[r] = run::load(vector, dtype, first(r), dim - first(r));
  };
  run x[HELD], weight[HELD] = {};
  const auto load_weight = [&] {
    if (!p.weight.data)
      return;
    if constexpr (USUAL)
      load(weight, p.weight.data);
    else
      weight[0] = {gather(p.weight, first(0), dim - first(0))};
  };
  fm_grid_dependency_sync();

  float squares = 0;
  for (;; start += chunk) {
    const bool is_last = start + chunk >= p.dim;
    load(x, fm_vector_at(&p.x, index));
    if (is_last)
      load_weight();
    if (p.residual.data) {
      run residual[HELD];
      load(residual, fm_vector_at(&p.residual, index));
#pragma unroll
      for (int r = 0; r < HELD; r++) {
        fm_run_floats sum = x[r].widen();
        const fm_run_floats addend = residual[r].widen();
#pragma unroll
        for (int i = 0; i < FM_RUN; i++)
          sum.at[i] += addend.at[i];
        x[r] = run::rounding(sum, dtype);
        x[r].store(fm_vector_at(&p.residual_out, index), dtype, first(r), dim - first(r));
      }
    }
#pragma unroll
    for (const run &held : x)
      squares = fm_add_squares(squares, held.widen());
    if (is_last)
      break;
  }
  const float factor = fm_rms_factor(team_sum(squares, team), p.dim, p.epsilon);

  for (;;) {
#pragma unroll
    for (int r = 0; r < HELD; r++) {
      fm_run_floats y = x[r].widen();
      const fm_run_floats by = weight[r].widen();
#pragma unroll
      for (int i = 0; i < FM_RUN; i++)
        y.at[i] = y.at[i] * factor * (p.weight.data ? by.at[i] : 1.0f);
      fm_store_run(p.out, dtype, index, first(r), dim - first(r), run::rounding(y, dtype));
    }
    start -= chunk;
    if (start < 0)
      break;
    load(x, p.residual.data ? fm_vector_at(&p.residual_out, index) : fm_vector_at(&p.x, index));
    load_weight();
  }
}

int team_for(int32_t dim) {
  const int64_t wanted = fm_ceil_div(dim, RUNS * FM_RUN);
  if (wanted <= LEAST_THREADS / 2)
    return (int)fm_round_up(wanted, LEAST_TEAM);
  return (int)fm_min(fm_round_up(wanted, LEAST_THREADS), MOST_THREADS);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_rms_norm_problem &p = *(const fm_rms_norm_problem *)problem;
  const int team = team_for(p.dim);
  const int threads = (int)fm_max(team, LEAST_THREADS);
  const bool usual = fm_are_usual(p.dim, 3, {&p.x, &p.residual, &p.residual_out, &p.out.values}) &&
                     fm_are_usual(p.dim, 0, {&p.weight}) &&
                     (!p.weight.data || p.weight.stride[0] == 1);
  const dim3 ctas((unsigned)fm_ceil_div(p.rows, threads / team));
  return fm_launch(usual ? normalize<true> : normalize<false>, {ctas, threads, 0, true}, exec, p,
                   team);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_rms_norm_gpu = {"rms_norm.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                                run};
