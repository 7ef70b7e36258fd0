/* RoPE on any GPU. A team has a thread for each run of a vector, or in place for each run that
 * turns. A USUAL team takes four heads of a token, which share its angles, unless there are few. A
 * thread reads the other halves of its pairs itself, so in place the CTA meets before it writes.
 * Bound by memory bandwidth. */
#ifndef FM_LAYER_ROPE_CUH
#define FM_LAYER_ROPE_CUH

#include "gpu/divisor.cuh"
#include "layer/rope.h"
#include "layer/runs.cuh"

namespace fm_rope_teams {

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

/* x and y are neighbours. */
FM_DEVICE void turn_pair(float &x, float &y, float cos, float sin) {
  const float turned = fmaf(x, cos, fm_rounded_product(y, -sin));
  y = fmaf(y, cos, fm_rounded_product(x, sin));
  x = turned;
}

template <int HEADS>
FM_DEVICE void rotate(const fm_rope_problem &p, int token, int head, int position, int d,
                      const float (&factors)[HEADS], fm_run<true> (&x)[HEADS]) {
  fm_run<true> across[HEADS];
#pragma unroll
  for (int h = 0; h < HEADS; h++)
    across[h] = fm_run<true>::load(fm_at(&p.x, token, head + h), FM_BF16,
                                   p.rope_start + pairing(p, d).other,
                                   p.interleaved ? 0 : p.heads - (head + h));
  const angles by = load_angles(p, position, d);
#pragma unroll
  for (int h = 0; h < HEADS; h++) {
    const fm_run_floats own = x[h].widen(), others = across[h].widen();
    fm_run_floats y;
#pragma unroll
    for (int i = 0; i < FM_RUN; i++)
      y.at[i] = factors[h] * fmaf(own.at[i], by.cos.at[i],
                                  (p.interleaved ? own.at[i ^ 1] : others.at[i]) * by.sin.at[i]);
    x[h] = fm_run<true>::rounding(y, FM_BF16);
  }
}

FM_DEVICE void rotate(const fm_rope_problem &p, int token, int head, int position, int d,
                      const float (&factors)[1], fm_run<false> (&x)[1]) {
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
  x[0] = fm_run<false>::rounding(fm_times(y, factors[0]), p.x.dtype);
}

/* The team's size is a power of two. */
template <class Run, int HEADS>
FM_DEVICE void find_factors(const fm_rope_problem &p, int team, const Run (&x)[HEADS],
                            float (&factors)[HEADS]) {
  __shared__ float of_warps[HEADS][THREADS / FM_WARP_SIZE];
#pragma unroll
  for (int h = 0; h < HEADS; h++) {
    factors[h] =
        fm_warp_reduce(fm_add_squares(0, x[h].widen()), fm_plus{}, min(team, FM_WARP_SIZE));
    if (fm_lane() == 0)
      of_warps[h][fm_warp_index()] = factors[h];
  }
  __syncthreads();
#pragma unroll
  for (int h = 0; h < HEADS; h++) {
    float squares = team < FM_WARP_SIZE ? factors[h] : 0;
    for (int warp = 0; warp < team / FM_WARP_SIZE; warp++)
      squares += of_warps[h][((int)threadIdx.x & -team) / FM_WARP_SIZE + warp];
    factors[h] = fm_rms_factor(squares, p.dim, p.epsilon);
  }
}

template <bool USUAL, int HEADS, bool NORMALIZES>
FM_DEVICE void rotate_heads(const fm_rope_problem &p, const teams &t, unsigned cta) {
  using run = fm_run<USUAL>;
  const fm_dtype dtype = p.x.dtype;
  const int team = t.size.quotient((int)threadIdx.x);
  const int teammate = (int)threadIdx.x - team * t.size.value;
  const int first = t.start + teammate * FM_RUN;
  int64_t number = (int64_t)cta * t.in_a_cta + team;
  const int head = (int)t.of_a_token.split(number) * HEADS;
  const bool exists = team < t.in_a_cta && number < p.tokens;
  const int token = exists ? (int)number : 0;
  const auto dim_of = [&](int h) { return exists && head + h < p.heads ? p.dim : 0; };
  if (HEADS == 1 && exists && first < p.dim) { /* L2 is coherent */
    fm_prefetch((const char *)fm_at(&p.x, token, head) + first * p.x.element_size);
    if (p.positions.data)
      fm_prefetch(fm_at(&p.positions, token, 0));
    else if (teammate < 2)
      fm_prefetch(teammate ? fm_at(&p.sin, token, 0) : fm_at(&p.cos, token, 0));
  }
  fm_grid_dependency_sync();

  run x[HEADS];
#pragma unroll
  for (int h = 0; h < HEADS; h++)
    x[h] = run::load(fm_at(&p.x, token, head + h), dtype, first, dim_of(h) - first);
  const int position = fm_rope_position(&p.positions, token);
  const bool lacks = fm_rope_lacks(&p, position);
  float factors[HEADS];
#pragma unroll
  for (float &factor : factors)
    factor = 1;
  if (NORMALIZES)
    find_factors(p, t.size.value, x, factors);
  if (lacks) {
#pragma unroll
    for (run &held : x)
      held = fm_filled_run<USUAL>(fm_rope_filler(position), dtype);
  } else if (exists && (!USUAL || turns(p, first - p.rope_start))) {
    rotate(p, token, head, position, first - p.rope_start, factors, x);
  } else if (NORMALIZES) {
#pragma unroll
    for (int h = 0; h < HEADS; h++)
      x[h] = run::rounding(fm_times(x[h].widen(), factors[h]), dtype);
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

struct plan {
  bool usual;
  int heads; /* of a team */
  teams of;
  unsigned ctas;

  plan(const fm_rope_problem &p, bool may_be_usual, const fm_exec *exec) {
    usual = may_be_usual && fm_are_usual(p.dim, 2, {&p.x, &p.out.values}) &&
            p.rope_dim % (2 * FM_RUN) == 0;
    const bool leaves_rest = p.in_place && !p.normalizes;
    const int start = leaves_rest ? p.rope_start / FM_RUN * FM_RUN : 0;
    const int end = leaves_rest ? p.rope_start + p.rope_dim : p.dim;
    const int runs = (int)fm_ceil_div(fm_round_up(end - start, 1 << p.out.block_bits), FM_RUN);
    const int size = p.normalizes ? 1 << fm_bits_to_hold(runs) : runs;
    const bool is_small = (int64_t)p.tokens * p.heads * size <= 4 * THREADS * exec->num_sms;
    heads = usual && !is_small ? USUAL_HEADS : 1;
    of = {start, THREADS / size, fm_divisor32::of(size),
          fm_divisor::of(fm_ceil_div(p.heads, heads))};
    ctas = (unsigned)fm_ceil_div(p.tokens * of.of_a_token.value, of.in_a_cta);
  }

  /* Returns choose(USUAL, HEADS, NORMALIZES), which it passes as types. */
  template <class Choose> auto kernel(bool normalizes, Choose choose) const {
    const auto with = [&](auto is_usual, auto count) {
      return normalizes ? choose(is_usual, count, std::true_type{})
                        : choose(is_usual, count, std::false_type{});
    };
    const std::integral_constant<int, 1> one;
    return heads > 1 ? with(std::true_type{}, std::integral_constant<int, USUAL_HEADS>{})
           : usual   ? with(std::true_type{}, one)
                     : with(std::false_type{}, one);
  }
};

} // namespace fm_rope_teams

#endif
