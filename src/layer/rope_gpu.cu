/* RoPE on any GPU. A team has a thread for each run of a vector, or in place for each run that
 * turns. A USUAL team takes four heads of a token, which share its angles. A thread reads the other
 * halves of its pairs itself, so in place the CTA meets before it writes. Bound by memory
 * bandwidth. */
#include "gpu/divisor.cuh"
#include "layer/rope.h"
#include "layer/runs.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int USUAL_HEADS = 4;

struct teams {
  int start; /* the first element of a vector that they take */
  int in_a_cta;
  fm_divisor32 size;
  fm_divisor of_a_token;
};

/* For each element of a run, as fm_lay_out_angles has them. */
struct angles {
  fm_run_floats cos, sin;
};

/* Where element d of those that turn has its angle and the other of its pair. */
struct pairing {
  int angle, other;
  bool is_first;

  __device__ __forceinline__ pairing(const fm_rope_problem &p, int d) {
    const int pairs = p.rope_dim / 2;
    is_first = p.interleaved ? d % 2 == 0 : d < pairs;
    angle = p.interleaved ? d / 2 : is_first ? d : d - pairs;
    other = p.interleaved ? d ^ 1 : is_first ? d + pairs : d - pairs;
  }
};

FM_DEVICE bool turns(const fm_rope_problem &p, int d) { return (uint32_t)d < (uint32_t)p.rope_dim; }

/* Of a run that turns as a whole, from element d of those that do. */
FM_DEVICE angles load_angles(const fm_rope_problem &p, int position, int d) {
  const pairing pair(p, d);
  const auto load = [&](const fm_view &table) {
    return fm_load_floats<false, FM_RUN>(fm_at(&table, position, 0), table.dtype,
                                         pair.angle / FM_RUN * FM_RUN, FM_RUN);
  };
  const fm_run_floats cos = load(p.cos), sin = load(p.sin);
  const bool is_upper = pair.angle % FM_RUN;
  angles by;
#pragma unroll
  for (int i = 0; i < FM_RUN; i++) {
    const auto own = [&](const fm_run_floats &eight) {
      return !p.interleaved ? eight.at[i] : is_upper ? eight.at[4 + i / 2] : eight.at[i / 2];
    };
    const bool is_first = p.interleaved ? i % 2 == 0 : pair.is_first;
    by.cos.at[i] = own(cos);
    by.sin.at[i] = own(sin) * (is_first ? -p.sign : p.sign);
  }
  return by;
}

FM_DEVICE void rotate(const fm_rope_problem &p, int token, int head, int position, int d,
                      fm_run<true> (&x)[USUAL_HEADS]) {
  if (!turns(p, d))
    return;
  fm_run<true> across[USUAL_HEADS];
#pragma unroll
  for (int h = 0; h < USUAL_HEADS; h++)
    across[h] = fm_run<true>::load(fm_at(&p.x, token, head + h), FM_BF16,
                                   p.rope_start + pairing(p, d).other,
                                   p.interleaved ? 0 : p.heads - (head + h));
  const angles by = load_angles(p, position, d);
#pragma unroll
  for (int h = 0; h < USUAL_HEADS; h++) {
    const fm_run_floats own = x[h].widen(), others = across[h].widen();
    fm_run_floats y;
#pragma unroll
    for (int i = 0; i < FM_RUN; i++)
      y.at[i] = fmaf(own.at[i], by.cos.at[i],
                     (p.interleaved ? own.at[i ^ 1] : others.at[i]) * by.sin.at[i]);
    x[h] = fm_run<true>::rounding(y, FM_BF16);
  }
}

