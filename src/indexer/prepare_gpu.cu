/* Preparing q and k on any GPU. D / 16 neighbouring lanes share a vector, 16 elements each, and
 * trade them by shuffles. Blocks are persistent, and load a vector while they work on the one
 * before. Bound by memory bandwidth, with the instruction rate close behind. */
#include "gpu/launch.cuh"
#include "indexer/prepare.h"
#include "quant/lane.cuh"
#include "quant/quantize.h"

namespace {

constexpr int THREADS = 256;
constexpr int RESIDENT = 3; /* blocks on a processor */
constexpr int OWN = FM_LANE_ELEMENTS;

struct norm_parameters {
  /* Four at a time and lane by lane, for wide loads that spread over the banks. */
  float4 weight[OWN / 4][FM_PREPARE_MAX_DIM / OWN];
  float4 bias[OWN / 4][FM_PREPARE_MAX_DIM / OWN];
};

/* The lanes that share a vector. */
struct team {
  int lanes, lane;

  template <class T, class Combine>
  __device__ __forceinline__ T reduce(T value, Combine combine) const {
#pragma unroll
    for (int mask = 1; mask < FM_PREPARE_MAX_DIM / OWN; mask *= 2)
      if (mask < lanes)
        value = combine(value, fm_from_lane_xor(value, mask));
    return value;
  }

  __device__ __forceinline__ float sum(fm_lane_floats x) const {
#pragma unroll
    for (int distance = 1; distance < OWN; distance *= 2)
#pragma unroll
      for (int i = 0; i < OWN; i += 2 * distance)
        x.at[i] += x.at[i + distance];
    return reduce(x.at[0], fm_add{});
  }
};

FM_DEVICE void normalize(const fm_prepare_problem &p, const norm_parameters &shared, team own,
                         fm_lane_floats &x) {
  const float share = fm_float_of((254u << 23) - fm_bits_of((float)p.dim)); /* 1 / D */
  if (p.norm == FM_NORM_LAYER) {
    const float mean = fm_rounded_product(own.sum(x), share);
#pragma unroll
    for (float &value : x.at)
      value -= mean;
  }
  fm_lane_floats squares;
#pragma unroll
  for (int i = 0; i < OWN; i++)
    squares.at[i] = fm_rounded_product(x.at[i], x.at[i]);
  const float factor = 1.0f / sqrtf(fm_rounded_product(own.sum(squares), share) + p.epsilon);
#pragma unroll
  for (int i = 0; i < OWN; i += 4) {
    const float4 weight = shared.weight[i / 4][own.lane];
    const float4 bias = shared.bias[i / 4][own.lane];
    x.at[i] = fmaf(x.at[i] * factor, weight.x, bias.x);
    x.at[i + 1] = fmaf(x.at[i + 1] * factor, weight.y, bias.y);
    x.at[i + 2] = fmaf(x.at[i + 2] * factor, weight.z, bias.z);
    x.at[i + 3] = fmaf(x.at[i + 3] * factor, weight.w, bias.w);
  }
}

/* Eight angles. */
struct angles {
  fm_packet<8, uint32_t> cos, sin;

  __device__ __forceinline__ angles(const fm_prepare_problem &p, int position, int first)
      : cos(cos.load((const uint32_t *)p.cos.data + position * p.cos.stride[0] + first, 8)),
        sin(sin.load((const uint32_t *)p.sin.data + position * p.sin.stride[0] + first, 8)) {}

  __device__ __forceinline__ void rotate(int i, float &a, float &b) const {
    const float c = fm_float_of(cos.word[i]);
    const float s = fm_float_of(sin.word[i]);
    const float turned = fmaf(a, c, -(b * s));
    b = fmaf(b, c, a * s);
    a = turned;
  }
};

FM_DEVICE void rotate(const fm_prepare_problem &p, team own, int position, fm_lane_floats &x) {
  const int first = own.lane * OWN - p.rope_start;
  const bool turns = (uint32_t)first < (uint32_t)p.rope_dim;
  if (p.interleaved) {
    if (turns) {
      const angles table(p, position, first / 2);
#pragma unroll
      for (int i = 0; i < 8; i++)
        table.rotate(i, x.at[2 * i], x.at[2 * i + 1]);
    }
    return;
  }
  /* Partner lanes swap halves, so that each holds eight whole pairs, and swap back. */
  const int half = p.rope_dim / 2;
  const bool upper = half >= OWN && (first & half);
  const auto swap = [&] {
    if (half >= OWN)
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const float taken = fm_from_lane_xor(upper ? x.at[i] : x.at[i + 8], half / OWN);
        x.at[i] = upper ? taken : x.at[i];
        x.at[i + 8] = upper ? x.at[i + 8] : taken;
      }
  };
  swap();
  if (turns) {
    const angles table(p, position, upper ? first - half + 8 : first);
#pragma unroll
    for (int i = 0; i < 8; i++)
      table.rotate(i, x.at[i], x.at[i + 8]);
  }
  swap();
}

