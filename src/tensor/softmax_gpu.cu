/* The softmax on any GPU. A thread holds 32 elements, and N alone decides how threads share a row.
 * One that fits in a CTA's registers is read once. A longer one is split in chunks over many CTAs:
 * a first kernel gives each CTA's online-softmax maximum and sum, and a second combines those and
 * reads the chunks again, latest first, while L2 still has them. Bound by memory bandwidth. */
#include "core/arena.h"
#include "gpu/convert.cuh"
#include "gpu/launch.cuh"
#include "tensor/softmax.h"

namespace {

constexpr int RUN = 4;
constexpr int RUNS = 8;
constexpr int HELD = RUN * RUNS;
constexpr int MOST_THREADS = 1024;
constexpr int CHUNK_THREADS = 256;
constexpr int CHUNK = CHUNK_THREADS * HELD;

struct alignas(8) summary {
  float row_max = FM_SOFTMAX_FLOOR;
  float row_sum = 0; /* of exp(x - row_max) */
};

FM_DEVICE float exp_of(float shifted) { return fm_exp2(shifted * FM_LOG2_E); }

/* One thread's elements of a row: run i starts at first + i * pitch. */
struct share {
  int64_t row;
  int first, pitch, length;
  fm_lane_floats<RUN> runs[RUNS];

  /* Neither path branches, so all of its loads are in flight together. */
  template <fm_dtype TYPE> __device__ __forceinline__ void load_as(const void *x) {
    using codes = fm_lane_codes<TYPE, RUN>;
    const auto *from = (const typename codes::element *)x + first;
    const int left = length - first;
    const bool ends_in_a_run = left > 0 && (left & (RUN - 1)) && left % pitch < RUN;
    const typename codes::packet masked =
        fm_narrow<TYPE, RUN>({{-INFINITY, -INFINITY, -INFINITY, -INFINITY}});
    if ((uintptr_t)from % sizeof(codes) == 0 && !ends_in_a_run) {
#pragma unroll
      for (int i = 0; i < RUNS; i++) {
        codes loaded = {masked};
        if (i * pitch < left)
          loaded = codes::template load<true>(from, i * pitch, RUN);
        runs[i] = loaded.widen();
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      const int at = i / RUN * pitch + i % RUN;
      codes loaded = {masked};
      if (at < left)
        loaded.codes.word[0] = from[at];
      runs[i / RUN].at[i % RUN] = loaded.widen().at[0];
    }
  }

  /* -inf past the length. */
  __device__ __forceinline__ void load(const fm_softmax_problem &p) {
    const void *x = fm_at(&p.x, row, 0);
    fm_with_dtype(p.x.dtype, [&](auto type) { load_as<decltype(type)::value>(x); });
  }

  __device__ __forceinline__ summary added_to(summary earlier) const {
    float row_max = earlier.row_max;
#pragma unroll
    for (int i = 0; i < HELD; i++)
      row_max = fmaxf(row_max, runs[i / RUN].at[i % RUN]);
    float row_sum = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++)
      row_sum += exp_of(runs[i / RUN].at[i % RUN] - row_max);
    return {row_max, fmaf(earlier.row_sum, exp_of(earlier.row_max - row_max), row_sum)};
  }

  __device__ __forceinline__ void write(const fm_softmax_problem &p, summary whole) {
    const float row_sum = whole.row_sum == 0 ? 1 : whole.row_sum;
    if (p.log) {
      const float shift = logf(row_sum);
      map([&](float x) { return x - whole.row_max - shift; });
    } else {
      const float factor = 1 / row_sum;
      map([&](float x) { return exp_of(x - whole.row_max) * factor; });
    }
    if (isnan(row_sum)) /* it has spread to the padding */
#pragma unroll
      for (int i = 0; i < HELD; i++)
        if (first + i / RUN * pitch + i % RUN >= length)
          runs[i / RUN].at[i % RUN] = fm_softmax_masked(&p);
    void *out = fm_at(&p.out, row, 0);
    fm_with_dtype(p.out.dtype, [&](auto type) {
#pragma unroll
      for (int i = 0, at = first; i < RUNS; i++, at += pitch)
        fm_store_strided<decltype(type)::value>(out, at, 1, p.width - at, runs[i]);
    });
  }

