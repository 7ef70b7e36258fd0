/* Gathering from a cache on any GPU. A warp takes a row, eight elements a lane at a time, and has
 * all of it in flight before it decodes any. Bound by memory bandwidth. */
#include "gpu/launch.cuh"
#include "kv_cache/cache.cuh"
#include "kv_cache/gather.h"

namespace {

constexpr int THREADS = 128;
constexpr int WARPS = THREADS / FM_WARP_SIZE;
constexpr int RUN = FM_KV_PACKET;
constexpr int STEP = RUN * FM_WARP_SIZE;
constexpr int STEPS = FM_KV_MAX_DIM / STEP;

using code_run = fm_packet<RUN / 4, uint8_t>; /* of which FP4 fills half */

/* WHOLE rows consist of whole runs, and start on 16-byte boundaries. */
template <bool WHOLE> __global__ __launch_bounds__(THREADS) void gather(const fm_gather_problem p) {
  const int64_t i = (int64_t)blockIdx.x * WARPS + fm_warp_index();
  if (i >= p.rows)
    return;
  const int32_t slot = fm_gather_slot(&p, i);
  uint16_t *out = (uint16_t *)fm_at(&p.out, i, 0);
  const int lane_first = fm_lane() * RUN;
  if (slot < 0) {
    for (int first = lane_first; first < p.cache.dim; first += STEP)
      fm_kv_packet{}.store<WHOLE>(out + first, p.cache.dim - first);
    return;
  }

  const fm_kv_row row = fm_kv_locate(&p.cache, slot);
  const int code_count = p.cache.codes;
  const int tail_count = p.cache.dim - code_count;
  const bool fp4 = p.cache.encoding.fp4;
  fm_kv_packet tail[STEPS] = {};
  code_run codes[STEPS] = {};
  float scales[STEPS] = {};
#pragma unroll
  for (int step = 0, first = lane_first; step < STEPS; step++, first += STEP)
    if (first < tail_count)
      tail[step] = fm_kv_packet::load<WHOLE>(fm_kv_tail(&p.cache, row) + first, tail_count - first);
#pragma unroll
  for (int step = 0, first = lane_first; step < STEPS; step++, first += STEP)
    if (first < code_count)
      codes[step] = fp4 ? code_run{{*(const uint32_t *)(row.data + first / 2)}}
                        : code_run::load<WHOLE>(row.data + first, code_count - first);
#pragma unroll
  for (int step = 0, first = lane_first; step < STEPS; step++, first += STEP)
    if (first < code_count)
      scales[step] = fm_kv_scale(&p.cache, row, first, fm_gather_scale(&p));

#pragma unroll
  for (int step = 0, first = lane_first; step < STEPS; step++, first += STEP)
    if (const uint32_t *words = codes[step].word; first < code_count)
      (fp4 ? fm_widen_fp4_codes(words[0], scales[step])
           : fm_widen_codes(words[0], words[1], scales[step]))
          .template store<WHOLE>(out + first, code_count - first);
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
                   {dim3((unsigned)fm_ceil_div(p.rows, WARPS)), THREADS, 0}, exec, p);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_kv_gather_gpu = {"kv_gather.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                                 run};
