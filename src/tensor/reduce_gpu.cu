/* Reductions on any GPU. A thread reads runs of 16 bytes the way that x is densest, so that a run
 * is either terms of one result or one term each of several. A team of threads strides over a
 * result's terms. When results are few, CTAs split the terms too, and a second kernel combines
 * their partials. Bound by memory bandwidth. */
#include "core/arena.h"
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"
#include "tensor/modes.cuh"
#include "tensor/reduce.h"

namespace {

constexpr int THREADS = 256;
constexpr int IN_FLIGHT = 4;
/* Several results take more registers. */
template <bool ONE_RESULT> constexpr int CTAS_PER_SM = ONE_RESULT ? 5 : 3;
constexpr int LONG = 32 * IN_FLIGHT; /* runs of terms, past which a team's reduction would show */

/* Results and terms are counted in runs. */
struct job {
  fm_reduce_problem p;
  fm_divided_modes modes;
  int64_t results, terms;
  int run = 1, team_bits = 0, splits = 1;
  fm_summary *partials = nullptr; /* [splits, p.results], if there are several */
};

FM_DEVICE void store(const job &work, int64_t result, fm_summary summary) {
  float values[FM_SOURCE];
  fm_summary_values(&work.p, summary, values);
#pragma unroll
  for (int i = 0; i < FM_SOURCE; i++)
    if (const fm_strided &out = work.p.tensors[i]; out.data)
      ((float *)out.data)[work.modes.offset(FM_KEPT, out, (int32_t)result)] = values[i];
}

/* Member 0 gets the result. The `size` members are `apart` threads from each other. */
FM_DEVICE fm_summary reduce_team(fm_summary own, int member, int size, int apart) {
  __shared__ fm_summary summaries[THREADS];
  if (size * apart > FM_WARP_SIZE) {
    __syncthreads();
    summaries[threadIdx.x] = own;
    __syncthreads();
    const int in_warp = max(FM_WARP_SIZE / apart, 1);
    for (int other = in_warp; member < in_warp && other < size; other += in_warp)
      own = fm_combine_summaries(own, summaries[threadIdx.x + other * apart]);
    size = in_warp;
  }
  for (int mask = apart; mask < size * apart; mask *= 2)
    own =
        fm_combine_summaries(own, {fm_shuffle_xor(own.sum, mask), fm_shuffle_xor(own.squares, mask),
                                   fm_shuffle_xor(own.max, mask), fm_shuffle_xor(own.min, mask)});
  return own;
}

template <fm_dtype TYPE, int RUN> struct loaded_run {
  using codes = fm_lane_codes<TYPE, RUN == 1 ? 2 : RUN>;
  using element = typename codes::element;
  codes held = {};

  __device__ __forceinline__ void load(const element *from) {
    if constexpr (RUN == 1)
      held.codes.word[0] = *from;
    else
      held = codes::template load<true>(from, 0, RUN);
  }

  template <int RESULTS>
  __device__ __forceinline__ void add_to(fm_summary (&summaries)[RESULTS]) const {
    const auto values = held.widen();
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      fm_summary &s = summaries[i % RESULTS];
      const float x = values.at[i];
      s = {s.sum + x, fmaf(x, x, s.squares), fmaxf(s.max, x), fminf(s.min, x)};
    }
  }
};

/* RESULTS is 1 or RUN. */
template <fm_dtype TYPE, int RUN, int RESULTS>
__global__
__launch_bounds__(THREADS,
                  CTAS_PER_SM<RESULTS == 1>) void summarize(const __grid_constant__ job work) {
  using run = loaded_run<TYPE, RUN>;
  const fm_strided &x = work.p.tensors[FM_SOURCE];
  const int team = 1 << work.team_bits;
  const int teams = THREADS >> work.team_bits;
  const int thread = (int)threadIdx.x;
  const int member = work.p.along_terms ? thread % team : thread / teams;
  const int64_t result =
      ((int64_t)blockIdx.x * teams + (work.p.along_terms ? thread / team : thread % teams)) *
      RESULTS;
  const bool exists = result < work.p.results;
  const auto *base =
      (const typename run::element *)x.data + work.modes.offset(FM_KEPT, x, (int32_t)result);
  const int64_t inner_stride = fm_inner_stride(&work.p.modes, FM_REDUCED, &x);
  const bool has_one_mode = work.modes.first[FM_REDUCED + 1] - work.modes.first[FM_REDUCED] <= 1;
  const auto address = [&](int64_t runs) {
    const int64_t term = runs * (RUN / RESULTS);
    if (has_one_mode)
      return base + term * inner_stride;
    return base + (work.p.terms <= INT32_MAX ? work.modes.offset(FM_REDUCED, x, (int32_t)term)
                                             : work.modes.offset(FM_REDUCED, x, term));
  };

  fm_summary summaries[RESULTS];
#pragma unroll
  for (fm_summary &summary : summaries)
    summary = fm_summary_of_nothing();
  const int64_t step = (int64_t)team * work.splits;
  int64_t term = exists ? (int64_t)blockIdx.y * team + member : work.terms;
  for (; term + (IN_FLIGHT - 1) * step < work.terms; term += IN_FLIGHT * step) {
    const typename run::element *from[IN_FLIGHT];
    run runs[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      from[i] = address(term + i * step);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++)
      runs[i].load(from[i]);
#pragma unroll
    for (const run &loaded : runs)
      loaded.add_to(summaries);
  }
  for (; term < work.terms; term += step) {
    run last;
    last.load(address(term));
    last.add_to(summaries);
  }

#pragma unroll
  for (int i = 0; i < RESULTS; i++) {
    const fm_summary whole =
        reduce_team(summaries[i], member, team, work.p.along_terms ? 1 : teams);
    if (exists && member == 0 && work.splits > 1)
      work.partials[blockIdx.y * work.p.results + result + i] = whole;
    else if (exists && member == 0)
      store(work, result + i, whole);
  }
}

