/* Selection as the references do it: a heap of the best ranks so far, with the least on top. */
#ifndef FM_TOPK_HEAP_H
#define FM_TOPK_HEAP_H

#include "core/interrupt.h"
#include "topk/rank.h"

typedef struct fm_heap {
  uint64_t *ranks;
  int64_t size;
} fm_heap;

/* A heap that keeps the best `size` ranks in `room`. At least that many must be offered. */
static inline fm_heap fm_heap_start(uint64_t *room, int64_t size) {
  for (int64_t i = 0; i < size; i++)
    room[i] = 0;
  return (fm_heap){room, size};
}

/* Restores the order after ranks[at] has grown. */
static inline void fm_heap_sift_down(fm_heap heap, int64_t at) {
  for (int64_t child = 2 * at + 1; child < heap.size; at = child, child = 2 * at + 1) {
    child += child + 1 < heap.size && heap.ranks[child + 1] < heap.ranks[child];
    if (heap.ranks[at] <= heap.ranks[child])
      return;
    const uint64_t parent = heap.ranks[at];
    heap.ranks[at] = heap.ranks[child];
    heap.ranks[child] = parent;
  }
}

static inline void fm_heap_offer(fm_heap heap, uint64_t rank) {
  if (heap.size > 0 && rank > heap.ranks[0]) {
    heap.ranks[0] = rank;
    fm_heap_sift_down(heap, 0);
  }
}

/* Orders the ranks from the best down, or by position. Nothing can be offered afterwards. */
static inline void fm_heap_sort(fm_heap heap, bool by_rank) {
  if (heap.size < 2)
    return;
  for (int64_t i = 0; !by_rank && i < heap.size; i++)
    heap.ranks[i] = fm_rank_swap(heap.ranks[i]);
  for (int64_t i = heap.size / 2; i-- > 0;)
    fm_heap_sift_down(heap, i);
  for (fm_heap rest = heap; rest.size-- > 1; fm_checkpoint_at(rest.size)) {
    const uint64_t least = rest.ranks[0];
    rest.ranks[0] = rest.ranks[rest.size];
    rest.ranks[rest.size] = least;
    fm_heap_sift_down(rest, 0);
  }
  for (int64_t i = 0; !by_rank && i < heap.size; i++)
    heap.ranks[i] = fm_rank_swap(heap.ranks[i]);
}

/* Rank i of a sorted heap, or 0 past the last. */
static inline uint64_t fm_heap_rank(fm_heap heap, int64_t i) {
  return i < heap.size ? heap.ranks[i] : 0;
}

#endif