  template <class Function> __device__ __forceinline__ void map(Function function) {
#pragma unroll
    for (int i = 0; i < HELD; i++)
      runs[i / RUN].at[i % RUN] = function(runs[i / RUN].at[i % RUN]);
  }
};

FM_DEVICE summary combine_lanes(summary own, int lanes) {
  const float row_max = fm_warp_reduce(own.row_max, fm_maximum{}, lanes);
  /* Not fused into the first sum, or the lanes would end with different bits. */
  const float row_sum = fm_rounded_product(own.row_sum, exp_of(own.row_max - row_max));
  return {row_max, fm_warp_reduce(row_sum, fm_plus{}, lanes)};
}

/* Over a power of two of neighbouring lanes, or else the whole CTA. Once in a kernel. */
FM_DEVICE summary combine(summary own, int threads) {
  __shared__ float row_max[FM_MAX_GROUP_WARPS], row_sum[FM_MAX_GROUP_WARPS];
  if (threads <= FM_WARP_SIZE)
    return combine_lanes(own, threads);
  own = combine_lanes(own, FM_WARP_SIZE);
  const int lane = fm_lane();
  if (lane == 0) {
    row_max[fm_warp_index()] = own.row_max;
    row_sum[fm_warp_index()] = own.row_sum;
  }
  __syncthreads();
  return combine_lanes(lane < threads / FM_WARP_SIZE ? summary{row_max[lane], row_sum[lane]}
                                                     : summary{},
                       FM_WARP_SIZE);
}

/* `threads` share a row. */
__global__ __launch_bounds__(MOST_THREADS) void whole_rows(const fm_softmax_problem p,
                                                           const int threads) {
  const int64_t row = (int64_t)blockIdx.x * (blockDim.x / threads) + threadIdx.x / threads;
  const bool present = row < p.rows;
  share own = {row,
               (int)(threadIdx.x % threads) * RUN,
               threads * RUN,
               present ? fm_softmax_length(&p, row) : 0,
               {}};
  own.load(p);
  const summary whole = combine(own.added_to({}), threads);
  if (present)
    own.write(p, whole);
}

/* A row's `splits` CTAs stride over its chunks. */
FM_DEVICE share first_chunk(const fm_softmax_problem &p, unsigned cta, int splits) {
  const int64_t row = cta / splits;
  return {row,
          (int)(cta % splits * CHUNK + threadIdx.x * RUN),
          CHUNK_THREADS * RUN,
          fm_softmax_length(&p, row),
          {}};
}

__global__ __launch_bounds__(CHUNK_THREADS, 4) void summarize_splits(const fm_softmax_problem p,
                                                                     const int splits,
                                                                     summary *const summaries) {
  fm_grid_dependency_sync();
  summary running;
  for (share own = first_chunk(p, blockIdx.x, splits); own.first < own.length;
       own.first += splits * CHUNK) {
    own.load(p);
    running = own.added_to(running);
  }
  running = combine(running, CHUNK_THREADS);
  if (threadIdx.x == 0)
    summaries[blockIdx.x] = running;
}

__global__ __launch_bounds__(CHUNK_THREADS, 4) void write_splits(const fm_softmax_problem p,
                                                                 const int splits,
                                                                 summary *const summaries) {
  /* Load before the PDL wait: the previous kernel had no PDL, and writes only the summaries. */
  share own = first_chunk(p, gridDim.x - 1 - blockIdx.x, splits);
  own.load(p);
  fm_grid_dependency_sync();
  const int split = (int)threadIdx.x;
  const summary whole =
      combine(split < splits ? summaries[own.row * splits + split] : summary{}, CHUNK_THREADS);
  for (;;) {
    own.write(p, whole);
    own.first += splits * CHUNK;
    if (own.first >= p.width)
      break;
    own.load(p);
  }
}

bool fits_a_cta(const fm_softmax_problem &p) { return p.width <= MOST_THREADS * HELD; }

/* At most one for each thread that combines them. */
int splits_of(const fm_softmax_problem &p) {
  return (int)fm_min(fm_ceil_div(p.width, CHUNK), CHUNK_THREADS);
}

summary *take_summaries(const fm_softmax_problem &p, fm_arena *arena) {
  return (summary *)fm_arena_take(arena, (int64_t)p.rows * splits_of(p), sizeof(summary));
}

size_t workspace(const void *problem, const fm_exec *) {
  const fm_softmax_problem &p = *(const fm_softmax_problem *)problem;
  fm_arena arena = {};
  if (!fits_a_cta(p))
    take_summaries(p, &arena);
  return fm_arena_bytes(&arena);
}

/* Enough to hold the row, and for a short one to read it a cache line at a time. */
int threads_per_row(int width) {
  const int64_t least = fm_max(fm_ceil_div(width, HELD), fm_min(fm_ceil_div(width, RUN), 8));
  if (least > FM_WARP_SIZE)
    return (int)fm_round_up(least, FM_WARP_SIZE);
  int threads = 1;
  while (threads < least)
    threads *= 2;
  return threads;
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_softmax_problem &p = *(const fm_softmax_problem *)problem;
  if (fits_a_cta(p)) {
    const int each = threads_per_row(p.width);
    const int threads = each > FM_WARP_SIZE ? each : 4 * FM_WARP_SIZE;
    const dim3 ctas((unsigned)fm_ceil_div(p.rows, threads / each));
    return fm_launch(whole_rows, {ctas, threads, 0}, exec, p, each);
  }
  fm_arena arena = fm_arena_of(exec);
  summary *summaries = take_summaries(p, &arena);
  const int splits = splits_of(p);
  const dim3 ctas((unsigned)p.rows * splits);
  FM_TRY(fm_launch(summarize_splits, {ctas, CHUNK_THREADS, 0}, exec, p, splits, summaries));
  return fm_launch(write_splits, {ctas, CHUNK_THREADS, 0, true}, exec, p, splits, summaries);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_softmax_gpu = {"softmax.gpu", FM_BACKEND_GPU, nullptr, workspace,
                                               run};
