/* Walking a query's lists a tile of valid rows at a time, for the CPU kernel. */
#ifndef FM_ATTENTION_SPARSE_LISTS_CPU_H
#define FM_ATTENTION_SPARSE_LISTS_CPU_H

#include "attention/sparse/sparse.h"
#include "core/interrupt.h"
#include "cpu/matmul.h"

enum {
#ifdef FM_TILES /* deep enough to hide storing the accumulators */
  FM_SPARSE_TILE = 16 * FM_LANES
#else /* its probabilities stay in L1 beside the values, which the second product reads by columns \
       */
  FM_SPARSE_TILE = 8 * FM_TILE_ROWS * FM_WORD_DEPTH
#endif
};

/* A place in a query's lists, taken as one. */
typedef struct fm_list_cursor {
  const fm_sparse_list *list, *end;
  int64_t t;
  int32_t entry, length;
} fm_list_cursor;

typedef struct fm_sparse_tile {
  int64_t count;
  const fm_kv_cache *caches[FM_SPARSE_TILE];
  fm_kv_row rows[FM_SPARSE_TILE];
  const void *starts[FM_SPARSE_TILE];
} fm_sparse_tile;

static inline fm_list_cursor fm_first_entry(const fm_sparse_problem *p, int64_t t) {
  return (fm_list_cursor){p->lists, p->lists + FM_SPARSE_LISTS, t, 0,
                          fm_sparse_length(p->lists, t)};
}

/* The next valid slot, which is of at->list, or -1 at the end. */
FM_FORCE_INLINE int32_t fm_next_slot(fm_list_cursor *at) {
  while (true) {
    while (at->entry < at->length) {
      const int32_t slot = fm_sparse_slot(at->list, at->t, at->entry++, at->length);
      if (slot >= 0)
        return slot;
    }
    if (at->list + 1 == at->end)
      return -1;
    at->entry = 0;
    at->length = fm_sparse_length(++at->list, at->t);
  }
}

/* Passes up to `most` valid rows, and returns their number. */
static inline int64_t fm_skip_rows(fm_list_cursor *at, int64_t most) {
  int64_t count = 0;
  while (count < most && fm_next_slot(at) >= 0)
    fm_checkpoint_at(count++);
  return count;
}

static inline void fm_locate_tile(fm_list_cursor *at, fm_sparse_tile *next) {
  for (next->count = 0; next->count < FM_SPARSE_TILE; next->count++) {
    const int32_t slot = fm_next_slot(at);
    if (slot < 0)
      return;
    const fm_kv_cache *cache = &at->list->cache;
    const fm_kv_row row = fm_kv_locate(cache, slot);
    next->caches[next->count] = cache;
    next->rows[next->count] = row;
    next->starts[next->count] = row.data;
    if (cache->encoding.planar_scale_bytes)
      __builtin_prefetch(row.scales, 0, 2);
  }
}

/* What to prefetch. In a tile that straddles the lists, the first row's size is near enough. */
static inline fm_rows fm_bytes_of_tile(const fm_sparse_tile *next) {
  if (next->count == 0)
    return (fm_rows){next->starts, 0, 0, FM_E4M3, NULL};
  return (fm_rows){next->starts, next->count, next->caches[0]->encoding.bytes, FM_E4M3, NULL};
}

#endif
