/* Rotating a vector by angles that are laid out element by element. */
#ifndef FM_LAYER_ROPE_CPU_H
#define FM_LAYER_ROPE_CPU_H

#include "cpu/rope.h"
#include "layer/rope.h"
#include "layer/vectors_cpu.h"

_Static_assert(FM_ROPE_MAX_DIM <= FM_PIECE, "a vector is one piece");

typedef struct fm_angles {
  float cos[FM_ROPE_MAX_DIM], sin[FM_ROPE_MAX_DIM];
} fm_angles;

FM_FORCE_INLINE fm_vec fm_turned(const fm_angles *by, int64_t at, int64_t count, fm_vec x,
                                 fm_vec other) {
  return fm_vec_fused(x, fm_vec_load_as(FM_F32, by->cos, at, count),
                      other * fm_vec_load_as(FM_F32, by->sin, at, count));
}

FM_FORCE_INLINE void fm_rotate(fm_dtype dtype, const fm_rope_problem *p, const fm_angles *by,
                               const void *x, void *out) {
  const int64_t pairs = p->rope_dim / 2;
  if (p->interleaved)
    FM_FOR_EACH_REGISTER(2 * pairs, {
      const fm_vec both = fm_vec_load_as(dtype, x, i, count);
      fm_vec_store_strided(dtype, out, 1, i, count,
                           fm_turned(by, i, count, both, fm_vec_swap(both, 1)));
    });
  else
    FM_FOR_EACH_REGISTER(pairs, {
      const fm_vec a = fm_vec_load_as(dtype, x, i, count);
      const fm_vec b = fm_vec_load_as(dtype, x, pairs + i, count);
      fm_vec_store_strided(dtype, out, 1, i, count, fm_turned(by, i, count, a, b));
      fm_vec_store_strided(dtype, out, 1, pairs + i, count, fm_turned(by, pairs + i, count, b, a));
    });
}

#endif