/* A team for each result. */
__global__ __launch_bounds__(THREADS) void combine_splits(const __grid_constant__ job work) {
  fm_grid_dependency_sync();
  const int team = 1 << work.team_bits;
  const int teams = THREADS >> work.team_bits;
  const int member = (int)threadIdx.x / teams;
  const int64_t result = (int64_t)blockIdx.x * teams + threadIdx.x % teams;
  fm_summary whole = fm_summary_of_nothing();
#pragma unroll 4
  for (int split = member; result < work.p.results && split < work.splits; split += team)
    whole = fm_combine_summaries(whole, work.partials[split * work.p.results + result]);
  whole = reduce_team(whole, member, team, teams);
  if (member == 0 && result < work.p.results)
    store(work, result, whole);
}

int bits_of_team(int64_t wanted, int most) { return fm_bits_to_hold(fm_clamp(wanted, 1, most)); }

int64_t ctas_for(int64_t results, int team_bits) {
  return fm_ceil_div(results, THREADS >> team_bits);
}

job plan(const void *problem, const fm_exec *exec, fm_arena *arena) {
  const fm_reduce_problem &p = *(const fm_reduce_problem *)problem;
  const fm_strided &x = p.tensors[FM_SOURCE];
  const int dense_group = p.along_terms ? FM_REDUCED : FM_KEPT;
  const int run = 16 / (int)fm_dtype_size(x.dtype);
  job work = {p, fm_divided_modes::of(p.modes), p.results, p.terms};
  if (fm_inner_size(&p.modes, dense_group) > 1 &&
      fm_has_aligned_runs(&p.modes, &x, p.modes.first[dense_group + 1] - 1, run))
    work.run = run;
  (p.along_terms ? work.terms : work.results) /= work.run;

  const int64_t resident =
      (int64_t)(p.along_terms ? CTAS_PER_SM<true> : CTAS_PER_SM<false>)*exec->num_sms;
  /* Along the results, a team only makes up for too few of them. */
  const int64_t needed = fm_ceil_div(resident * THREADS, work.results);
  const int most = p.along_terms ? THREADS : THREADS >> bits_of_team(work.results, 16);
  const int64_t wanted = p.along_terms ? THREADS : needed;
  work.team_bits = bits_of_team(
      fm_min(wanted, work.terms / (work.terms > LONG ? 4 * IN_FLIGHT : IN_FLIGHT)), most);
  const int64_t walk = work.terms >> work.team_bits;
  const int64_t filling =
      fm_min(resident / ctas_for(work.results, work.team_bits), walk / (2 * (int64_t)IN_FLIGHT));
  const int64_t chain = walk * (p.along_terms ? work.run : 1); /* of a thread, if it is not split */
  work.splits =
      (int)fm_clamp(fm_max(filling, fm_ceil_div(chain, 2 * FM_LONGEST_CHAIN)), 1, 1 << 15);
  if (work.splits > 1)
    work.partials = (fm_summary *)fm_arena_take(arena, work.splits * p.results, sizeof(fm_summary));
  return work;
}

template <fm_dtype TYPE> auto kernel_for(const job &work) {
  constexpr int RUN = TYPE == FM_F32 ? 4 : 8;
  if (work.run == 1)
    return summarize<TYPE, 1, 1>;
  return work.p.along_terms ? summarize<TYPE, RUN, 1> : summarize<TYPE, RUN, RUN>;
}

size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena arena = {};
  plan(problem, exec, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  job work = plan(problem, exec, &arena);
  const fm_dtype dtype = work.p.tensors[FM_SOURCE].dtype;
  const auto narrow = dtype == FM_BF16 ? kernel_for<FM_BF16>(work) : kernel_for<FM_F16>(work);
  const dim3 ctas((unsigned)ctas_for(work.results, work.team_bits), work.splits);
  FM_TRY(fm_launch(dtype == FM_F32 ? kernel_for<FM_F32>(work) : narrow, {ctas, THREADS, 0}, exec,
                   work));
  if (work.splits == 1)
    return FM_OK;
  work.team_bits = bits_of_team(work.splits / IN_FLIGHT, THREADS);
  return fm_launch(combine_splits,
                   {(unsigned)ctas_for(work.p.results, work.team_bits), THREADS, 0, true}, exec,
                   work);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_reduce_gpu = {"reduce.gpu", FM_BACKEND_GPU, nullptr, workspace,
                                              run};