FM_DEVICE void rotate(const fm_rope_problem &p, int token, int head, int position, int d,
                      fm_run<false> (&x)[1]) {
  fm_run_floats y = x[0].widen();
#pragma unroll
  for (int i = 0; i < FM_RUN; i++)
    if (turns(p, d + i)) {
      const pairing pair(p, d + i);
      const float other =
          fm_load_wide(fm_at(&p.x, token, head), p.x.dtype, p.rope_start + pair.other);
      const float sin =
          fm_float_or(&p.sin, position, pair.angle, 0) * (pair.is_first ? -p.sign : p.sign);
      y.at[i] = fmaf(y.at[i], fm_float_or(&p.cos, position, pair.angle, 0), other * sin);
    }
  x[0] = fm_run<false>::rounding(y, p.x.dtype);
}

template <bool USUAL>
__global__ __launch_bounds__(THREADS) void rotate_heads(const fm_rope_problem p, const teams t) {
  using run = fm_run<USUAL>;
  constexpr int HEADS = USUAL ? USUAL_HEADS : 1;
  const fm_dtype dtype = p.x.dtype;
  const int team = t.size.quotient((int)threadIdx.x);
  const int teammate = (int)threadIdx.x - team * t.size.value;
  const int first = t.start + teammate * FM_RUN;
  int64_t number = (int64_t)blockIdx.x * t.in_a_cta + team;
  const int head = (int)t.of_a_token.split(number) * HEADS;
  const bool exists = team < t.in_a_cta && number < p.tokens;
  const int token = exists ? (int)number : 0;
  const auto dim_of = [&](int h) { return exists && head + h < p.heads ? p.dim : 0; };
  fm_grid_dependency_sync();

  run x[HEADS];
#pragma unroll
  for (int h = 0; h < HEADS; h++)
    x[h] = run::load(fm_at(&p.x, token, head + h), dtype, first, dim_of(h) - first);
  const int position = fm_rope_position(&p.positions, token);
  const bool lacks = fm_rope_lacks(&p, position);
  if (lacks) {
    fm_run_floats filler;
#pragma unroll
    for (float &element : filler.at)
      element = fm_rope_filler(position);
#pragma unroll
    for (run &held : x)
      held = run::rounding(filler, dtype);
  } else if (exists) {
    rotate(p, token, head, position, first - p.rope_start, x);
  }
  if (p.in_place && !(USUAL && p.interleaved))
    __syncthreads();

#pragma unroll
  for (int h = 0; h < HEADS; h++)
    fm_store_run(p.out, dtype, {{token, head + h, 0}}, first, dim_of(h) - first, x[h]);
  if (p.in_place && lacks) /* the runs that the team left out */
#pragma unroll 1
    for (int h = 0; h < HEADS; h++)
#pragma unroll 1
      for (int d = teammate * FM_RUN; d < dim_of(h); d += t.size.value * FM_RUN)
        if (d < t.start || d >= t.start + t.size.value * FM_RUN)
          x[0].store(fm_at(&p.x, token, head + h), dtype, d, p.dim - d);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_rope_problem &p = *(const fm_rope_problem *)problem;
  const bool usual =
      fm_are_usual(p.dim, 2, {&p.x, &p.out.values}) && p.rope_dim % (2 * FM_RUN) == 0;
  const int start = p.in_place ? p.rope_start / FM_RUN * FM_RUN : 0;
  const int end = p.in_place ? p.rope_start + p.rope_dim : p.dim;
  const int size = (int)fm_ceil_div(fm_round_up(end - start, 1 << p.out.block_bits), FM_RUN);
  const teams t = {start, THREADS / size, fm_divisor32::of(size),
                   fm_divisor::of(fm_ceil_div(p.heads, usual ? USUAL_HEADS : 1))};
  const dim3 ctas((unsigned)fm_ceil_div(p.tokens * t.of_a_token.value, t.in_a_cta));
  return fm_launch(usual ? rotate_heads<true> : rotate_heads<false>, {ctas, THREADS, 0, true}, exec,
                   p, t);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_rope_gpu = {"rope.gpu", FM_BACKEND_GPU, nullptr, nullptr, run};
