/* Stable sorting of rows of any length, by merging 64-bit ranks. A CTA sorts a tile: each thread
 * sorts a few ranks in registers, then merges ever longer runs in shared memory by merge path.
 * Longer rows take one more launch for each doubling. Bound by shared memory. */
#include "topk/levels.cuh"

namespace {

template <int THREADS_, int ITEMS_> struct tile {
  static constexpr int THREADS = THREADS_, ITEMS = ITEMS_, SIZE = THREADS * ITEMS;
  uint64_t padded[SIZE + THREADS + 1];

  /* Padded, so that the threads' blocked accesses avoid bank conflicts. */
  __device__ __forceinline__ uint64_t &operator[](uint32_t i) { return padded[i + i / ITEMS]; }

  __device__ __forceinline__ void put(const uint64_t (&own)[ITEMS]) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
      padded[threadIdx.x * (ITEMS + 1) + i] = own[i];
    __syncthreads();
  }

  /* Merge path: the ITEMS ranks from `diagonal` on in the merge of [a, b) and [b, end). */
  __device__ __forceinline__ void merge(int a, int b, int end, int diagonal,
                                        uint64_t (&own)[ITEMS]) {
    tile &ranks = *this;
    const int a_end = b;
    int low = max(diagonal - (end - b), 0);
    for (int high = min(diagonal, b - a); low < high;) {
      const int middle = (low + high) / 2;
      if (ranks[a + middle] >= ranks[b + diagonal - 1 - middle])
        low = middle + 1;
      else
        high = middle;
    }
    a += low;
    b += diagonal - low;
    uint64_t from_a = a < a_end ? ranks[a] : 0;
    uint64_t from_b = b < end ? ranks[b] : 0;
#pragma unroll
    for (uint64_t &rank : own) {
      const bool takes_a = from_a >= from_b;
      rank = takes_a ? from_a : from_b;
      const int next = takes_a ? ++a : ++b;
      const uint64_t following = next < (takes_a ? a_end : end) ? ranks[next] : 0;
      from_a = takes_a ? following : from_a;
      from_b = takes_a ? from_b : following;
    }
  }
};

using long_tile = tile<256, 16>;

template <int N> FM_DEVICE void sort_registers(uint64_t (&ranks)[N]) {
#pragma unroll
  for (int run = 1; run < N; run *= 2)
#pragma unroll
    for (int distance = N / 2; distance > 0; distance /= 2)
#pragma unroll
      for (int i = 0; i < N; i++)
        if (distance <= run && !(i & distance)) {
          uint64_t &other = ranks[i ^ (distance == run ? 2 * run - 1 : distance)];
          const uint64_t own = ranks[i];
          const bool swaps = own < other;
          ranks[i] = swaps ? other : own;
          other = swaps ? own : other;
        }
}

/* One launch: sorted runs in `from` become runs twice as long in `to`, or the result. */
struct pass {
  const uint64_t *from;
  uint64_t *to;
  int run;
  int tiles; /* in a row */
};

template <class Tile>
FM_DEVICE void write_tile(const fm_level_row &row, const pass &step, Tile &ranks, int first) {
  const int width = row.level.in.width;
  const int count = min(width - first, Tile::SIZE);
  if (step.to) {
    for (int i = (int)threadIdx.x; i < count; i += Tile::THREADS)
      step.to[(int64_t)row.row * width + first + i] = ranks[i];
    return;
  }
  const int end = first + count < width ? first + count : row.level.slots;
  fm_write_kept(row, 0, first, end, (int)threadIdx.x, Tile::THREADS, [&](int slot) {
    return slot < width ? fm_rank_position(ranks[slot - first]) : -1;
  });
}

template <class Tile>
__global__ __launch_bounds__(Tile::THREADS) void sort_tiles(const __grid_constant__ fm_topk_job job,
                                                            const __grid_constant__ fm_level level,
                                                            const pass step) {
  __shared__ Tile ranks;
  const int thread = (int)threadIdx.x;
  const fm_level_row row = {job, level, (int)blockIdx.x / step.tiles};
  const int first = (int)blockIdx.x % step.tiles * Tile::SIZE;
  uint32_t keys[Tile::ITEMS];
  uint64_t own[Tile::ITEMS];
  row.load<Tile::THREADS>(keys, first + thread, row.length());
#pragma unroll
  for (int i = 0; i < Tile::ITEMS; i++)
    own[i] = fm_level_rank(keys[i], first + thread + i * Tile::THREADS);
  sort_registers(own);
  ranks.put(own);
#pragma unroll 1
  for (int run = Tile::ITEMS; run < Tile::SIZE; run *= 2) {
    const int diagonal = thread * Tile::ITEMS & (2 * run - 1);
    const int start = thread * Tile::ITEMS - diagonal;
    ranks.merge(start, start + run, start + 2 * run, diagonal, own);
    ranks.put(own);
  }
  write_tile(row, step, ranks, first);
}

