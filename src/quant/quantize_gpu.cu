/* FP8 quantization on any GPU. A team of up to a wave takes one block of a row, 16 elements a
 * lane at a time, and keeps its first 16 in registers, so blocks of up to 16 * FM_WAVE are read
 * once. Bound by memory bandwidth. */
#include "gpu/launch.cuh"
#include "quant/lane.cuh"
#include "quant/quantize.h"

namespace {

constexpr int THREADS = 256;
constexpr int STEP = 16;

template <fm_dtype TYPE>
FM_DEVICE fm_lane_floats<STEP> load(const void *row, int first, int count) {
  return fm_lane_codes<TYPE, STEP>::load(row, first, count).widen();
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

    const fm_lane_floats<STEP> head = load<TYPE>(x, first, end - first);
    float amax = head.largest_finite();
    for (int at = first + team * STEP; at < end; at += team * STEP)
      amax = fmaxf(amax, load<TYPE>(x, at, end - at).largest_finite());
    const float scale = fm_quantize_scale(fm_wave_reduce(amax, fm_larger{}, team), p.power_of_two);
    if (task < teams && fm_lane() % team == 0)
      ((float *)fm_quantize_row(&p, &p.scales, row))[block * p.scales.stride[3]] = scale;

    const float factor = 1.0f / scale;
    head.to_e4m3(factor).store(out + first, end - first);
    for (int at = first + team * STEP; at < end; at += team * STEP)
      load<TYPE>(x, at, end - at).to_e4m3(factor).store(out + at, end - at);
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
