/* What the kernels of RMSNorm share. */
#ifndef FM_LAYER_RMS_NORM_H
#define FM_LAYER_RMS_NORM_H

#include "layer/vectors.h"

FM_BEGIN_C

typedef struct fm_rms_norm_problem {
  fm_view x, weight, residual, residual_out;
  fm_layer_output out;
  int32_t rows, dim;
  int32_t inner[2]; /* the second and third leading dimensions */
  float epsilon;
} fm_rms_norm_problem;

FM_INLINE fm_vector_index fm_rms_norm_row(const fm_rms_norm_problem *p, int32_t row) {
  const int64_t line = fm_quotient(row, p->inner[1]);
  const int64_t plane = fm_quotient(line, p->inner[0]);
  const fm_vector_index index = {{plane, line - plane * p->inner[0], row - line * p->inner[1]}};
  return index;
}

extern const fm_kernel fm_rms_norm_reference, fm_rms_norm_gpu;
FM_DECLARE_CPU_KERNELS(fm_rms_norm);

FM_END_C

#endif
