/* What the kernels of the element-wise sum share. */
#ifndef FM_TENSOR_ADD_H
#define FM_TENSOR_ADD_H

#include "core/dispatch.h"

FM_BEGIN_C

/* Dimensions are ordered as out lies in memory, innermost first, and merged where they step as one
 * in all three tensors. Those left over have size 1. A row is a run of the innermost. */
typedef struct fm_add_problem {
  fm_view a, b, out;
  int64_t shape[FM_VIEW_DIMS];
} fm_add_problem;

/* Where an element is in each tensor. */
typedef struct fm_add_offsets {
  int64_t a, b, out;
} fm_add_offsets;

FM_INLINE int64_t fm_add_rows(const fm_add_problem *p) {
  return p->shape[1] * p->shape[2] * p->shape[3];
}

FM_INLINE fm_add_offsets fm_add_locate(const fm_add_problem *p, int64_t row, int64_t column) {
  fm_add_offsets at = {column * p->a.stride[0], column * p->b.stride[0], column * p->out.stride[0]};
  for (int d = 1; d < FM_VIEW_DIMS && row; d++) {
    const int64_t outer = row < p->shape[d] ? 0 : fm_quotient(row, p->shape[d]);
    const int64_t index = row - outer * p->shape[d];
    at.a += index * p->a.stride[d];
    at.b += index * p->b.stride[d];
    at.out += index * p->out.stride[d];
    row = outer;
  }
  return at;
}

extern const fm_kernel fm_add_reference, fm_add_gpu;
FM_DECLARE_CPU_KERNELS(fm_add);

FM_END_C

#endif
