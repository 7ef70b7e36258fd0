/* The k-th largest of a list of keys: estimated, for a pivot, and exact. */
#ifndef FM_TOPK_CUTOFF_CPU_H
#define FM_TOPK_CUTOFF_CPU_H

#include "topk/keys.h"

#define fm_choose_pivot FM_ISA_SYMBOL(fm_choose_pivot)
#define fm_find_cutoff FM_ISA_SYMBOL(fm_find_cutoff)

/* What is known of a list that pivots are narrowing down. */
typedef struct fm_key_range {
  int64_t count;
  int32_t least, most;
  bool stalled; /* a sampled pivot has just removed little */
} fm_key_range;

FM_INLINE fm_key_range fm_any_keys(int64_t count) {
  return (fm_key_range){count, FM_NAN_KEY, INT32_MAX, false};
}

FM_INLINE fm_key_range fm_narrow_range(const fm_key_range *whole, int64_t count, int32_t least,
                                       int32_t most) {
  const bool stalled = !whole->stalled && count > whole->count - whole->count / 16;
  return (fm_key_range){count, least, most, stalled};
}

/* A key in the range, near the one at `place` of the sorted list but on the median's side of it.
 * After a stall it halves the range instead, so that no list can stall more than 32 times. */
int32_t fm_choose_pivot(const int32_t *keys, const fm_key_range *range, int64_t place);

typedef struct fm_cutoff {
  int32_t key;
  int32_t ties; /* how many of the best k equal it */
} fm_cutoff;

/* For k from 1 to count. Pads `keys`. `scratch` has the same room, and may be `keys` itself. */
fm_cutoff fm_find_cutoff(int32_t *keys, int64_t count, int64_t k, int32_t *scratch);

#endif
