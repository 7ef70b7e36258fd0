/* What the kernels of RoPE share. All have the arithmetic of fm_rope_rotate. */
#ifndef FM_LAYER_ROPE_H
#define FM_LAYER_ROPE_H

#include "core/rope.h"
#include "layer/vectors.h"

#include <fulmen/rope.h>

FM_BEGIN_C

#define FM_ROPE_MAX_DIM 1024
#define FM_ROPE_MAX_HEADS 4096

typedef struct fm_rope_problem {
  fm_view x, cos, sin, positions;
  fm_layer_output out;
  int32_t tokens, heads, dim;
  int32_t table_rows, rope_start, rope_dim;
  float sign; /* of the sines */
  float epsilon;
  bool interleaved, in_place, normalizes;
} fm_rope_problem;

FM_INLINE bool fm_rope_lacks(const fm_rope_problem *p, int32_t position) {
  return (uint32_t)position >= (uint32_t)p->table_rows;
}

/* Checks all but the flags. `name` is x's, and `dims` has the limits of its shape. */
fm_status fm_check_rope(fm_checker *checker, const char *name, const fm_rope_args *args,
                        fm_vector_dims *dims, fm_rope_problem *p);

/* The definition: gives x a vector of token t, before it is rounded. It is normalized if there is a
 * `weight`, which may have no data. */
void fm_rope_vector(const fm_rope_problem *p, int32_t t, const void *given, const fm_view *weight,
                    float *x);

extern const fm_kernel fm_rope_reference, fm_rope_gpu;
FM_DECLARE_CPU_KERNELS(fm_rope);

FM_END_C

#endif