/* How many of a merge's first `diagonal` ranks come from a. A whole warp probes at once. */
FM_DEVICE int merge_path_search(const uint64_t *a, int a_count, const uint64_t *b, int b_count,
                                int diagonal) {
  int low = max(diagonal - b_count, 0);
  for (int high = min(diagonal, a_count); low < high;) {
    const int step = (high - low + FM_WARP_SIZE - 1) / FM_WARP_SIZE;
    const int probe = low + fm_lane() * step;
    const int passed = fm_warp_count(probe < high && a[probe] >= b[diagonal - 1 - probe]);
    high = min(high, low + passed * step);
    low = passed ? low + (passed - 1) * step + 1 : low;
  }
  return low;
}

__global__
__launch_bounds__(long_tile::THREADS) void merge_runs(const __grid_constant__ fm_topk_job job,
                                                      const __grid_constant__ fm_level level,
                                                      const pass step) {
  using Tile = long_tile;
  __shared__ Tile ranks;
  __shared__ int shares[2];
  const int thread = (int)threadIdx.x;
  const fm_level_row row = {job, level, (int)blockIdx.x / step.tiles};
  const int first = (int)blockIdx.x % step.tiles * Tile::SIZE;
  const int diagonal = first & (2 * step.run - 1);
  const int left = level.in.width - (first - diagonal); /* from the start of the two runs on */
  const int count = min(left - diagonal, Tile::SIZE);
  const int a_count = min(left, step.run);
  const uint64_t *a = step.from + (int64_t)row.row * level.in.width + (first - diagonal);
  const uint64_t *b = a + a_count;
  if (fm_warp_index() < 2) {
    const int share = merge_path_search(a, a_count, b, min(left - a_count, step.run),
                                        diagonal + fm_warp_index() * count);
    if (fm_lane() == 0)
      shares[fm_warp_index()] = share;
  }
  __syncthreads();
  const int from_a = shares[1] - shares[0];
  a += shares[0];
  b += diagonal - shares[0] - from_a;
  uint64_t own[Tile::ITEMS];
#pragma unroll
  for (int i = 0; i < Tile::ITEMS; i++) {
    const int at = i * Tile::THREADS + thread;
    own[i] = at < count ? (at < from_a ? a : b)[at] : 0;
  }
#pragma unroll
  for (int i = 0; i < Tile::ITEMS; i++)
    ranks[i * Tile::THREADS + thread] = own[i];
  __syncthreads();
  ranks.merge(0, from_a, Tile::SIZE, thread * Tile::ITEMS, own);
  ranks.put(own);
  write_tile(row, step, ranks, first);
}

template <class Tile>
fm_status launch_tiles(const fm_topk_job &job, const fm_level &level, const fm_exec *exec,
                       const pass &step) {
  const dim3 grid((unsigned)((int64_t)job.p.rows * step.tiles));
  return fm_launch(step.from ? merge_runs : sort_tiles<Tile>, {grid, Tile::THREADS, 0}, exec, job,
                   level, step);
}

} // namespace

fm_status fm_run_sort(const fm_topk_job &job, const fm_level &level, const fm_exec *exec,
                      fm_arena *arena, bool launches) {
  const int64_t width = level.in.width;
  uint64_t *buffers[2] = {};
  for (int i = 0; i < 2; i++)
    if (width > long_tile::SIZE << i)
      buffers[i] = (uint64_t *)fm_arena_take(arena, job.planned_rows * width, sizeof(uint64_t));
  if (!launches)
    return FM_OK;
  pass step = {nullptr, buffers[0], 0, (int)fm_ceil_div(width, long_tile::SIZE)};
  if (width <= 256)
    return launch_tiles<tile<64, 4>>(job, level, exec, step);
  if (width <= 1024)
    return launch_tiles<tile<256, 4>>(job, level, exec, step);
  FM_TRY(launch_tiles<long_tile>(job, level, exec, step));
  for (int64_t run = long_tile::SIZE; run < width; run *= 2) {
    step = {step.to, 2 * run < width ? buffers[step.to == buffers[0]] : nullptr, (int)run,
            step.tiles};
    FM_TRY(launch_tiles<long_tile>(job, level, exec, step));
  }
  return FM_OK;
}
