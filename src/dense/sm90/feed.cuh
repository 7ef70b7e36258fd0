/* The warpgroup that claims tasks and fills the ring. Each thread finds one key of a tile, a tile
 * ahead, and its warp copies those 32 rows, so any page size costs the same. */
#ifndef FM_DENSE_SM90_FEED_CUH
#define FM_DENSE_SM90_FEED_CUH

#include "attention/cache.cuh"
#include "dense/sm90/tiles.cuh"
#include "sm90/copy.cuh"

namespace {

/* A sequence's tasks go by section of heads, so that their keys stay in L2, and within it from the
 * last rows to the first, so that the shortest come last. */
FM_DEVICE task task_at(const job &work, int64_t number) {
  const fm_dense_problem &p = work.p;
  int b = 0;
  int end = fm_dense_sequence_count(&p);
  if (number >= work.tasks_before[end] * p.kv_heads)
    return {};
  while (end - b > 1) {
    const int middle = b + (end - b) / 2;
    (work.tasks_before[middle] * p.kv_heads <= number ? b : end) = middle;
  }
  const fm_dense_sequence sequence = fm_dense_sequence_at(&p, b);
  const uint32_t rows = sequence.queries * work.group;
  const uint32_t per_head = (rows + ROWS - 1) / ROWS;
  const uint32_t own = (uint32_t)(number - work.tasks_before[b] * p.kv_heads);
  const uint32_t turn = own / work.section;
  const uint32_t first_row = (per_head - 1 - turn % per_head) * ROWS;
  const uint32_t last_row = min(first_row + ROWS, rows) - 1;
  const fm_key_range first = fm_dense_visible(&p, &sequence, (int)(first_row / work.group));
  const fm_key_range last = fm_dense_visible(&p, &sequence, (int)(last_row / work.group));
  return {sequence,
          (int)(turn / per_head * work.section + own % work.section),
          (int)first_row,
          first.begin / KEYS,
          max((last.end + KEYS - 1) / KEYS, first.begin / KEYS + 1),
          (last.begin + KEYS - 1) / KEYS,
          first.end / KEYS};
}

/* The warp copies the first LINES * 4 of its lanes' rows, or zeros for those that are not wanted.
 * Codes that are to be widened get a swizzle of their own, under which a half-warp reads all the
 * banks. */
template <int PANELS, int LINES, bool TO_WIDEN = false>
FM_DEVICE void copy_rows(uint32_t to, int panel_bytes, const char *row, bool wanted) {
  const uint32_t present = fm_ballot(wanted) >> fm_lane() / 8;
  to += fm_lane() * 16;
#pragma unroll
  for (int i = 0; i < LINES; i++) {
    const char *from =
        (const char *)fm_from_lane((uintptr_t)row, 4 * i + fm_lane() / 8) + fm_lane() % 8 * 16;
    const uint32_t line = TO_WIDEN ? (to ^ (to >> 1 & 64)) + 4 * i * WIDTH
                                   : fm_swizzle<WIDTH>(to + i % 2 * 4 * WIDTH) + i / 2 * 8 * WIDTH;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
      fm_copy_16(line + panel * panel_bytes, from + panel * WIDTH, present >> 4 * i & 1);
  }
}

/* The warp's rows of codes in the first panel become rows of both. */
template <fm_dtype TYPE> FM_DEVICE void widen_rows(shared_layout &shared, int slot) {
  const int first_row = fm_wave_index() * FM_WAVE + fm_lane() / 8;
#pragma unroll 2
  for (int line = 0; line < FM_WAVE / 4; line++) {
    const int row = first_row + 4 * line;
    uint8_t *tile = shared.tiles[slot][0];
    uint2 codes[2];
#pragma unroll
    for (int panel = 0; panel < 2; panel++)
      codes[panel] =
          *(const uint2 *)&tile[row * WIDTH + (panel ^ first_row % 2) * 64 + fm_lane() % 8 * 8];
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < 2; panel++) {
      const auto [low, high] = codes[panel];
      *(fm_kv_packet
            *)&tile[panel * PANEL_BYTES + fm_swizzle<WIDTH>(row * WIDTH + fm_lane() % 8 * 16)] =
          TYPE == FM_BF16
              ? fm_widen_codes(low, high, 1)
              : fm_kv_packet{{fm_e4m3_pair_to_f16(low), fm_e4m3_pair_to_f16(low >> 16),
                              fm_e4m3_pair_to_f16(high), fm_e4m3_pair_to_f16(high >> 16)}};
    }
  }
}

