/* Gathering from a cache on any GPU. A wave takes a row, eight elements a lane at a time, and has
 * all of it in flight before it decodes any. Bound by memory bandwidth. */
#include "attention/gather.h"
#include "gpu/launch.cuh"
#include "gpu/numeric.cuh"
#include "gpu/packet.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int WAVES = THREADS / FM_WAVE;
constexpr int RUN = 8;
constexpr int STEP = RUN * FM_WAVE;
constexpr int STEPS = FM_KV_MAX_DIM / STEP;
constexpr int CODE_STEPS = (FM_V32_DIM - FM_KV_TAIL) / STEP; /* hold either format's codes */

using e4m3_run = fm_packet<RUN / 4, uint8_t>;
using bf16_run = fm_packet<RUN / 2, uint16_t>;

FM_DEVICE bf16_run decode(e4m3_run codes, float scale) {
  bf16_run values;
#pragma unroll
  for (int i = 0; i < RUN / 2; i++) {
    const uint32_t halves = fm_e4m3_pair_to_f16(codes.word[i / 2] >> i % 2 * 16);
    values.word[i] = fm_pack_bf16(fm_widen_f16((uint16_t)halves) * scale,
                                  fm_widen_f16((uint16_t)(halves >> 16)) * scale);
  }
  return values;
}

/* WHOLE rows consist of whole runs, and start on 16-byte boundaries. */
template <bool WHOLE> __global__ __launch_bounds__(THREADS) void gather(const fm_gather_problem p) {
  const int64_t i = (int64_t)blockIdx.x * WAVES + fm_wave_index();
  if (i >= p.rows)
    return;
  const int32_t slot = fm_gather_slot(&p, i);
  uint16_t *out = (uint16_t *)fm_at(&p.out, i, 0);
  const int lane_first = fm_lane() * RUN;
  if (slot < 0) {
    for (int first = lane_first; first < p.cache.dim; first += STEP)
      bf16_run{}.store<WHOLE>(out + first, p.cache.dim - first);
    return;
  }

  const fm_kv_row row = fm_kv_locate(&p.cache, slot);
  const int code_count = fm_kv_codes(&p.cache);
  const int tail_count = p.cache.dim - code_count;
  bf16_run tail[STEPS] = {};
  e4m3_run codes[CODE_STEPS] = {};
  float scales[CODE_STEPS] = {};
#pragma unroll
  for (int step = 0, first = lane_first; step < STEPS; step++, first += STEP)
    if (first < tail_count)
      tail[step] = bf16_run::load<WHOLE>(fm_kv_tail(&p.cache, row) + first, tail_count - first);
#pragma unroll
  for (int step = 0, first = lane_first; step < CODE_STEPS; step++, first += STEP)
    if (first < code_count)
      codes[step] = e4m3_run::load<WHOLE>(row.data + first, RUN);
#pragma unroll
  for (int step = 0, first = lane_first; step < CODE_STEPS; step++, first += STEP)
    if (first < code_count)
      scales[step] = fm_kv_scale(&p.cache, row, first);

#pragma unroll
  for (int step = 0, first = lane_first; step < CODE_STEPS; step++, first += STEP)
    if (first < code_count)
      decode(codes[step], scales[step]).store<WHOLE>(out + first, RUN);
#pragma unroll
  for (int step = 0, first = lane_first; step < STEPS; step++, first += STEP)
    if (first < tail_count)
      tail[step].store<WHOLE>(out + code_count + first, tail_count - first);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_gather_problem &p = *(const fm_gather_problem *)problem;
  const bool whole =
      p.cache.dim % RUN == 0 && fm_kv_rows_aligned(&p.cache, 16) && fm_rows_aligned(&p.out, 1, 16);
  return fm_launch(whole ? gather<true> : gather<false>,
                   {dim3((unsigned)fm_ceil_div(p.rows, WAVES)), THREADS, 0}, exec, p);
}

} // namespace

const fm_kernel fm_kv_gather_gpu = {"kv_gather.gpu", FM_BACKEND_GPU, nullptr, nullptr, run};
