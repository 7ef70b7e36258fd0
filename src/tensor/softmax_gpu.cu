/* The softmax on any GPU. A thread holds 32 elements, and N alone decides how threads share a row.
 * One that fits in a block's registers is read once. A longer one is dealt out in chunks to many
 * blocks: a first kernel gives each block's running maximum and sum, and a second joins those and
 * reads the chunks again, latest first, while L2 still has them. Bound by memory bandwidth. */
#include "core/arena.h"
#include "gpu/launch.cuh"
#include "gpu/run.cuh"
#include "tensor/softmax.h"

namespace {

constexpr int RUN = 4;
constexpr int RUNS = 8;
constexpr int HELD = RUN * RUNS;
constexpr int MOST_THREADS = 1024;
constexpr int CHUNK_THREADS = 256;
constexpr int CHUNK = CHUNK_THREADS * HELD;

struct alignas(8) summary {
  float largest = FM_SOFTMAX_FLOOR;
  float total = 0; /* of exp(x - largest) */
};

FM_DEVICE float weight_of(float gap) { return fm_exp2(gap * FM_LOG2_E); }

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
    float largest = earlier.largest;
#pragma unroll
    for (int i = 0; i < HELD; i++)
      largest = fmaxf(largest, runs[i / RUN].at[i % RUN]);
    float total = 0;
#pragma unroll
    for (int i = 0; i < HELD; i++)
      total += weight_of(runs[i / RUN].at[i % RUN] - largest);
    return {largest, fmaf(earlier.total, weight_of(earlier.largest - largest), total)};
  }

  __device__ __forceinline__ void write(const fm_softmax_problem &p, summary whole) {
    const float total = whole.total == 0 ? 1 : whole.total;
    if (p.log) {
      const float shift = logf(total);
      map([&](float x) { return x - whole.largest - shift; });
    } else {
      const float factor = 1 / total;
      map([&](float x) { return weight_of(x - whole.largest) * factor; });
    }
    if (isnan(total)) /* it has spread to the padding */
#pragma unroll
      for (int i = 0; i < HELD; i++)
        if (first + i / RUN * pitch + i % RUN >= length)
          runs[i / RUN].at[i % RUN] = fm_softmax_masked(&p);
    void *out = fm_at(&p.out, row, 0);
    fm_with_dtype(p.out.dtype, [&](auto type) {
#pragma unroll
      for (int i = 0, at = first; i < RUNS; i++, at += pitch)
        fm_run_store<decltype(type)::value>(out, at, 1, p.width - at, runs[i]);
    });
  }

  template <class Function> __device__ __forceinline__ void map(Function function) {
#pragma unroll
    for (int i = 0; i < HELD; i++)
      runs[i / RUN].at[i % RUN] = function(runs[i / RUN].at[i % RUN]);
  }
};

FM_DEVICE summary join_lanes(summary own, int lanes) {
  const float largest = fm_warp_reduce(own.largest, fm_maximum{}, lanes);
  /* Not fused into the first sum, or the lanes would end with different bits. */
  const float total = fm_rounded_product(own.total, weight_of(own.largest - largest));
  return {largest, fm_warp_reduce(total, fm_plus{}, lanes)};
}

/* Over a power of two of neighbouring lanes, or else the whole block. Once in a kernel. */
FM_DEVICE summary join(summary own, int threads) {
  __shared__ float largest[FM_MAX_GROUP_WARPS], total[FM_MAX_GROUP_WARPS];
  if (threads <= FM_WARP_SIZE)
    return join_lanes(own, threads);
  own = join_lanes(own, FM_WARP_SIZE);
  const int lane = fm_lane();
  if (lane == 0) {
    largest[fm_warp_index()] = own.largest;
    total[fm_warp_index()] = own.total;
  }
  __syncthreads();
  return join_lanes(lane < threads / FM_WARP_SIZE ? summary{largest[lane], total[lane]} : summary{},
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
  const summary whole = join(own.added_to({}), threads);
  if (present)
    own.write(p, whole);
}

/* A row's `parts` blocks take its chunks in turn. */
FM_DEVICE share first_chunk(const fm_softmax_problem &p, unsigned block, int parts) {
  const int64_t row = block / parts;
  return {row,
          (int)(block % parts * CHUNK + threadIdx.x * RUN),
          CHUNK_THREADS * RUN,
          fm_softmax_length(&p, row),
          {}};
}

__global__ __launch_bounds__(CHUNK_THREADS, 4) void summarize_parts(const fm_softmax_problem p,
                                                                    const int parts,
                                                                    summary *const summaries) {
  fm_grid_dependency_sync();
  summary running;
  for (share own = first_chunk(p, blockIdx.x, parts); own.first < own.length;
       own.first += parts * CHUNK) {
    own.load(p);
    running = own.added_to(running);
  }
  running = join(running, CHUNK_THREADS);
  if (threadIdx.x == 0)
    summaries[blockIdx.x] = running;
}

__global__ __launch_bounds__(CHUNK_THREADS, 4) void write_parts(const fm_softmax_problem p,
                                                                const int parts,
                                                                summary *const summaries) {
  /* The kernel ahead did not start early and writes only the summaries, so the inputs are ready. */
  share own = first_chunk(p, gridDim.x - 1 - blockIdx.x, parts);
  own.load(p);
  fm_grid_dependency_sync();
  const int part = (int)threadIdx.x;
  const summary whole =
      join(part < parts ? summaries[own.row * parts + part] : summary{}, CHUNK_THREADS);
  for (;;) {
    own.write(p, whole);
    own.first += parts * CHUNK;
    if (own.first >= p.width)
      break;
    own.load(p);
  }
}

bool fits_a_block(const fm_softmax_problem &p) { return p.width <= MOST_THREADS * HELD; }

/* At most one for each thread that joins them. */
int parts_of(const fm_softmax_problem &p) {
  return (int)fm_min(fm_ceil_div(p.width, CHUNK), CHUNK_THREADS);
}

summary *take_summaries(const fm_softmax_problem &p, fm_arena *arena) {
  return (summary *)fm_arena_take(arena, (int64_t)p.rows * parts_of(p), sizeof(summary));
}

size_t workspace(const void *problem, const fm_exec *) {
  const fm_softmax_problem &p = *(const fm_softmax_problem *)problem;
  fm_arena arena = {};
  if (!fits_a_block(p))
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
  if (fits_a_block(p)) {
    const int each = threads_per_row(p.width);
    const int threads = each > FM_WARP_SIZE ? each : 4 * FM_WARP_SIZE;
    const dim3 blocks((unsigned)fm_ceil_div(p.rows, threads / each));
    return fm_launch(whole_rows, {blocks, threads, 0}, exec, p, each);
  }
  fm_arena arena = fm_arena_of(exec);
  summary *summaries = take_summaries(p, &arena);
  const int parts = parts_of(p);
  const dim3 blocks((unsigned)p.rows * parts);
  FM_TRY(fm_launch(summarize_parts, {blocks, CHUNK_THREADS, 0}, exec, p, parts, summaries));
  return fm_launch(write_parts, {blocks, CHUNK_THREADS, 0, true}, exec, p, parts, summaries);
}

} // namespace

FM_HOST_DATA const fm_kernel fm_softmax_gpu = {"softmax.gpu", FM_BACKEND_GPU, nullptr, workspace,
                                               run};
