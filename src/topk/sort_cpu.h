/* Stable sorting by key, largest first. */
#ifndef FM_TOPK_SORT_CPU_H
#define FM_TOPK_SORT_CPU_H

#include "topk/keys.h"

#define fm_sort_by_key FM_ISA_SYMBOL(fm_sort_by_key)
#define fm_pack_entries FM_ISA_SYMBOL(fm_pack_entries)
#define fm_plan_radix FM_ISA_SYMBOL(fm_plan_radix)
#define fm_count_digits FM_ISA_SYMBOL(fm_count_digits)
#define fm_scatter_entries FM_ISA_SYMBOL(fm_scatter_entries)

/* `keys` and `spare` each have room for twice the count, and `keys` for padding too. A NaN's key
 * may come back lower. */
void fm_sort_by_key(int32_t *keys, int32_t *positions, int64_t count, int32_t *spare);

/* The rest are the steps of its radix sort, for threads that share one list. */

enum { FM_MOST_DIGIT_BITS = 11, FM_MOST_DIGITS = 1 << FM_MOST_DIGIT_BITS };

typedef struct fm_entry {
  int32_t key, position;
} fm_entry;

/* What tells the bits of the keys that need sorting. */
typedef struct fm_spread {
  int32_t best, worst;
  uint32_t bits; /* the OR of the keys, less their offset */
} fm_spread;

#define FM_NO_SPREAD ((fm_spread){INT32_MIN, INT32_MAX, 0})

FM_INLINE fm_spread fm_join_spreads(fm_spread a, fm_spread b) {
  return (fm_spread){a.best > b.best ? a.best : b.best, a.worst < b.worst ? a.worst : b.worst,
                     a.bits | b.bits};
}

/* Digits are taken from a key's distance to the best one, lowest first. */
typedef struct fm_radix {
  int32_t best;
  int shift, digit_bits, passes;
} fm_radix;

fm_spread fm_pack_entries(fm_entry *entries, const int32_t *keys, const int32_t *positions,
                          int64_t count);
fm_radix fm_plan_radix(fm_spread spread, int64_t count);
void fm_count_digits(fm_radix radix, int pass, const fm_entry *entries, int64_t count,
                     int32_t *counts);
/* `slots` holds where each digit's next entry goes. */
void fm_scatter_entries(fm_radix radix, int pass, const fm_entry *from, int64_t count,
                        int32_t *slots, fm_entry *to);

#endif
