/* RMSNorm on any GPU. A team of 16 to 256 threads takes a row, and each thread holds four runs of
 * it, so USUAL rows of up to 8192 elements are read once. Any other is walked in chunks, forward
 * for its squares and backward, from the cache, to scale it. A CTA is one team, or 64 threads of
 * smaller ones, so that a few rows still spread over many SMs. A matrix of USUAL rows that fill
 * several warps has a kernel of its own. Bound by memory bandwidth.
 *
 * D alone sets the order of the sum. With several warps, it is taken over each segment, which has
 * a run for each lane. Lane i collects the segments i, i + FM_WARP_SIZE and so on. */
#include "gpu/divisor.cuh"
#include "layer/rms_norm.h"
#include "layer/runs.cuh"

namespace {

constexpr int RUNS = 4;
constexpr int LEAST_TEAM = FM_LAYER_MAX_BLOCK / FM_RUN;
constexpr int LEAST_THREADS = 64, MOST_THREADS = 256;
constexpr int SEGMENT = FM_WARP_SIZE * FM_RUN, LONGEST_HELD = RUNS * MOST_THREADS * FM_RUN;

struct teams {
  fm_divisor32 size;
  int in_a_cta;
};

template <bool USUAL> FM_DEVICE float segment_squares(const fm_run<USUAL> &run) {
  return fm_warp_reduce(fm_add_squares(0, run.widen()), fm_plus{});
}

template <bool USUAL>
FM_DEVICE fm_run<USUAL> sum_of(const fm_run<USUAL> &a, const fm_run<USUAL> &b, fm_dtype dtype) {
  fm_run_floats sum = a.widen();
  fm_add_multiple(sum, 1, b.widen());
  return fm_run<USUAL>::rounding(sum, dtype);
}

template <bool USUAL>
FM_DEVICE fm_run<USUAL> scaled(const fm_run<USUAL> &x, float factor, const fm_run<USUAL> &weight,
                               fm_dtype dtype) {
  return fm_run<USUAL>::rounding(fm_times(fm_times(x.widen(), factor), weight.widen()), dtype);
}

/* Of several warps, only one has something in any lane. */
FM_DEVICE float team_sum(float value, int team) {
  if (team > FM_WARP_SIZE) {
    __shared__ float of_threads[MOST_THREADS];
    of_threads[threadIdx.x] = value;
    __syncthreads();
    value = 0;
    for (int first = 0; first < team; first += FM_WARP_SIZE)
      value += of_threads[first + fm_lane()];
  }
  return fm_warp_reduce(value, fm_plus{}, min(team, FM_WARP_SIZE));
}

template <bool USUAL>
__global__ __launch_bounds__(MOST_THREADS) void normalize(const fm_rms_norm_problem p,
                                                          const teams of) {
  using run = fm_run<USUAL>;
  constexpr int HELD = USUAL ? RUNS : 1;
  const int team = of.size.value;
  const int teammate = of.size.remainder((int)threadIdx.x);
  const int row = (int)blockIdx.x * of.in_a_cta + of.size.quotient((int)threadIdx.x);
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
  run x[HELD], weight[HELD];
#pragma unroll
  for (run &held : weight)
    held = fm_filled_run<USUAL>(1, FM_BF16);
  const auto load_weight = [&] {
    if (!p.weight.data)
      return;
    if constexpr (USUAL)
      load(weight, p.weight.data);
    else
      weight[0] = {fm_gather_run(p.weight, first(0), dim - first(0))};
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
        x[r] = sum_of(x[r], residual[r], dtype);
        x[r].store(fm_vector_at(&p.residual_out, index), dtype, first(r), dim - first(r));
      }
    }
#pragma unroll
    for (int r = 0; r < HELD; r++)
      if (team <= FM_WARP_SIZE)
        squares += fm_add_squares(0, x[r].widen());
      else if (const float sum = segment_squares(x[r]);
               first(r) / SEGMENT % FM_WARP_SIZE == fm_lane())
        squares += sum;
    if (is_last)
      break;
  }
  const float factor = fm_rms_factor(team_sum(squares, team), p.dim, p.epsilon);

  for (;;) {
#pragma unroll
    for (int r = 0; r < HELD; r++)
      fm_store_run(p.out, dtype, index, first(r), dim - first(r),
                   scaled(x[r], factor, weight[r], dtype));
    start -= chunk;
    if (start < 0)
      break;
    load(x, p.residual.data ? fm_vector_at(&p.residual_out, index) : fm_vector_at(&p.x, index));
    load_weight();
  }
}

