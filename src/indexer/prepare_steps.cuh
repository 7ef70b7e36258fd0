/* The steps of preparation on a GPU. A team of neighbouring lanes shares a vector. Each holds a few
 * runs of 8 elements, placed so that RoPE's pairs stay within a lane, and the lanes exchange by
 * shuffles for the reductions and the Hadamard transform. */
#ifndef FM_INDEXER_PREPARE_STEPS_CUH
#define FM_INDEXER_PREPARE_STEPS_CUH

#include "gpu/convert.cuh"
#include "indexer/prepare.h"
#include "quant/quantize.h"

namespace fm_prepare_steps {

constexpr int RUN = 8;
using run_floats = fm_lane_floats<RUN>;

/* Any D and R, and any alignment. */
struct general_team {
  static constexpr int RUNS = 2;
  static constexpr bool ALIGNED = false;
  int lanes;
  int gap; /* from one of a lane's runs to the next */

  __device__ __forceinline__ explicit general_team(const fm_prepare_problem &p)
      : lanes(p.dim / (RUNS * RUN)), gap(p.interleaved ? RUN : max(p.rope_dim / 2, RUN)) {}
};

/* D of 128 and R of 64, as the models have them. */
struct model_team {
  static constexpr int RUNS = 4;
  static constexpr bool ALIGNED = true;
  static constexpr int lanes = 4, gap = 32;

  __device__ __forceinline__ explicit model_team(const fm_prepare_problem &) {}
};

/* A lane's part of a vector. */
template <class Team> struct vector : Team {
  using Team::gap, Team::lanes, Team::RUNS;
  run_floats runs[RUNS];

  __device__ __forceinline__ explicit vector(const fm_prepare_problem &p) : Team(p), runs{} {}

  __device__ __forceinline__ int lane() const { return fm_lane() & (lanes - 1); }
  __device__ __forceinline__ int start(int r) const {
    const int within_gap = lane() & (gap / RUN - 1);
    return ((lane() - within_gap) * RUNS + within_gap) * RUN + r * gap;
  }

  /* visit(element, its run, its index in the run) */
  template <class Visit> __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < RUNS * RUN; i++)
      visit(runs[i / RUN].at[i % RUN], i / RUN, i % RUN);
  }

  /* Visits the butterfly distances from RUN up: across(mask) for those between lanes, and
   * within(low run, high run) for those between runs. */
  template <class Across, class Within>
  __device__ __forceinline__ void for_each_distance(Across across, Within within) const {
    int mask = 1;
#pragma unroll 1 + Team::ALIGNED
    for (; mask < gap / RUN; mask *= 2)
      across(mask);
#pragma unroll
    for (int apart = 1; apart < RUNS; apart *= 2)
#pragma unroll
      for (int r = 0; r < RUNS; r++)
        if (!(r & apart))
          within(r, r | apart);
#pragma unroll 1
    for (; mask < lanes; mask *= 2)
      across(mask);
  }

  template <class Term> __device__ __forceinline__ float sum(Term term) const {
    float sums[RUNS];
#pragma unroll
    for (int r = 0; r < RUNS; r++) {
      const auto pair = [&](int i) { return term(runs[r].at[i]) + term(runs[r].at[i + 1]); };
      sums[r] = (pair(0) + pair(2)) + (pair(4) + pair(6));
    }
    for_each_distance(
        [&](int mask) {
#pragma unroll
          for (int r = 0; r < RUNS; r++)
            sums[r] += fm_shuffle_xor(sums[r], mask);
        },
        [&](int low, int high) { sums[low] += sums[high]; });
    return sums[0];
  }
};

/* Shared memory. */
struct norm_parameters {
  alignas(16) float weight[FM_PREPARE_MAX_DIM], bias[FM_PREPARE_MAX_DIM];
};

