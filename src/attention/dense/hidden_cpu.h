/* Non-finite values in a partly masked tile. 0 * inf is NaN, so a probability of 0 does not mask
 * them, and P V gets copies with zeros in their places. */
#ifndef FM_ATTENTION_DENSE_HIDDEN_CPU_H
#define FM_ATTENTION_DENSE_HIDDEN_CPU_H

#include "attention/dense/keys_cpu.h"

typedef struct fm_set_aside {
  int32_t count;
  int32_t positions[FM_KEY_TILE];
  const void *values[FM_KEY_TILE]; /* as the cache has them */
  uint16_t copies[FM_KEY_TILE][FM_DENSE_MAX_VALUE_DIM];
} fm_set_aside;

static inline bool fm_value_is_finite(const fm_dense_problem *p, const void *value) {
  fm_vec zeros = {0};
  for (int64_t d = 0; d < p->value_dim; d += FM_LANES)
    zeros += fm_vec_load_as(p->v.dtype, value, d, p->value_dim - d) * 0;
  return fm_vec_reduce_sum(zeros) == 0;
}

/* Points the tile at copies of such values, apart from those that all rows see. */
static inline void fm_set_values_aside(const fm_dense_problem *p, fm_key_range seen_by_all,
                                       fm_key_tile *tile, fm_set_aside *aside) {
  aside->count = 0;
  if (tile->first >= seen_by_all.begin && tile->first + tile->count <= seen_by_all.end)
    return;
  const size_t size = (size_t)p->v.element_size;
  for (int32_t i = 0; i < tile->count; i++) {
    const int32_t position = tile->first + i;
    if ((position >= seen_by_all.begin && position < seen_by_all.end) ||
        fm_value_is_finite(p, tile->v[i]))
      continue;
    char *copy = memcpy(aside->copies[aside->count], tile->v[i], (size_t)p->value_dim * size);
    for (int64_t d = 0; d < p->value_dim; d++)
      if (!isfinite(fm_load_element(copy, p->v.dtype, d)))
        memset(copy + (size_t)d * size, 0, size);
    aside->positions[aside->count] = position;
    aside->values[aside->count++] = tile->v[i];
    tile->v[i] = copy;
  }
}

/* Adds what was set aside of the keys that a row sees to its accumulators, which lie `step`
 * apart. */
static inline void fm_add_set_aside(const fm_dense_problem *p, const fm_set_aside *aside,
                                    fm_key_range seen, float *acc, int64_t step) {
  for (int32_t i = 0; i < aside->count; i++)
    for (int64_t d = 0;
         aside->positions[i] >= seen.begin && aside->positions[i] < seen.end && d < p->value_dim;
         d++) {
      const float x = fm_load_element(aside->values[i], p->v.dtype, d);
      if (!isfinite(x))
        acc[d * step] += x;
    }
}

#endif
