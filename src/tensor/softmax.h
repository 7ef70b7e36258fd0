/* What the softmax kernels share. */
#ifndef FM_TENSOR_SOFTMAX_H
#define FM_TENSOR_SOFTMAX_H

#include "core/dispatch.h"

#include <float.h>

FM_BEGIN_C

/* Where a running maximum starts: finite, so that -inf less it is -inf and not NaN. */
#define FM_SOFTMAX_FLOOR (-FLT_MAX)

typedef struct fm_softmax_problem {
  fm_view x, lengths, out;
  int32_t rows, width; /* R, N */
  bool log;
} fm_softmax_problem;

FM_INLINE int32_t fm_softmax_length(const fm_softmax_problem *p, int64_t row) {
  return (int32_t)fm_length_or(&p->lengths, row, p->width, p->width);
}

FM_INLINE float fm_softmax_masked(const fm_softmax_problem *p) { return p->log ? -INFINITY : 0; }

extern const fm_kernel fm_softmax_reference, fm_softmax_gpu;
FM_DECLARE_CPU_KERNELS(fm_softmax);

FM_END_C

#endif
