/* What the operations that apply RoPE share: its tables, its positions and its arithmetic. */
#ifndef FM_CORE_ROPE_H
#define FM_CORE_ROPE_H

#include "core/check.h"

FM_BEGIN_C

/* cos and sin, [P, R / 2], for vectors of `dim` elements. */
typedef struct fm_rope_rule {
  const fm_tensor *cos, *sin;
  int32_t dim;
  fm_view *cos_view, *sin_view;
  int32_t *table_rows, *rope_dim; /* receive P and R */
} fm_rope_rule;

fm_status fm_check_rope_tables(fm_checker *checker, const fm_rope_rule *rule);

/* They may be absent if each token's own number is a row of the tables. */
fm_status fm_check_rope_positions(fm_checker *checker, const fm_tensor *positions, fm_dim *t,
                                  int32_t table_rows, fm_view *view);

/* Token t's row of cos and sin, which may be out of range. */
FM_INLINE int32_t fm_rope_position(const fm_view *positions, int32_t t) {
  return positions->data ? fm_index_at(positions, t, 0) : t;
}

/* What a token outside the tables becomes. A negative position is padding, and any other a
 * mistake. */
FM_INLINE float fm_rope_filler(int32_t position) { return position < 0 ? 0 : NAN; }

/* The definition, on the R elements at x. `sign` is -1 for the inverse. */
void fm_rope_rotate(const fm_view *cos, const fm_view *sin, int32_t position, int32_t rope_dim,
                    bool interleaved, float sign, float *x);

FM_END_C

#endif
