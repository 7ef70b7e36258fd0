/* mHC's mix on any GPU. A thread reads one run of x and of every stream, and then writes that run
 * of every result, so the mix may be in place. Bound by memory bandwidth. */
#include "gpu/divisor.cuh"
#include "layer/mhc.h"
#include "layer/runs.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int MOST = FM_MHC_MAX_STREAMS;

template <bool USUAL>
__global__ __launch_bounds__(THREADS) void mix(const fm_mix_problem p, const fm_divisor runs) {
  using run = fm_run<USUAL>;
  const fm_dtype dtype = p.streams.dtype;
  int64_t t = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  const int first = (int)runs.split(t) * FM_RUN;
  const int count = p.dim - first;
  fm_grid_dependency_sync();
  if (t >= p.tokens)
    return;

  const run x = run::load(fm_at(&p.x, t, 0), dtype, first, p.x.data ? count : 0);
  run streams[MOST];
  float post[MOST], comb[MOST][MOST];
#pragma unroll
  for (int i = 0; i < MOST; i++) {
    streams[i] = run::load(fm_at(&p.streams, t, i), dtype, first, i < p.sources ? count : 0);
    post[i] = p.x.data && i < p.targets ? *fm_gate_at(&p.post, t, i, 0) : 0;
#pragma unroll
    for (int j = 0; j < MOST; j++)
      comb[i][j] = i < p.sources && j < p.targets ? *fm_gate_at(&p.comb, t, i, j) : 0;
  }
#pragma unroll
  for (int j = 0; j < MOST; j++) {
    if (j >= p.targets)
      break;
    fm_run_floats sum = x.widen();
#pragma unroll
    for (float &element : sum.at)
      element *= post[j];
#pragma unroll
    for (int i = 0; i < MOST; i++)
      if (i < p.sources)
        fm_add_multiple(sum, comb[i][j], streams[i].widen());
    run::rounding(sum, dtype).store(fm_at(&p.out, t, j), dtype, first, count);
  }
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_mix_problem &p = *(const fm_mix_problem *)problem;
  const bool usual = fm_are_usual(p.dim, 2, {&p.streams, &p.out}) && fm_are_usual(p.dim, 1, {&p.x});
  const fm_divisor runs = fm_divisor::of(fm_ceil_div(p.dim, FM_RUN));
  const dim3 ctas((unsigned)fm_ceil_div(p.tokens * runs.value, THREADS));
  return fm_launch(usual ? mix<true> : mix<false>, {ctas, THREADS, 0, true}, exec, p, runs);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_mhc_mix_gpu = {"mhc_mix.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                               run};
