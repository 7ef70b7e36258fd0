/* A level for k up to 32, with a partial bitonic network across a warp's lanes. With k rounded up
 * to a power of two, the warp sorts runs of k and keeps the better half of each two runs, so the
 * work follows k, and k = 1 is a plain argmax. A slice gets one warp, or the whole CTA if slices
 * are few or long. Bound by shuffles, or by their latency. */
#include "topk/levels.cuh"

namespace {

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * FM_WARP_SIZE;
constexpr int BATCH = 4;

/* Of two lanes `mask` apart, the one with `bit` clear ends with the larger. */
template <int N> FM_DEVICE void exchange(uint64_t (&ranks)[N], int mask, int bit) {
  const bool takes_larger = !(fm_lane() & bit);
#pragma unroll
  for (int i = 0; i < N; i++) {
    uint64_t &rank = ranks[i];
    const uint64_t other = fm_shuffle_xor(rank, mask);
    rank = (other > rank) == takes_larger ? other : rank;
  }
}

/* Sorts runs that are bitonic. */
template <int RUN, int N> FM_DEVICE void bitonic_merge(uint64_t (&ranks)[N]) {
#pragma unroll
  for (int distance = RUN / 2; distance > 0; distance /= 2)
    exchange(ranks, distance, distance);
}

template <int RUN, int N> FM_DEVICE void sort_runs(uint64_t (&ranks)[N]) {
  if constexpr (RUN > 1) {
    sort_runs<RUN / 2>(ranks);
    exchange(ranks, RUN - 1, RUN / 2);
    bitonic_merge<RUN / 2>(ranks);
  }
}

/* The best of two sorted runs, as a bitonic one. The other is in the lanes `away`. */
template <int RUN> FM_DEVICE uint64_t better_half(uint64_t own, uint64_t other, int away = 0) {
  return max(own, RUN > 1 || away ? fm_shuffle_xor(other, away | (RUN - 1)) : other);
}

/* Merges the sorted runs of N registers into one register's. */
template <int RUN, int N> FM_DEVICE uint64_t merge_registers(const uint64_t (&ranks)[N]) {
  if constexpr (N == 1) {
    return ranks[0];
  } else {
    uint64_t halves[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; i++)
      halves[i] = better_half<RUN>(ranks[i], ranks[i + N / 2]);
    bitonic_merge<RUN>(halves);
    return merge_registers<RUN>(halves);
  }
}

/* Leaves the best of the first LANES lanes in the first run. */
template <int RUN, int LANES> FM_DEVICE uint64_t merge_lanes(uint64_t rank) {
  uint64_t best[1] = {rank};
#pragma unroll
  for (int away = RUN; away < LANES; away *= 2) {
    best[0] = better_half<RUN>(best[0], best[0], away);
    bitonic_merge<RUN>(best);
  }
  return best[0];
}

template <int RUN> FM_DEVICE uint64_t merge_warps(uint64_t best) {
  constexpr int REGISTERS = (WARPS * RUN + FM_WARP_SIZE - 1) / FM_WARP_SIZE;
  __shared__ uint64_t runs[WARPS * RUN];
  if (fm_lane() < RUN)
    runs[fm_warp_index() * RUN + fm_lane()] = best;
  __syncthreads();
  if (fm_warp_index() > 0)
    return 0;
  uint64_t ranks[REGISTERS];
#pragma unroll
  for (int i = 0; i < REGISTERS; i++)
    ranks[i] = runs[(i * FM_WARP_SIZE + fm_lane()) % (WARPS * RUN)];
  return merge_lanes<RUN, (REGISTERS > 1 ? FM_WARP_SIZE : WARPS * RUN)>(
      merge_registers<RUN>(ranks));
}

template <int RUN>
__global__ __launch_bounds__(THREADS, 4) void keep_few(const __grid_constant__ fm_topk_job job,
                                                       const __grid_constant__ fm_level level,
                                                       const bool whole_cta) {
  const int task = whole_cta ? (int)blockIdx.x : (int)blockIdx.x * WARPS + fm_warp_index();
  const fm_level_row row = {job, level, level.slices == 1 ? task : task / level.slices};
  const int slice = task - row.row * level.slices;
  fm_grid_dependency_sync();
  if (row.row >= job.p.rows)
    return;
  const int end = min(row.length(), (slice + 1) * level.slice);
  const int start = slice * level.slice + (whole_cta ? fm_warp_index() * BATCH * FM_WARP_SIZE : 0);
  uint64_t best = 0;
  for (int first = start; first < end; first += BATCH * (whole_cta ? THREADS : FM_WARP_SIZE)) {
    uint32_t keys[BATCH];
    uint64_t ranks[BATCH];
    row.load<FM_WARP_SIZE>(keys, first + fm_lane(), end);
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      ranks[i] = fm_level_rank(keys[i], first + fm_lane() + i * FM_WARP_SIZE);
    sort_runs<RUN>(ranks);
    const uint64_t both[] = {best, merge_registers<RUN>(ranks)};
    best = first == start ? both[1] : merge_registers<RUN>(both);
  }
  best = merge_lanes<RUN, FM_WARP_SIZE>(best);
  if (whole_cta)
    best = merge_warps<RUN>(best);
  if (whole_cta && fm_warp_index() > 0)
    return;

  uint64_t order[1] = {fm_lane() < level.keep ? (uint32_t)best : 0}; /* ~index, or 0 for a blank */
  if (!job.p.sorted)
    sort_runs<RUN>(order);
  const int index = fm_rank_position(order[0]);
  fm_write_kept(row, slice, 0, level.slots, fm_lane(), FM_WARP_SIZE,
                [&](int slot) { return slot < level.keep ? index : -1; });
}

} // namespace

fm_status fm_launch_bitonic_level(const fm_topk_job &job, const fm_level &level,
                                  const fm_exec *exec) {
  const int64_t tasks = (int64_t)job.p.rows * level.slices;
  const bool whole_cta = level.slice > FM_BITONIC_SLICE ||
                         (level.slice > BATCH * FM_WARP_SIZE && tasks < 4 * exec->num_sms);
  static constexpr decltype(&keep_few<1>) KERNELS[] = {keep_few<1>, keep_few<2>,  keep_few<4>,
                                                       keep_few<8>, keep_few<16>, keep_few<32>};
  int bits = 0;
  while (1 << bits < level.keep)
    bits++;
  const dim3 grid((unsigned)fm_ceil_div(tasks, whole_cta ? 1 : WARPS));
  return fm_launch(KERNELS[bits], {grid, THREADS, 0, level.use_pdl}, exec, job, level, whole_cta);
}