FM_DEVICE void hadamard(team own, float scale, fm_lane_floats &x) {
#pragma unroll
  for (int distance = 1; distance < OWN; distance *= 2)
#pragma unroll
    for (int i = 0; i < OWN; i++)
      if (!(i & distance)) {
        const float low = x.at[i];
        x.at[i] = low + x.at[i + distance];
        x.at[i + distance] = low - x.at[i + distance];
      }
#pragma unroll 1
  for (int mask = 1; mask < own.lanes; mask *= 2) {
    const float sign = own.lane & mask ? -1.0f : 1.0f;
#pragma unroll
    for (float &value : x.at)
      value = fmaf(value, sign, fm_from_lane_xor(value, mask));
  }
#pragma unroll
  for (float &value : x.at)
    value = fm_rounded_product(value, scale);
}

FM_DEVICE void store_fp4(team own, const fm_lane_floats &x, fm_prepare_target target) {
  uint32_t amax = 0; /* as bits, which put NaN above infinity */
#pragma unroll
  for (const float value : x.at)
    amax = max(amax, fm_bits_of(value) & 0x7fffffff);
  amax = max(amax, fm_from_lane_xor(amax, 1));
  const bool finite = amax < fm_bits_of(INFINITY);
  const uint8_t scale = finite ? fm_fp4_scale(fm_float_of(amax)) : FM_UE8M0_NAN;
  const auto codes =
      finite ? x.to_e2m1(fm_float_of((254u - scale) << 23)) : fm_packet<2, uint8_t>{};
  if (!target.elements)
    return;
  codes.store(target.elements + own.lane * OWN / 2, OWN / 2);
  if (own.lane % 2 == 0)
    target.scales[own.lane / 2 * target.scale_stride] = scale;
}

FM_DEVICE void store(const fm_prepare_problem &p, team own, const fm_lane_floats &x,
                     fm_prepare_target target) {
  if (p.format == FM_KEYS_FP4) {
    store_fp4(own, x, target);
  } else if (p.format == FM_KEYS_FP8) {
    const float scale =
        fm_quantize_scale(own.reduce(x.largest_finite(), fm_larger{}), p.power_of_two);
    if (target.elements)
      x.to_e4m3(1.0f / scale).store(target.elements + own.lane * OWN, OWN);
    if (target.elements && own.lane == 0)
      *(float *)target.scales = scale;
  } else if (target.elements) {
    x.to_bf16().store((uint16_t *)target.elements + own.lane * OWN, OWN);
  }
}

/* A lane's part of one vector, and where that vector stands. */
template <fm_dtype TYPE> struct incoming {
  int token, head, position;
  fm_lane_codes<TYPE> x;

  __device__ __forceinline__ void load(const fm_prepare_problem &p, team own) {
    const int t = min(token, p.tokens - 1);
    x = x.load(fm_at(&p.x, t, head), own.lane * OWN, OWN);
    position = p.positions.data ? *(const int32_t *)fm_at(&p.positions, t, 0) : t;
  }
};

template <fm_dtype TYPE>
__global__ __launch_bounds__(THREADS, RESIDENT) void prepare(const fm_prepare_problem p) {
  __shared__ norm_parameters shared;
  const int thread = (int)threadIdx.x;
  const team own = {p.dim / OWN, thread & (p.dim / OWN - 1)};
  const int vector = (int)(blockIdx.x * THREADS + thread) / own.lanes;
  const int step = (int)gridDim.x * THREADS / own.lanes;
  const int token_step = step / p.heads;
  const int head_step = step % p.heads;
  incoming<TYPE> next = {vector / p.heads, vector % p.heads, 0, {}};
  next.load(p, own);
  if (p.norm && thread < p.dim) {
    const auto element = [&](const fm_view &view, float absent) {
      return view.data ? fm_load_float(fm_at(&view, thread, 0), view.dtype, 0) : absent;
    };
    (&shared.weight[thread % OWN / 4][thread / OWN].x)[thread % 4] = element(p.norm_weight, 1);
    (&shared.bias[thread % OWN / 4][thread / OWN].x)[thread % 4] = element(p.norm_bias, 0);
  }
  __syncthreads();

  while (fm_wave_any(next.token < p.tokens)) {
    fm_lane_floats x = next.x.widen();
    const int position = next.position;
    const fm_prepare_target target = next.token < p.tokens
                                         ? fm_prepare_target_of(&p, next.token, next.head)
                                         : fm_prepare_target{};
    const bool wraps = next.head + head_step >= p.heads;
    next.token += token_step + wraps;
    next.head += head_step - (wraps ? p.heads : 0);
    next.load(p, own);

    const bool masked = p.rope_dim && (uint32_t)position >= (uint32_t)p.table_rows;
    if (p.norm)
      normalize(p, shared, own, x);
    if (p.rope_dim && p.table_rows)
      rotate(p, own, masked ? 0 : position, x);
    if (masked)
      x = {};
    if (p.hadamard_scale != 0)
      hadamard(own, p.hadamard_scale, x);
    store(p, own, x, target);
  }
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_prepare_problem &p = *(const fm_prepare_problem *)problem;
  const int64_t blocks = fm_ceil_div((int64_t)p.tokens * p.heads * (p.dim / OWN), THREADS);
  const auto kernel = p.x.dtype == FM_F32    ? prepare<FM_F32>
                      : p.x.dtype == FM_BF16 ? prepare<FM_BF16>
                                             : prepare<FM_F16>;
  return fm_launch(kernel,
                   {dim3((unsigned)fm_min(blocks, RESIDENT * exec->gpu_processors)), THREADS, 0},
                   exec, p);
}

} // namespace

const fm_kernel fm_indexer_prepare_gpu = {"indexer_prepare.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                          run};
