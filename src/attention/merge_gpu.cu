/* Merging partial results on any GPU. A thread takes eight elements of a head, with a few parts in
 * flight, and works out the head's weights for itself from lse values that its neighbours keep in
 * L1. Bound by memory bandwidth. */
#include "attention/merge.h"
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int RUN = 8;

template <fm_dtype TYPE, bool WHOLE, int IN_FLIGHT>
FM_DEVICE fm_lane_floats<RUN> weighted_sum(const fm_merge_problem &p, int64_t t, int64_t h,
                                           int first, fm_merge_softmax softmax) {
  using codes = fm_lane_codes<TYPE, RUN>;
  fm_lane_floats<RUN> sums = {};
  fm_lane_floats<RUN> totals = {};
  for (int base = 0; base < p.part_count; base += IN_FLIGHT) {
    float lse[IN_FLIGHT];
    codes loaded[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      lse[i] = base + i < p.part_count ? fm_merge_part_lse(&p, base + i, t, h) : -INFINITY;
      if (lse[i] != -INFINITY)
        loaded[i] = codes::template load<WHOLE>(fm_merge_part(&p, base + i, t, h), first,
                                                p.value_dim - first);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (lse[i] == -INFINITY)
        continue;
      const float weight = fm_merge_weight(softmax, lse[i]);
      const fm_lane_floats<RUN> part = loaded[i].widen();
#pragma unroll
      for (int d = 0; d < RUN; d++)
        sums.at[d] = fmaf(part.at[d], weight, sums.at[d]);
    }
    if (!WHOLE && fm_merge_is_long(&p))
#pragma unroll
      for (int d = 0; d < RUN; d++)
        fm_carry(&totals.at[d], &sums.at[d]);
  }
  return !WHOLE && fm_merge_is_long(&p) ? totals : sums;
}

/* WHOLE rows consist of whole runs, and start on 16-byte boundaries. Their sums are not long. */
template <fm_dtype TYPE, bool WHOLE, int IN_FLIGHT>
__global__ __launch_bounds__(THREADS,
                             WHOLE &&IN_FLIGHT == 2 ? 10 : 6) void merge(const fm_merge_problem p,
                                                                         const int64_t tasks) {
  const int runs = (p.value_dim + RUN - 1) / RUN;
  for (int64_t task = (int64_t)blockIdx.x * THREADS + threadIdx.x; task < tasks;
       task += (int64_t)gridDim.x * THREADS) {
    const int64_t head = fm_quotient(task, runs);
    const int first = (int)(task - head * runs) * RUN;
    const int64_t t = fm_quotient(head, p.heads);
    const int h = (int)(head - t * p.heads);
    const fm_merge_softmax softmax = fm_merge_softmax_of(&p, t, h, !WHOLE && fm_merge_is_long(&p));
    fm_store_floats<WHOLE>(fm_at(&p.out, t, h), p.out.dtype, first, p.value_dim - first,
                           weighted_sum<TYPE, WHOLE, IN_FLIGHT>(p, t, h, first, softmax));
    if (first == 0)
      fm_merge_store_lse(&p, t, h, softmax);
  }
}

/* Two parts leave registers for more threads, which they need to keep the memory busy. */
template <fm_dtype TYPE> auto choose_kernel(const fm_merge_problem &p) {
  if (fm_merge_is_long(&p) || p.value_dim % RUN || !fm_rows_aligned(&p.parts, 3, 16) ||
      !fm_rows_aligned(&p.out, 2, 16))
    return &merge<TYPE, false, 2>;
  return p.part_count <= 2 ? &merge<TYPE, true, 2> : &merge<TYPE, true, 4>;
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_merge_problem &p = *(const fm_merge_problem *)problem;
  const auto kernel = p.parts.dtype == FM_BF16  ? choose_kernel<FM_BF16>(p)
                      : p.parts.dtype == FM_F16 ? choose_kernel<FM_F16>(p)
                                                : choose_kernel<FM_F32>(p);
  const int64_t tasks = (int64_t)p.queries * p.heads * fm_ceil_div(p.value_dim, RUN);
  const dim3 blocks((unsigned)fm_min(fm_ceil_div(tasks, THREADS), 1 << 22));
  return fm_launch(kernel, {blocks, THREADS, 0}, exec, p, tasks);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_merge_attention_gpu = {"merge_attention.gpu", FM_BACKEND_GPU,
                                                       nullptr, nullptr, run};
