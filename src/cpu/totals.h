/* Two-level summation, for sums longer than FM_LONGEST_CHAIN. */
#ifndef FM_CPU_TOTALS_H
#define FM_CPU_TOTALS_H

#include "core/arena.h"

#include <string.h>

/* Room for `count` totals, or NULL if sums of so many terms need none. */
static inline double *fm_take_totals(fm_arena *arena, int64_t count, int64_t terms) {
  return terms > FM_LONGEST_CHAIN ? fm_arena_take(arena, count, sizeof(double)) : NULL;
}

/* Leaves the sums at zero. */
static inline void fm_add_to_totals(double *restrict totals, float *restrict sums, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    totals[i] += sums[i];
    sums[i] = 0;
  }
}

/* Makes each sum the whole: itself and its total. */
static inline void fm_round_totals(const double *restrict totals, float *restrict sums,
                                   int64_t count) {
  for (int64_t i = 0; i < count; i++)
    sums[i] = (float)(totals[i] + sums[i]);
}

static inline void fm_carry_each(float *restrict totals, float *restrict sums, int64_t count) {
  for (int64_t i = 0; i < count; i++)
    fm_carry(&totals[i], &sums[i]);
}

/* For sums that have just had term number `term` of `terms`: keeps their chain short, and makes
 * them whole after the last. */
static inline void fm_carry_chain(double *totals, float *sums, int64_t count, int64_t term,
                                  int64_t terms) {
  if (!totals)
    return;
  if (term == 0)
    memset(totals, 0, (size_t)count * sizeof *totals);
  if (term + 1 == terms)
    fm_round_totals(totals, sums, count);
  else if ((term + 1) % FM_LONGEST_CHAIN == 0)
    fm_add_to_totals(totals, sums, count);
}

#endif
