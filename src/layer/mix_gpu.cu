/* mHC's mix on any GPU. A thread reads one run of x and of every stream, and then writes that run
 * of every result, so the mix may be in place. Bound by memory bandwidth. */
#include "gpu/divisor.cuh"
#include "layer/mhc.h"
#include "layer/runs.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int RUN = 4; /* in the usual kernel; longer ones are no faster for many tokens */
constexpr int MOST = FM_MHC_MAX_STREAMS;

__global__ __launch_bounds__(THREADS) void mix_any(const fm_mix_problem p, const fm_divisor runs) {
  using run = fm_run<false>;
  const fm_dtype dtype = p.streams.dtype;
  int64_t t = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  const int first = (int)runs.split(t) * FM_RUN;
  const int count = p.dim - first;
  fm_grid_dependency_sync();
  if (t >= p.tokens)
    return;

  const run x = run::load(fm_at(&p.x, t, 0), dtype, first, p.x.data ? count : 0);
  run streams[MOST];
#pragma unroll
  for (int i = 0; i < MOST; i++)
    streams[i] = run::load(fm_at(&p.streams, t, i), dtype, first, i < p.sources ? count : 0);
#pragma unroll 1
  for (int j = 0; j < p.targets; j++) {
    fm_run_floats sum = fm_times(x.widen(), p.x.data ? *fm_gate_at(&p.post, t, j, 0) : 0);
#pragma unroll
    for (int i = 0; i < MOST; i++)
      if (i < p.sources)
        fm_add_multiple(sum, *fm_gate_at(&p.comb, t, i, j), streams[i].widen());
    run{sum}.store(fm_at(&p.out, t, j), dtype, first, count);
  }
}

/* Four streams of bf16 under dense gates, to four with x or to one without. */
struct usual_mix {
  const uint16_t *streams, *x;
  const fm_packet<MOST, uint32_t> *comb, *post;
  uint16_t *out;
  fm_divisor32 ctas; /* of a token */
  int32_t dim, x_pitch, stream_pitches[2], out_pitches[2];
};

template <int TARGETS> __global__ __launch_bounds__(THREADS) void mix_usual(const usual_mix p) {
  using codes = fm_lane_codes<FM_BF16, RUN>;
  const int64_t t = p.ctas.quotient((int)blockIdx.x);
  const int first = (p.ctas.remainder((int)blockIdx.x) * THREADS + (int)threadIdx.x) * RUN;
  fm_grid_dependency_sync();
  if (first >= p.dim)
    return;

  codes x = {}, streams[MOST];
  fm_packet<MOST, uint32_t> post = {}, comb[TARGETS];
#pragma unroll
  for (int i = 0; i < MOST; i++)
    streams[i] = codes::template load<true>(p.streams + t * p.stream_pitches[0],
                                            first + i * p.stream_pitches[1], RUN);
  if (TARGETS > 1) {
    x = codes::template load<true>(p.x + t * p.x_pitch, first, RUN);
    post = p.post[t];
  }
#pragma unroll
  for (int j = 0; j < TARGETS; j++)
    comb[j] = p.comb[t * TARGETS + j];
#pragma unroll
  for (int j = 0; j < TARGETS; j++) {
    fm_lane_floats<RUN> sum = fm_times(x.widen(), fm_float_of(post.word[j]));
#pragma unroll
    for (int i = 0, at = j; i < MOST; i++, at += TARGETS)
      fm_add_multiple(sum, fm_float_of(comb[at / MOST].word[at % MOST]), streams[i].widen());
    fm_narrow<FM_BF16>(sum).template store<true>(
        p.out + t * p.out_pitches[0] + (first + j * p.out_pitches[1]), RUN);
  }
}

bool are_dense(const fm_mix_problem &p, const fm_view &gates, int columns) {
  return (p.tokens == 1 || gates.stride[0] == MOST * columns) && gates.stride[1] == columns &&
         (columns == 1 || gates.stride[2] == 1) && fm_rows_aligned(&gates, 0, 16);
}

bool is_usual(const fm_mix_problem &p) {
  return p.sources == MOST && p.targets == (p.x.data ? MOST : 1) &&
         fm_are_usual(p.dim, 2, {&p.streams, &p.out}) && fm_are_usual(p.dim, 1, {&p.x}) &&
         fm_have_small_strides(MOST, {&p.streams, &p.x, &p.out}) &&
         are_dense(p, p.comb, p.targets) && (!p.x.data || are_dense(p, p.post, 1));
}

fm_status launch_usual(const fm_mix_problem &p, const fm_exec *exec) {
  using gates = const fm_packet<MOST, uint32_t>;
  const usual_mix args = {(const uint16_t *)p.streams.data,
                          (const uint16_t *)p.x.data,
                          (gates *)p.comb.data,
                          (gates *)p.post.data,
                          (uint16_t *)p.out.data,
                          fm_divisor32::of((int32_t)fm_ceil_div(p.dim, THREADS * RUN)),
                          p.dim,
                          (int32_t)p.x.stride[0],
                          {(int32_t)p.streams.stride[0], (int32_t)p.streams.stride[1]},
                          {(int32_t)p.out.stride[0], (int32_t)p.out.stride[1]}};
  return fm_launch(p.x.data ? mix_usual<MOST> : mix_usual<1>,
                   {dim3((unsigned)p.tokens * args.ctas.value), THREADS, 0, true}, exec, args);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_mix_problem &p = *(const fm_mix_problem *)problem;
  if (is_usual(p))
    return launch_usual(p, exec);
  const fm_divisor runs = fm_divisor::of(fm_ceil_div(p.dim, FM_RUN));
  const dim3 ctas((unsigned)fm_ceil_div(p.tokens * runs.value, THREADS));
  return fm_launch(mix_any, {ctas, THREADS, 0, true}, exec, p, runs);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_mhc_mix_gpu = {"mhc_mix.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                               run};
