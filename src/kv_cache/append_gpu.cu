/* Appending to a cache on any GPU. A warp takes a row, eight elements a lane at a time, and has all
 * of it in flight before it encodes any. Bound by memory bandwidth. */
#include "gpu/launch.cuh"
#include "kv_cache/append.h"
#include "kv_cache/store.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int WARPS = THREADS / FM_WARP_SIZE;
constexpr int RUN = 8;
constexpr int STEP = RUN * FM_WARP_SIZE;
constexpr int STEPS = FM_KV_MAX_DIM / STEP;

/* For rows whose every run is 16-byte aligned and lies wholly in x or in the tail. */
template <fm_dtype TYPE>
__global__ __launch_bounds__(THREADS) void append_runs(const fm_append_problem p) {
  using codes = fm_lane_codes<TYPE, RUN>;
  using element = typename codes::element;
  const uint32_t t = blockIdx.x * WARPS + fm_warp_index();
  if (t >= (uint32_t)p.tokens)
    return;
  const fm_pending_index slot = fm_request_index_at(&p.slots, t, 0, true);
  const int first = fm_lane() * RUN;
  const element *x = (const element *)p.x.data + t * p.x.stride[0] + first;
  const element *tail =
      (const element *)p.tail.data + t * p.tail.stride[0] + (first - p.tail_start);
  codes loaded[STEPS] = {};
#pragma unroll
  for (int step = 0; step < STEPS; step++) {
    const element *row = first + step * STEP < p.tail_start ? x : tail;
    if (first + step * STEP < p.cache.dim)
      loaded[step] = codes::template load<true>(row, step * STEP, RUN);
  }
  const fm_kv_row to = fm_kv_row_of(p.cache, fm_settle_index(slot));
#pragma unroll
  for (int step = 0; step < STEPS; step++)
    if (step * STEP < p.cache.dim)
      fm_kv_store_divided(p.cache, p.scale, to, step * STEP + fm_lane() * RUN,
                          loaded[step].widen());
}

__global__ __launch_bounds__(THREADS) void append_elements(const fm_append_problem p) {
  const int64_t t = (int64_t)blockIdx.x * WARPS + fm_warp_index();
  if (t >= p.tokens)
    return;
  const fm_kv_row to = fm_kv_row_of(p.cache, fm_append_slot(&p, t));
  for (int base = 0; base < p.cache.dim; base += STEP) {
    const int first = base + fm_lane() * RUN;
    fm_lane_floats<RUN> x;
#pragma unroll
    for (int i = 0; i < RUN; i++)
      x.at[i] = first + i < p.cache.dim ? fm_append_element(&p, t, first + i) : 0;
    fm_kv_store_divided(p.cache, p.scale, to, first, x);
  }
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_append_problem &p = *(const fm_append_problem *)problem;
  const bool whole_runs = p.tail_start % RUN == 0 && p.cache.dim % RUN == 0 &&
                          fm_rows_aligned(&p.x, 1, 16) && fm_rows_aligned(&p.tail, 1, 16);
  const auto kernel = !whole_runs            ? append_elements
                      : p.x.dtype == FM_F32  ? append_runs<FM_F32>
                      : p.x.dtype == FM_BF16 ? append_runs<FM_BF16>
                                             : append_runs<FM_F16>;
  return fm_launch(kernel, {dim3((unsigned)fm_ceil_div(p.tokens, WARPS)), THREADS, 0}, exec, p);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_kv_append_gpu = {"kv_append.gpu", FM_BACKEND_GPU, nullptr, nullptr,
                                                 run};
