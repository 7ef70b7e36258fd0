/* FP8 quantization on any GPU. A team of up to a wave takes one block of a row, 16 elements a
 * lane at a time, and keeps its first 16 in registers, so blocks of up to 16 * FM_WAVE are read
 * once. Bound by memory bandwidth. */
#include "gpu/launch.cuh"
#include "gpu/numeric.cuh"
#include "gpu/packet.cuh"
#include "quant/quantize.h"

namespace {

constexpr int THREADS = 256;
constexpr int STEP = 16;

struct values {
  float at[STEP];
};

template <fm_dtype TYPE> FM_DEVICE values load(const void *row, int first, int count) {
  values x;
  if constexpr (TYPE == FM_F32) {
    const auto packet = fm_packet<STEP, uint32_t>::load((const uint32_t *)row + first, count);
#pragma unroll
    for (int i = 0; i < STEP; i++)
      x.at[i] = fm_float_of(packet.word[i]);
  } else {
    const auto packet = fm_packet<STEP / 2, uint16_t>::load((const uint16_t *)row + first, count);
#pragma unroll
    for (int i = 0; i < STEP; i++) {
      const uint16_t code = (uint16_t)(packet.word[i / 2] >> i % 2 * 16);
      x.at[i] = TYPE == FM_BF16 ? fm_bf16_to_float(code) : fm_f16_to_float(code);
    }
  }
  return x;
}

/* x * 0 + x turns the infinities into NaN, which fmaxf passes over and e4m3 can hold. */
FM_DEVICE float finite_or_nan(float x) { return fmaf(x, 0.0f, x); }

FM_DEVICE float largest_magnitude(const values &x, float amax) {
#pragma unroll
  for (float value : x.at)
    amax = fmaxf(amax, fabsf(finite_or_nan(value)));
  return amax;
}

FM_DEVICE void store(uint8_t *to, int count, const values &x, float factor) {
  fm_packet<STEP / 4, uint8_t> codes = {};
#pragma unroll
  for (int i = 0; i < STEP; i += 2)
    codes.word[i / 4] |=
        fm_pack_e4m3(finite_or_nan(x.at[i]) * factor, finite_or_nan(x.at[i + 1]) * factor)
        << i % 4 * 8;
  codes.store(to, count);
}

template <fm_dtype TYPE>
__global__ __launch_bounds__(THREADS) void quantize(const fm_quantize_problem p,
                                                    const int team_bits) {
  const int team = 1 << team_bits;
  const int64_t teams = p.rows * p.blocks;
  for (int64_t base = (int64_t)blockIdx.x * THREADS; base >> team_bits < teams;
       base += (int64_t)gridDim.x * THREADS) {
    const int64_t task = (base + threadIdx.x) >> team_bits;
    const int64_t row = fm_quotient(task, p.blocks);
    const int64_t block = task - row * p.blocks;
    const int first = (int)(block * p.block_size) + fm_lane() % team * STEP;
    const int end = task < teams ? (int)fm_min((block + 1) * p.block_size, p.width) : 0;
    const void *x = fm_quantize_row(&p, &p.x, row);
    uint8_t *out = (uint8_t *)fm_quantize_row(&p, &p.out, row);

    const values head = load<TYPE>(x, first, end - first);
    float amax = largest_magnitude(head, 0);
    for (int at = first + team * STEP; at < end; at += team * STEP)
      amax = largest_magnitude(load<TYPE>(x, at, end - at), amax);
    const float scale = fm_quantize_scale(fm_wave_reduce(amax, fm_larger{}, team), p.power_of_two);
    if (task < teams && fm_lane() % team == 0)
      ((float *)fm_quantize_row(&p, &p.scales, row))[block * p.scales.stride[3]] = scale;

    const float factor = 1.0f / scale;
    store(out + first, end - first, head, factor);
    for (int at = first + team * STEP; at < end; at += team * STEP)
      store(out + at, end - at, load<TYPE>(x, at, end - at), factor);
  }
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_quantize_problem &p = *(const fm_quantize_problem *)problem;
  int team_bits = 0;
  while (1 << team_bits < FM_WAVE && STEP << team_bits < p.block_size)
    team_bits++;
  const int64_t blocks = fm_ceil_div(p.rows * p.blocks, THREADS >> team_bits);
  const auto kernel = p.x.dtype == FM_F32    ? quantize<FM_F32>
                      : p.x.dtype == FM_BF16 ? quantize<FM_BF16>
                                             : quantize<FM_F16>;
  return fm_launch(kernel, {dim3((unsigned)fm_min(blocks, 1 << 22)), THREADS, 0}, exec, p,
                   team_bits);
}

} // namespace

const fm_kernel fm_quantize_gpu = {"quantize.gpu", FM_BACKEND_GPU, nullptr, nullptr, run};
