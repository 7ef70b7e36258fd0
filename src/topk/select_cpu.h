/* Exact top-k of a stream of scores, in memory that depends on k alone. */
#ifndef FM_TOPK_SELECT_CPU_H
#define FM_TOPK_SELECT_CPU_H

#include "core/arena.h"
#include "topk/keys.h"

#define fm_selection_take FM_ISA_SYMBOL(fm_selection_take)
#define fm_selection_scan FM_ISA_SYMBOL(fm_selection_scan)
#define fm_selection_merge FM_ISA_SYMBOL(fm_selection_merge)
#define fm_selection_trim FM_ISA_SYMBOL(fm_selection_trim)
#define fm_selection_sort FM_ISA_SYMBOL(fm_selection_sort)

/* Candidates, in order of position until they are sorted. */
typedef struct fm_selection {
  int32_t *keys, *positions, *scratch;
  int64_t count, k;
  int64_t limit;     /* more candidates than this are trimmed before others join */
  int64_t threshold; /* the least key that can still get in */
} fm_selection;

/* An empty selection of the best k, for k of 0 or more. It only takes memory; it touches none. */
fm_selection fm_selection_take(fm_arena *arena, int64_t k);

/* Offers the scores at `first_position` and on, which must follow all that came before. */
void fm_selection_scan(fm_selection *selection, const fm_scores *scores, int32_t first_position);

static inline void fm_selection_offer(fm_selection *selection, const float *scores, int64_t count,
                                      int32_t first_position) {
  fm_selection_scan(selection, &(fm_scores){.data = scores, .count = count, .dtype = FM_F32},
                    first_position);
}

/* Offers the candidates of a selection over later positions. */
void fm_selection_merge(fm_selection *selection, const fm_selection *later);

/* Drops all but the best k. */
void fm_selection_trim(fm_selection *selection);

/* The same, and orders them by rank. Nothing can be offered afterwards. */
void fm_selection_sort(fm_selection *selection);

/* The fm_rank of candidate i, or 0 past the last. */
static inline uint64_t fm_selection_rank(const fm_selection *selection, int64_t i) {
  if (i >= selection->count)
    return 0;
  return fm_rank(fm_score_of_key(selection->keys[i]), selection->positions[i]);
}

#endif
