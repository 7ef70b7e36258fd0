/* Conversion to and from FNUZ on any GPU. While a thread's two packets of 16 codes are in flight,
 * it fills one entry of a lookup table in shared memory. Bound by memory bandwidth. The scales have
 * a launch of their own, a thread for each. */
#include "gpu/divisor.cuh"
#include "gpu/launch.cuh"
#include "gpu/vector.cuh"
#include "quant/fnuz.h"

namespace {

constexpr int THREADS = 256; /* one for each code */
constexpr int PACKETS = 2;
using packet = fm_packet<4, uint8_t>;

__global__ __launch_bounds__(THREADS) void convert_values(const fm_fnuz_problem p,
                                                          const fm_divisor packets_across) {
  packet codes[PACKETS];
  uint8_t *to[PACKETS];
  int counts[PACKETS];
#pragma unroll
  for (int i = 0; i < PACKETS; i++) {
    int64_t row = ((int64_t)blockIdx.x * PACKETS + i) * THREADS + threadIdx.x;
    const int first = (int)packets_across.split(row) * (int)sizeof(packet);
    counts[i] = row < p.rows.count ? (int)p.rows.width - first : 0;
    codes[i] = packet::load((const uint8_t *)fm_row_at(&p.rows, &p.x, row) + first, counts[i]);
    to[i] = (uint8_t *)fm_row_at(&p.rows, &p.out, row) + first;
  }
  __shared__ uint8_t table[THREADS];
  table[threadIdx.x] = fm_fnuz_code(p.mapping, (uint8_t)threadIdx.x);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < PACKETS; i++) {
#pragma unroll
    for (uint32_t &word : codes[i].word)
      word = table[word & 255] | table[word >> 8 & 255] << 8 | table[word >> 16 & 255] << 16 |
             (uint32_t)table[word >> 24] << 24;
    codes[i].store(to[i], counts[i]);
  }
}

__global__ __launch_bounds__(THREADS) void convert_scales(const fm_fnuz_problem p,
                                                          const fm_divisor width) {
  int64_t row = (int64_t)blockIdx.x * THREADS + threadIdx.x;
  const int64_t index = width.split(row);
  if (row < p.scale_rows.count)
    fm_fnuz_scales(&p, row, index, index + 1);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_fnuz_problem &p = *(const fm_fnuz_problem *)problem;
  const auto launch = [&](auto kernel, int64_t rows, int64_t across, int per_cta) -> fm_status {
    const dim3 ctas((unsigned)fm_ceil_div(rows * across, per_cta));
    return rows ? fm_launch(kernel, {ctas, THREADS, 0}, exec, p, fm_divisor::of(across)) : FM_OK;
  };
  FM_TRY(launch(convert_values, p.rows.count, fm_ceil_div(p.rows.width, sizeof(packet)),
                PACKETS * THREADS));
  return launch(convert_scales, p.scale_rows.count, p.scale_rows.width, THREADS);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_fnuz_gpu = {"convert_fp8.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                            run};
