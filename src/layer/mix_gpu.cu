/* mHC's mix on any GPU. A thread reads one run of x and of every stream, and then writes that run
 * of every result, so the mix may be in place. With few tokens, four lanes share that work. Bound
 * by memory bandwidth. */
#include "gpu/divisor.cuh"
#include "layer/mhc.h"
#include "layer/runs.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int MOST = FM_MHC_MAX_STREAMS;

/* A thread makes TARGETS of the results, and neighbouring lanes the others. */
template <bool USUAL, int TARGETS>
__global__ __launch_bounds__(THREADS) void mix(const fm_mix_problem p, const fm_divisor runs) {
  using run = fm_run<USUAL>;
  constexpr int SHARERS = MOST / TARGETS;
  const fm_dtype dtype = p.streams.dtype;
  const int target = (int)(threadIdx.x % SHARERS);
  int64_t number = (int64_t)blockIdx.x * (THREADS / SHARERS) + threadIdx.x / SHARERS;
  const int first = (int)runs.split(number) * FM_RUN;
  const int count = number < p.tokens ? p.dim - first : 0;
  const uint32_t t = number < p.tokens ? (uint32_t)number : 0;
  if (SHARERS > 1) { /* L2 is coherent */
    fm_prefetch((const uint16_t *)fm_at(&p.streams, t, min(target, p.sources - 1)) + first);
    fm_prefetch(fm_gate_at(&p.comb, t, 0, 0));
    if (p.x.data)
      fm_prefetch(target ? (const void *)fm_gate_at(&p.post, t, 0, 0)
                         : (const uint16_t *)fm_at(&p.x, t, 0) + first);
  }
  fm_grid_dependency_sync();

  const run x = run::load(fm_at(&p.x, t, 0), dtype, first, p.x.data ? count : 0);
  run streams[MOST];
  float post[TARGETS], comb[MOST][TARGETS];
#pragma unroll
  for (int i = 0; i < MOST; i++)
    streams[i] = run::load(fm_at(&p.streams, t, i), dtype, first, i < p.sources ? count : 0);
#pragma unroll
  for (int j = 0; j < TARGETS; j++) {
    post[j] = p.x.data && target + j < p.targets ? *fm_gate_at(&p.post, t, target + j, 0) : 0;
#pragma unroll
    for (int i = 0; i < MOST; i++)
      comb[i][j] =
          i < p.sources && target + j < p.targets ? *fm_gate_at(&p.comb, t, i, target + j) : 0;
  }
  if (SHARERS > 1)
    fm_warp_sync();
#pragma unroll
  for (int j = 0; j < TARGETS; j++) {
    if (target + j >= p.targets)
      break;
    fm_run_floats sum = x.widen();
#pragma unroll
    for (float &element : sum.at)
      element *= post[j];
#pragma unroll
    for (int i = 0; i < MOST; i++)
      if (i < p.sources)
        fm_add_multiple(sum, comb[i][j], streams[i].widen());
    run::rounding(sum, dtype).store(fm_at(&p.out, t, target + j), dtype, first, count);
  }
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_mix_problem &p = *(const fm_mix_problem *)problem;
  const bool usual = fm_are_usual(p.dim, 2, {&p.streams, &p.out}) && fm_are_usual(p.dim, 1, {&p.x});
  const fm_divisor runs = fm_divisor::of(fm_ceil_div(p.dim, FM_RUN));
  const bool spreads = usual && p.targets > 1 && p.tokens * runs.value <= THREADS * exec->num_sms;
  const dim3 ctas((unsigned)fm_ceil_div(p.tokens * runs.value * (spreads ? MOST : 1), THREADS));
  return fm_launch(spreads ? mix<true, 1>
                   : usual ? mix<true, MOST>
                           : mix<false, MOST>,
                   {ctas, THREADS, 0, true}, exec, p, runs);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_mhc_mix_gpu = {"mhc_mix.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                               run};
