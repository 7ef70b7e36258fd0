/* The producer warpgroup, which claims tasks and loads their tiles. Each thread finds one key of a
 * tile, a tile ahead, and its warp copies those 32 rows, so any page size will do. */
#ifndef FM_ATTENTION_DENSE_SM90_PRODUCER_CUH
#define FM_ATTENTION_DENSE_SM90_PRODUCER_CUH

#include "attention/dense/sm90/tasks.cuh"

namespace fm_dense_sm90 {

/* fm_dense_place for one key of each tile in turn, without its divisions. */
struct key_cursor {
  uint64_t entry; /* the address of its page's number, or that number itself */
  int left;       /* keys from it to the sequence's end */
  fm_key_place place;

  __device__ __forceinline__ key_cursor(const job &work, const fm_dense_sequence &sequence, int key)
      : left(sequence.keys - key) {
    const fm_dense_problem &p = work.p;
    const bool by_slots = p.paging == FM_PAGES_BY_OFFSETS;
    const uint32_t at = (by_slots ? sequence.origin : 0) + key;
    const uint32_t pages_before = at / p.page_size + (by_slots ? 0 : sequence.origin);
    entry =
        (uintptr_t)fm_at(&p.page_numbers, p.paging == FM_PAGES_BY_TABLE ? sequence.number : 0, 0) +
        pages_before * work.entry_step;
    place.number = (int)(at % p.page_size);
    find_page(p);
  }

  __device__ __forceinline__ void find_page(const fm_dense_problem &p) {
    place.page = left > 0 ? (int)entry : -1;
    if (left > 0 && p.page_numbers.dtype == FM_I64) /* first, or the next load stalls */
      place.page = fm_settle_index(fm_request_index((const void *)entry, FM_I64, 0, true));
    if (left > 0 && p.page_numbers.dtype == FM_I32)
      place.page = __ldg((const int32_t *)entry);
  }

  /* Each thread asks L2 for the page number that it needs in one of the `tiles` from here on. */
  __device__ __forceinline__ void prefetch(const job &work, int tiles) const {
    const int ahead = (int)threadIdx.x;
    if (work.p.page_numbers.data && ahead < tiles && ahead * KEYS < left)
      fm_prefetch((const void *)(entry + ahead * work.tile_step));
  }

  __device__ __forceinline__ void advance(const job &work) {
    left -= KEYS;
    entry += work.tile_step;
    place.number += work.tile_rest;
    if (place.number >= work.p.page_size) {
      place.number -= work.p.page_size;
      entry += work.entry_step;
    }
    find_page(work.p);
  }
};

/* The warp copies the first LINES * 4 of its lanes' rows, or zeros for those that are not wanted
 * and past their `bytes`. */
template <int PANELS, int LINES>
FM_DEVICE void copy_rows(uint32_t to, int panel_bytes, const char *row, int bytes, bool wanted) {
  const uint32_t present = fm_ballot(wanted) >> fm_lane() / 8;
  to += fm_lane() * 16;
#pragma unroll
  for (int i = 0; i < LINES; i++) {
    const char *from =
        (const char *)fm_shuffle((uintptr_t)row, 4 * i + fm_lane() / 8) + fm_lane() % 8 * 16;
    const uint32_t line = fm_swizzle<WIDTH>(to + i % 2 * 4 * WIDTH) + i / 2 * 8 * WIDTH;
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
      fm_cp_async_16(line + panel * panel_bytes, from + panel * WIDTH,
                     (fm_lane() % 8 * 16 < bytes - panel * WIDTH ? present : 0) >> 4 * i & 1);
  }
}

FM_DEVICE int producer_warp() { return fm_uniform(fm_warp_index()); }

/* The warp's share of a tile. */
FM_DEVICE uint32_t own_rows(const uint8_t *panel) {
  return fm_shared_address(panel) + producer_warp() * FM_WARP_SIZE * WIDTH;
}

template <class Queue> FM_DEVICE void request_q(const job &work, const task &own, uint32_t to) {
#pragma unroll 1
  for (int first = 0; first < fm_uniform(own.rows); first += GROUP_ROWS) {
    const int in_task = first + producer_warp() * 16;
    const auto [query, head] = row_place(work, own, in_task + fm_lane());
    copy_rows<Queue::PANELS, 4>(
        to + in_task * WIDTH, Queue::Q_PANEL_BYTES,
        (const char *)fm_at(&work.p.q, own.sequence.first_query + query, head), work.q_bytes,
        query < own.sequence.queries);
  }
}

/* Runs a producer, which has for each tile `begin` and `end`, one of which advances the cursor, and
 * `flush`, after which all tiles so far will complete without further help. Only then is it safe to
 * block until Q's buffer is free. */
template <class Producer, class Queue>
FM_DEVICE void produce_tasks(const job &work, Queue &queue, Producer producer) {
  if (const fm_dense_problem &p = work.p; threadIdx.x == FM_WARP_SIZE)
    queue.factor =
        p.scale * fm_float_or(&p.q_scale, 0, 0, 1) * (p.soft_cap != 0 ? 1 / p.soft_cap : FM_LOG2_E);
  for (uint32_t count = 0;; count++) {
    task &own = queue.tasks[count % Queue::TASKS];
    const uint32_t buffer = count % Queue::BUFFERS;
    const uint32_t parity = ~(count / Queue::BUFFERS) & 1;
    if (producer_warp() == 0)
      claim_task(work, count ? &queue.tasks[(count - 1) % Queue::TASKS] : nullptr, own);
    fm_warpgroup{0}.sync();
    if (fm_uniform(own.end_tile) == 0) {
      producer.flush();
      queue.empty[buffer].wait(parity);
      queue.full[buffer].arrive();
      return fm_cp_async_wait_all();
    }
    /* The task is read again and again, since a spilled page number would wait for its load. */
    int tile = fm_uniform(own.first_tile);
    key_cursor cursor(work, own.sequence, tile * KEYS + Producer::key());
    cursor.prefetch(work, own.end_tile - tile);
#pragma unroll 1
    do {
      producer.begin(cursor, own, tile);
      if (fm_warp_any(tile == own.first_tile)) {
        if (fm_warp_any(!queue.empty[buffer].test(parity)))
          producer.flush();
        queue.empty[buffer].wait(parity);
        request_q<Queue>(work, own, fm_shared_address(queue.q[buffer]));
        queue.full[buffer].cp_async_arrive();
      }
      producer.end(cursor, own, tile);
    } while (fm_warp_any(++tile < own.end_tile));
  }
}

} // namespace fm_dense_sm90

#endif
