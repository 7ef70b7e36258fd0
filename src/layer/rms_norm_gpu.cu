/* RMSNorm on any GPU. A team of 16 to 256 threads takes a row, and each thread holds four runs of
 * it, so USUAL rows of up to 8192 elements are read once. Any other is walked in chunks, forward
 * for its squares and backward, from the cache, to scale it. D alone sets the team, and with it the
 * order of the sum. A CTA is one team, or 64 threads of smaller ones, so that a few rows still
 * spread over many SMs. A few long rows get four threads for each teammate. Bound by memory
 * bandwidth. */
#include "gpu/divisor.cuh"
#include "layer/rms_norm.h"
#include "layer/runs.cuh"

namespace {

constexpr int RUNS = 4;
constexpr int LEAST_TEAM = FM_LAYER_MAX_BLOCK / FM_RUN;
constexpr int LEAST_THREADS = 64, MOST_THREADS = 256;

struct teams {
  fm_divisor32 size, inner[2];
  int in_a_cta;
};

/* Adds a teammate's SPREAD sums, then the warps' lane by lane, and then the lanes'. */
template <int SPREAD> FM_DEVICE float team_sum(float value, int team) {
  if (team > FM_WARP_SIZE) {
    __shared__ float of_threads[SPREAD * MOST_THREADS];
    of_threads[threadIdx.x] = value;
    __syncthreads();
    value = 0;
#pragma unroll
    for (int first = 0; first < MOST_THREADS; first += FM_WARP_SIZE) {
      float sum = 0;
#pragma unroll
      for (int r = 0; r < SPREAD; r++)
        sum += first < team ? of_threads[r * team + first + fm_lane()] : 0;
      value += sum;
    }
  }
  return fm_warp_reduce(value, fm_plus{}, min(team, FM_WARP_SIZE));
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

/* If SPREAD, each of a row's runs has a thread of its own. */
template <bool USUAL, bool SPREAD = false>
__global__ __launch_bounds__(SPREAD ? RUNS *MOST_THREADS
                                    : MOST_THREADS) void normalize(const fm_rms_norm_problem p,
                                                                   const teams of) {
  using run = fm_run<USUAL>;
  constexpr int HELD = USUAL && !SPREAD ? RUNS : 1;
  const int team = SPREAD ? (int)blockDim.x : of.size.value;
  const int teammate = SPREAD ? (int)threadIdx.x : of.size.remainder((int)threadIdx.x);
  const int row =
      SPREAD ? (int)blockIdx.x : (int)blockIdx.x * of.in_a_cta + of.size.quotient((int)threadIdx.x);
  const int dim = SPREAD || row < p.rows ? p.dim : 0;
  const int line = of.inner[1].quotient(min(row, p.rows - 1));
  const int plane = of.inner[0].quotient(line);
  const fm_vector_index index = {
      {plane, line - plane * p.inner[0], min(row, p.rows - 1) - line * p.inner[1]}};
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
  if (SPREAD && first(0) < dim) { /* L2 is coherent */
    fm_prefetch((const uint16_t *)fm_vector_at(&p.x, index) + first(0));
    if (p.residual.data)
      fm_prefetch((const uint16_t *)fm_vector_at(&p.residual, index) + first(0));
    if (p.weight.data)
      fm_prefetch((const uint16_t *)p.weight.data + first(0));
  }
  fm_grid_dependency_sync();

  float squares = 0;
  for (;; start += chunk) {
    const bool is_last = SPREAD || start + chunk >= p.dim;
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
      squares += fm_add_squares(0, held.widen());
    if (is_last)
      break;
  }
  const float factor =
      fm_rms_factor(team_sum<SPREAD ? RUNS : 1>(squares, of.size.value), p.dim, p.epsilon);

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
    if (SPREAD || start < 0)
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
  const teams of = {fm_divisor32::of(team),
                    {fm_divisor32::of(p.inner[0]), fm_divisor32::of(p.inner[1])},
                    threads / team};
  if (usual && team > FM_WARP_SIZE && p.dim <= RUNS * team * FM_RUN && p.rows <= 2 * exec->num_sms)
    return fm_launch(normalize<true, true>, {dim3((unsigned)p.rows), RUNS * team, 0, true}, exec, p,
                     of);
  const dim3 ctas((unsigned)fm_ceil_div(p.rows, of.in_a_cta));
  return fm_launch(usual ? normalize<true> : normalize<false>, {ctas, threads, 0, true}, exec, p,
                   of);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_rms_norm_gpu = {"rms_norm.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                                run};
