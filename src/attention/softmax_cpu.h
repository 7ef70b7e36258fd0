/* The online softmax of the CPU's attention kernels, for a panel of rows that lie along the lanes.
 * A logit in base 2 is a score times `to_log2`. Scaling only the scores' differences keeps huge
 * logits exact and finite. Each kernel has its own loop over exp2, since they round differently. */
#ifndef FM_ATTENTION_SOFTMAX_CPU_H
#define FM_ATTENTION_SOFTMAX_CPU_H

#include "core/arena.h"
#include "cpu/matmul.h"

#include <float.h>

typedef struct fm_panel_softmax {
  _Alignas(FM_ARENA_ALIGNMENT) float row_max[FM_PANEL_WIDTH]; /* of the scores */
  float row_sum[FM_PANEL_WIDTH];
} fm_panel_softmax;

/* These functions take the vector of rows at `lane`. */
FM_INLINE void fm_softmax_clear(fm_panel_softmax *softmax, int64_t lane) {
  fm_vec_store(softmax->row_max + lane, fm_vec_splat(-FLT_MAX));
  fm_vec_store(softmax->row_sum + lane, (fm_vec){0});
}

/* A score that overflowed is held at the limit, or its difference from itself would be NaN. */
FM_INLINE fm_vec fm_saturate_score(fm_vec score) {
  return fm_vec_min(fm_vec_splat(FLT_MAX), fm_vec_max(fm_vec_splat(-FLT_MAX), score));
}

/* Takes in a tile whose probabilities under the new `row_max` add up to `tile_sum`, and returns the
 * accumulators' rescale factor. */
FM_FORCE_INLINE fm_vec fm_softmax_advance(fm_panel_softmax *softmax, int64_t lane, float to_log2,
                                          fm_vec row_max, fm_vec tile_sum) {
  const fm_vec rescale = fm_vec_exp2((fm_vec_load(softmax->row_max + lane) - row_max) * to_log2);
  fm_vec_store(softmax->row_max + lane, row_max);
  fm_vec_store(softmax->row_sum + lane,
               fm_vec_fma(fm_vec_load(softmax->row_sum + lane), rescale, tile_sum));
  return rescale;
}

/* The rescale factors of two partial results of the same rows. */
typedef struct fm_merge_factors {
  fm_vec kept, added;
} fm_merge_factors;

/* Merges one vector in each of a panel's first `count` rows. */
FM_FORCE_INLINE void fm_merge_vectors(float *into, const float *from, int64_t count,
                                      fm_merge_factors factors) {
  for (int64_t i = 0; i < count * FM_PANEL_WIDTH; i += FM_PANEL_WIDTH)
    fm_vec_store(into + i, fm_vec_fma(fm_vec_load(into + i), factors.kept,
                                      fm_vec_load(from + i) * factors.added));
}

/* Adds the softmax of the same rows over other keys, and returns the accumulators' factors. */
FM_FORCE_INLINE fm_merge_factors fm_softmax_merge(fm_panel_softmax *into,
                                                  const fm_panel_softmax *from, int64_t lane,
                                                  float to_log2) {
  const fm_vec ours = fm_vec_load(into->row_max + lane);
  const fm_vec theirs = fm_vec_load(from->row_max + lane);
  const fm_vec row_max = fm_vec_max(ours, theirs);
  const fm_merge_factors factors = {fm_vec_exp2((ours - row_max) * to_log2),
                                    fm_vec_exp2((theirs - row_max) * to_log2)};
  fm_vec_store(into->row_max + lane, row_max);
  fm_merge_vectors(into->row_sum + lane, from->row_sum + lane, 1, factors);
  return factors;
}

#endif