template <class T> struct feeder {
  const job &work;
  shared_layout &shared;
  fm_ring<SLOTS> ring;
  int awaiting = -1; /* the slot of the latest values, if they are yet to be widened */

  template <bool IS_VALUES> __device__ __forceinline__ void request(fm_key_place place, int head) {
    constexpr bool WIDENS = IS_VALUES ? T::FP8_CACHE : T::WIDENS_KEYS;
    const fm_dense_problem &p = work.p;
    const int slot = ring.slot;
    const bool present = fm_dense_is_present(&p, place);
    const char *row = fm_dense_row(IS_VALUES ? &p.v : &p.k, place, head);
    shared.empty[slot].wait(ring.parity ^ 1);
    copy_rows<T::FP8_CACHE ? 1 : 2, FM_WAVE / 4, WIDENS>(fm_shared_address(shared.tiles[slot][0]) +
                                                             fm_wave_index() * FM_WAVE * WIDTH,
                                                         PANEL_BYTES, row, present);
    float *scale = &shared.scales[slot][threadIdx.x];
    if (T::FP8_CACHE && p.kv_scales.data)
      fm_copy_small<4>(fm_shared_address(scale),
                       (const float *)fm_at(&p.kv_scales, place.page, head) +
                           IS_VALUES * p.kv_scales.stride[2],
                       present);
    else if (T::FP8_CACHE)
      *scale = 1;
    if (const uint32_t bits = fm_ballot(present); !IS_VALUES && fm_lane() == 0)
      shared.present[slot][fm_wave_index()] = bits;
    if (!WIDENS)
      shared.full[slot].arrive_after_copies();
    if (T::FP8_CACHE)
      fm_commit_copies();
    if (WIDENS && IS_VALUES)
      awaiting = slot;
    ring.advance();
  }

  /* Widens the step before the latest request. */
  __device__ __forceinline__ void deliver() {
    if (!T::FP8_CACHE || awaiting < 0)
      return;
    fm_wait_for_older_copies<1>();
    __syncwarp();
    if (T::WIDENS_KEYS) {
      const int slot = awaiting ? awaiting - 1 : SLOTS - 1;
      widen_rows<T::Q>(shared, slot);
      shared.full[slot].arrive();
    }
    widen_rows<T::VALUE>(shared, awaiting);
    shared.full[awaiting].arrive();
  }

  __device__ __forceinline__ void request_q(const task &own, int turn) {
    constexpr int WARP_ROWS = ROWS / 4;
    const fm_dense_problem &p = work.p;
    shared.q_empty.wait(turn ^ 1);
#pragma unroll 1
    for (int first = 0; first < WARP_ROWS; first += 16) {
      const int in_task = fm_wave_index() * WARP_ROWS + first;
      const uint32_t row = own.first_row + in_task + fm_lane();
      const int query = (int)(row / work.group);
      copy_rows<T::Q_PANELS, 4>(fm_shared_address(shared.q[0]) + in_task * WIDTH, Q_PANEL_BYTES,
                                (const char *)fm_at(&p.q, own.sequence.first_query + query,
                                                    (own.kv_head - query) * work.group + (int)row),
                                query < own.sequence.queries);
    }
    shared.q_full.arrive_after_copies();
  }

  /* One thread finds the task. */
  __device__ __forceinline__ void claim(task &into) const {
    if (threadIdx.x == 0)
      into = task_at(work, (int64_t)atomicAdd(work.next_task, 1));
    fm_warpgroup{0}.sync();
  }

  __device__ __forceinline__ void run() {
    const fm_dense_problem &p = work.p;
    for (int count = 0;; count++) {
      const task &own = shared.tasks[count % TASKS];
      claim(shared.tasks[count % TASKS]);
      const int first_tile = fm_uniform(own.first_tile);
      const int end_tile = fm_uniform(own.end_tile);
      if (end_tile == 0) {
        fm_commit_copies();
        deliver();
        shared.q_empty.wait(~count & 1);
        shared.q_full.arrive();
        return fm_wait_for_copies();
      }
      fm_key_place next = fm_dense_place(&p, &own.sequence, first_tile * KEYS + (int)threadIdx.x);
#pragma unroll 1
      for (int tile = first_tile; tile < end_tile; tile++) {
        const fm_key_place place = next;
        next = fm_dense_place(&p, &own.sequence, (tile + 1) * KEYS + (int)threadIdx.x);
        request<false>(place, own.kv_head);
        deliver();
        if (tile == first_tile)
          request_q(own, count & 1);
        request<true>(place, own.kv_head);
      }
    }
  }
};

} // namespace

#endif