template <class Team>
FM_DEVICE void normalize(const fm_prepare_problem &p, const norm_parameters &shared,
                         vector<Team> &x) {
  const float share =
      fm_float_of((254u << 23) - fm_bits_of((float)(x.lanes * Team::RUNS * RUN))); /* 1 / D */
  if (p.norm == FM_NORM_LAYER) {
    const float mean = fm_rounded_product(x.sum([](float value) { return value; }), share);
    x.for_each([&](float &value, int, int) { value -= mean; });
  }
  const float squares = x.sum([](float value) { return fm_rounded_product(value, value); });
  const float factor = 1.0f / sqrtf(fm_rounded_product(squares, share) + p.epsilon);
#pragma unroll
  for (int r = 0; r < Team::RUNS; r++) {
    using floats = fm_lane_codes<FM_F32, RUN>;
    const run_floats weight = floats::load<true>(shared.weight, x.start(r), RUN).widen();
    const run_floats bias = floats::load<true>(shared.bias, x.start(r), RUN).widen();
#pragma unroll
    for (int i = 0; i < RUN; i++)
      x.runs[r].at[i] = fmaf(x.runs[r].at[i] * factor, weight.at[i], bias.at[i]);
  }
}

/* The eight angles of the two runs that a lane rotates, if it rotates any. */
template <class Team> struct rotation {
  bool out_of_range, is_padding, rotates;
  fm_lane_floats<4> cos[2], sin[2];

  FM_DEVICE int first_run(const fm_prepare_problem &p) {
    return Team::RUNS > 2 && p.rope_start ? 2 : 0;
  }

  __device__ __forceinline__ void load(const fm_prepare_problem &p, const vector<Team> &x,
                                       int position, fm_dtype dtype) {
    const int first = x.start(first_run(p)) - p.rope_start;
    out_of_range = fm_prepare_lacks(&p, position);
    is_padding = position < 0;
    rotates = !out_of_range && (uint32_t)first < (uint32_t)p.rope_dim;
    if (!rotates) {
      cos[0] = cos[1] = sin[0] = sin[1] = {}; /* so that no earlier ones stay in registers */
      return;
    }
    fm_with_dtype(dtype, [&](auto type) {
      using codes = fm_lane_codes<decltype(type)::value, 4>;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int at = p.interleaved ? (first + half * x.gap) >> 1 : first + 4 * half;
        const auto four_of = [&](const fm_view &table) {
          const auto *row =
              (const typename codes::element *)table.data + position * table.stride[0];
          return codes::template load<Team::ALIGNED>(row, at, 4).widen();
        };
        cos[half] = four_of(p.cos);
        sin[half] = four_of(p.sin);
      }
    });
  }

  __device__ __forceinline__ void rotate_pair(int i, float &a, float &b) const {
    const float c = cos[i / 4].at[i % 4];
    const float s = sin[i / 4].at[i % 4];
    const float rotated = fmaf(a, c, -(b * s));
    b = fmaf(b, c, a * s);
    a = rotated;
  }

  __device__ __forceinline__ void rotate_runs(bool interleaved, run_floats *two) const {
    if (interleaved)
#pragma unroll
      for (int i = 0; i < RUN; i++)
        rotate_pair(i, two[i / 4].at[i % 4 * 2], two[i / 4].at[i % 4 * 2 + 1]);
    else
#pragma unroll
      for (int i = 0; i < RUN; i++)
        rotate_pair(i, two[0].at[i], two[1].at[i]);
  }

  __device__ __forceinline__ void apply(const fm_prepare_problem &p, vector<Team> &x) const {
#pragma unroll
    for (int r = 0; r < Team::RUNS; r += 2)
      if (rotates && r == first_run(p)) {
        rotate_runs(p.interleaved, &x.runs[r]);
        fm_fence_operand(x.runs[r].at); /* else the branches merge and index registers */
      }
    if (fm_warp_any(out_of_range))
      x.for_each([&](float &value, int, int) {
        value = out_of_range ? fm_prepare_filler(-is_padding) : value;
      });
  }
};

FM_DEVICE void butterfly(float &low, float &high) {
  const float sum = low + high;
  high = low - high;
  low = sum;
}

