/* What the kernels of RoPE share. All have the arithmetic of fm_rope_rotate. */
#ifndef FM_LAYER_ROPE_H
#define FM_LAYER_ROPE_H

#include "core/rope.h"
#include "layer/vectors.h"

FM_BEGIN_C

#define FM_ROPE_MAX_DIM 1024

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

extern const fm_kernel fm_rope_reference, fm_rope_gpu;
FM_DECLARE_CPU_KERNELS(fm_rope);

FM_END_C

#endif