struct matrix {
  const uint16_t *x, *weight, *residual;
  uint16_t *residual_out;
  int32_t x_pitch, residual_pitch, residual_out_pitch, dim;
  float epsilon;
  fm_layer_output out;
};

template <int HELD, bool ADDS, bool QUANTIZES>
__global__ __launch_bounds__(LONGEST_HELD / FM_RUN / HELD) void normalize_matrix(const matrix p) {
  using run = fm_run<true>;
  __shared__ float segments[LONGEST_HELD / SEGMENT];
  const int64_t row = blockIdx.x;
  const auto first = [](int r) { return (int)(r * blockDim.x + threadIdx.x) * FM_RUN; };
  const auto load = [&](const uint16_t *vector, int r) {
    return run::load(vector, FM_BF16, first(r), p.dim - first(r));
  };
  fm_grid_dependency_sync();

  run x[HELD], residual[HELD], weight[HELD];
#pragma unroll
  for (int r = 0; r < HELD; r++) {
    x[r] = load(p.x + row * p.x_pitch, r);
    if (ADDS)
      residual[r] = load(p.residual + row * p.residual_pitch, r);
    weight[r] = p.weight ? load(p.weight, r) : fm_filled_run<true>(1, FM_BF16);
  }
#pragma unroll
  for (int r = 0; r < HELD; r++) {
    if (ADDS) {
      x[r] = sum_of(x[r], residual[r], FM_BF16);
      x[r].store(p.residual_out + row * p.residual_out_pitch, FM_BF16, first(r), p.dim - first(r));
    }
    if (const float squares = segment_squares(x[r]); fm_lane() == 0)
      segments[first(r) / SEGMENT] = squares;
  }
  __syncthreads();
  const float squares =
      fm_warp_reduce(fm_lane() * SEGMENT < p.dim ? segments[fm_lane()] : 0, fm_plus{});
  const float factor = fm_rms_factor(squares, p.dim, p.epsilon);
#pragma unroll
  for (int r = 0; r < HELD; r++) {
    const run y = scaled(x[r], factor, weight[r], FM_BF16);
    if (QUANTIZES)
      fm_quantize_run(p.out, {{row, 0, 0}}, first(r), p.dim - first(r), y);
    else
      y.store((uint16_t *)p.out.values.data + row * p.out.values.stride[0], FM_BF16, first(r),
              p.dim - first(r));
  }
}

template <int HELD> fm_status launch_matrix(const fm_rms_norm_problem &p, const fm_exec *exec) {
  const matrix args = {(const uint16_t *)p.x.data,
                       (const uint16_t *)p.weight.data,
                       (const uint16_t *)p.residual.data,
                       (uint16_t *)p.residual_out.data,
                       (int32_t)p.x.stride[0],
                       (int32_t)p.residual.stride[0],
                       (int32_t)p.residual_out.stride[0],
                       p.dim,
                       p.epsilon,
                       p.out};
  void (*const kernels[2][2])(matrix) = {
      {normalize_matrix<HELD, false, false>, normalize_matrix<HELD, false, true>},
      {normalize_matrix<HELD, true, false>, normalize_matrix<HELD, true, true>}};
  const int threads = (int)fm_ceil_div(p.dim, HELD * SEGMENT) * FM_WARP_SIZE;
  return fm_launch(kernels[p.residual.data != nullptr][p.out.block_bits != 0],
                   {dim3((unsigned)p.rows), threads, 0, true}, exec, args);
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
  if (usual && team > FM_WARP_SIZE && p.dim <= LONGEST_HELD && p.inner[0] * p.inner[1] == 1 &&
      fm_have_small_strides(1, {&p.x, &p.residual, &p.residual_out}))
    return p.rows <= 2 * exec->num_sms ? launch_matrix<1>(p, exec) : launch_matrix<2>(p, exec);
  const teams of = {fm_divisor32::of(team), threads / team};
  const dim3 ctas((unsigned)fm_ceil_div(p.rows, of.in_a_cta));
  return fm_launch(usual ? normalize<true> : normalize<false>, {ctas, threads, 0, true}, exec, p,
                   of);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_rms_norm_gpu = {"rms_norm.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                                run};