template <class Team> FM_DEVICE void hadamard(vector<Team> &x, float scale) {
#pragma unroll
  for (int distance = 1; distance < RUN; distance *= 2)
    x.for_each([&](float &value, int r, int i) {
      if (!(i & distance))
        butterfly(value, x.runs[r].at[i | distance]);
    });
  x.for_each_distance(
      [&](int mask) {
        const float sign = x.lane() & mask ? -1.0f : 1.0f;
        x.for_each([&](float &value, int, int) {
          value = fmaf(value, sign, fm_shuffle_xor(value, mask));
        });
      },
      [&](int low, int high) {
#pragma unroll
        for (int i = 0; i < RUN; i++)
          butterfly(x.runs[low].at[i], x.runs[high].at[i]);
      });
  x.for_each([&](float &value, int, int) { value = fm_rounded_product(value, scale); });
}

template <class Team> FM_DEVICE void store_fp4(vector<Team> &x, fm_prepare_target target) {
  float run_amax[Team::RUNS] = {};
  x.for_each(
      [&](float value, int r, int) { run_amax[r] = fm_max_or_nan(run_amax[r], fabsf(value)); });
#pragma unroll
  for (int r = 0; r < Team::RUNS; r++)
    run_amax[r] = fm_max_or_nan(run_amax[r], fm_shuffle_xor(run_amax[r], 1));
  uint32_t scales = 0;
  fm_packet<1, uint8_t> codes[Team::RUNS];
#pragma unroll
  for (int r = 0; r < Team::RUNS; r++) {
    /* A block of 32 is four lanes' runs if the gap leaves it, and otherwise both runs of two. */
    const float amax = fm_max_or_nan(
        run_amax[r], x.gap >= FM_FP4_BLOCK ? fm_shuffle_xor(run_amax[r], 2) : run_amax[r ^ 1]);
    const uint32_t scale = fm_fp4_scale(amax);
    codes[r].word[0] =
        x.runs[r].to_e2m1(fm_float_of((254 - scale) << 23)).word[0] & (amax < INFINITY ? ~0u : 0);
    scales += (amax < INFINITY ? scale : FM_UE8M0_NAN) << 8 * r;
  }
  if (!target.elements)
    return;
#pragma unroll
  for (int r = 0; r < Team::RUNS; r++)
    codes[r].template store<Team::ALIGNED>(target.elements + x.start(0) / 2 + r * x.gap / 2,
                                           RUN / 2);
  /* The lanes that share a block take one of its runs' scales each. */
  const int r = x.lane() % Team::RUNS;
  target.scales[(uint32_t)x.start(r) / FM_FP4_BLOCK * target.scale_stride] =
      (uint8_t)(scales >> 8 * r);
}

template <class Team>
FM_DEVICE void store_fp8(vector<Team> &x, fm_prepare_target target, bool power_of_two) {
  float amax = 0;
#pragma unroll
  for (int r = 0; r < Team::RUNS; r++)
    amax = fmaxf(amax, x.runs[r].largest_finite());
  const float scale = fm_quantize_scale(fm_warp_reduce(amax, fm_maximum{}, x.lanes), power_of_two);
  const float factor = 1.0f / scale;
  if (!target.elements)
    return;
#pragma unroll
  for (int r = 0; r < Team::RUNS; r++)
    x.runs[r].to_e4m3(factor).template store<Team::ALIGNED>(target.elements + x.start(r), RUN);
  if (x.lane() == 0)
    *(float *)target.scales = scale;
}

template <class Team>
FM_DEVICE void store(const fm_prepare_problem &p, vector<Team> &x, fm_prepare_target target) {
  if (p.format == FM_KEYS_FP4)
    store_fp4(x, target);
  else if (p.format == FM_KEYS_FP8)
    store_fp8(x, target, p.power_of_two);
  else if (target.elements)
#pragma unroll
    for (int r = 0; r < Team::RUNS; r++)
      fm_narrow<FM_BF16>(x.runs[r]).template store<Team::ALIGNED>(
          (uint16_t *)target.elements + x.start(r), RUN);
}

} // namespace fm_prepare_steps

#endif
