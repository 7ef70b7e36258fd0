/* The producer warpgroup, which alone walks the schedule. A warp gathers 16 rows by cp.async. */
#ifndef FM_ATTENTION_SPARSE_SM90_FP8_PRODUCER_CUH
#define FM_ATTENTION_SPARSE_SM90_FP8_PRODUCER_CUH

#include "attention/sparse/sm90/fp8_stages.cuh"
#include "sm90/cp_async.cuh"

namespace {

FM_DEVICE int warp_first_row() { return own_warp() * FM_TILE; }

/* From `first_lane` on, lanes have the addresses of the warp's 16 rows, and `present` has their
 * bits. An absent row is filled with zeros. */
template <int DIM>
FM_DEVICE void copy_rows(uint32_t buffer, const void *own, int first_lane, uint32_t present,
                         uint64_t policy) {
  const auto start_of = [&](int row) {
    return (const uint8_t *)fm_shuffle((uintptr_t)own, first_lane + row);
  };
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const int row = 4 * i + fm_lane() / 8;
    const int byte = fm_lane() % 8 * 16;
    const uint32_t to = fm_swizzle<WIDTH>(buffer + (warp_first_row() + row) * WIDTH + byte);
    const uint8_t *from = start_of(row) + byte;
#pragma unroll
    for (int panel = 0; panel < VALUE_DIM / WIDTH; panel++)
      fm_cp_async_16_hinted(to + panel * PANEL_BYTES, from + panel * WIDTH, present >> row & 1,
                            policy);
  }
  if constexpr (DIM > VALUE_DIM)
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int row = 8 * i + fm_lane() / 4;
      const int byte = fm_lane() % 4 * 16;
      const uint32_t to =
          fm_swizzle<TAIL_WIDTH>(buffer + (warp_first_row() + row) * TAIL_WIDTH + byte);
      fm_cp_async_16_hinted(to + TAIL_START, start_of(row) + VALUE_DIM + byte, present >> row & 1,
                            policy);
    }
}

template <class T> struct producer {
  const job &work;
  shared_layout<T> &shared;
  stage_cursor<T> at = {};

  FM_DEVICE int lane_row() { return warp_first_row() + fm_lane() % FM_TILE; }

  __device__ __forceinline__ void acquire() const { shared.empty[at.stage].wait(at.parity ^ 1); }

  __device__ __forceinline__ void announce(piece_note piece) const {
    if (fm_lane() == 0) {
      if (own_warp() == 0)
        shared.pieces[at.stage] = piece;
      shared.full[at.stage].arrive();
    }
  }

  __device__ __forceinline__ void bring_q(const fm_piece &piece) {
    const int head = (int)blockIdx.y * T::HEADS + lane_row();
    acquire();
    if (fm_uniform(warp_first_row()) < T::SOFTMAX_HEADS)
      copy_rows<T::DIM>(at.buffer(shared), fm_at(&work.p.q, piece.query, head), 0,
                        fm_ballot(head < work.p.heads), fm_cache_policy(true));
    shared.full[at.stage].cp_async_arrive();
    announce({piece.end_step - piece.step, piece.query, piece.partial});
    at.advance(true);
  }

  __device__ __forceinline__ void bring_rows(const uint8_t *own, int first_lane, uint32_t present) {
    acquire();
    copy_rows<T::DIM>(at.buffer(shared), own, first_lane, present, fm_cache_policy(false));
    shared.full[at.stage].cp_async_arrive();
    if (fm_lane() == 0) {
      shared.present[at.stage][own_warp()] = (uint16_t)present;
      shared.full[at.stage].arrive();
    }
    at.advance(false);
  }

  /* The halves of a warp look up the rows of two steps at once. */
  FM_DEVICE int lane_step(int first) { return first + fm_lane() / FM_TILE; }

  __device__ __forceinline__ fm_pending_index request_slot(const fm_piece &piece, int step) const {
    const fm_step_start start(piece.lengths, step);
    return fm_sparse_entry(&work.p.lists[start.list], piece.query, start.entry + lane_row(),
                           step < piece.end_step ? start.length : 0);
  }

  /* A step is shorter than a read from DRAM, so indices come to L2 first: a thread takes half of a
   * step's, among the 64 steps from this one on. */
  __device__ __forceinline__ void prefetch_slots(const fm_piece &piece, int step) const {
    const int thread = (int)threadIdx.x % FM_WARPGROUP;
    const fm_step_start start(piece.lengths, step + thread / 2);
    const int entry = start.entry + thread % 2 * (FM_STEP / 2);
    if (step + thread / 2 < piece.end_step && entry < start.length)
      fm_prefetch(fm_at(&work.p.lists[start.list].indices, piece.query, entry));
  }

  /* Likewise what a piece reads first. */
  __device__ __forceinline__ void prefetch_query(int query) const {
    const int thread = (int)threadIdx.x % FM_WARPGROUP;
    const fm_sparse_list &list = work.p.lists[0];
    if (thread < 8 && thread * (FM_STEP / 2) < list.entries)
      fm_prefetch(fm_at(&list.indices, query, thread * (FM_STEP / 2)));
    if (thread == 0 && list.lengths.data)
      fm_prefetch(fm_at(&list.lengths, query, 0));
    const int head = (int)blockIdx.y * T::HEADS + fm_unhoisted(thread);
    const uint8_t *q = (const uint8_t *)fm_at(&work.p.q, query, head);
    if (thread < T::HEADS && head < work.p.heads)
#pragma unroll
      for (int byte = 0; byte < T::DIM; byte += FM_LINE_BYTES)
        fm_prefetch(q + byte);
  }

  __device__ __forceinline__ void bring_piece(int query) {
    const fm_piece piece(work.p, work.split, shared.range, query);
    fm_pending_index next = request_slot(piece, lane_step(piece.step));
    bring_q(piece);
    if (const int after = fm_next_query(work.split, query); after <= shared.range.last_query)
      prefetch_query(after);
#pragma unroll 1
    for (int step = piece.step; step < piece.end_step; step += 2) {
      if ((step - piece.step) % (FM_WARPGROUP / 2) == 0)
        prefetch_slots(piece, step + 2);
      const int list = fm_step_start(piece.lengths, lane_step(step)).list;
      const fm_kv_cache &cache = work.p.lists[list].cache;
      const int32_t slot = fm_settle_index(next);
      const uint8_t *own = fm_kv_locate(&cache, slot).data;
      const uint32_t present = fm_ballot(fm_kv_has_slot(&cache, slot));
      next = request_slot(piece, lane_step(step + 2));
      bring_rows(own, 0, present);
      if (step + 1 < piece.end_step)
        bring_rows(own, FM_TILE, present >> FM_TILE);
    }
  }

  __device__ __forceinline__ void run() {
    if (shared.range.first_query <= shared.range.last_query)
      prefetch_query(shared.range.first_query);
    for (int query = shared.range.first_query; query <= shared.range.last_query;
         query = fm_next_query(work.split, query))
      bring_piece(query);
    acquire();
    announce({});
    shared.full[at.stage].arrive();
    fm_cp_async_wait_all();
  }
};

} // namespace

#endif
