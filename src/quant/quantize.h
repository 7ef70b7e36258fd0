/* What the quantization kernels share. */
#ifndef FM_QUANT_QUANTIZE_H
#define FM_QUANT_QUANTIZE_H

#include "core/dispatch.h"

FM_BEGIN_C

/* Every tensor is viewed with three leading dimensions; `scales` always has a fourth. */
typedef struct fm_quantize_problem {
  fm_view x, out, scales;
  int64_t leading[3];
  int64_t rows;       /* their product */
  int64_t width;      /* D */
  int64_t block_size; /* from 1 to D */
  int64_t blocks;     /* in a row */
  bool power_of_two;
} fm_quantize_problem;

/* Where one of the problem's tensors keeps a row. */
FM_INLINE void *fm_quantize_row(const fm_quantize_problem *p, const fm_view *view, int64_t row) {
  const int64_t outer = fm_quotient(row, p->leading[2]);
  const int64_t first = fm_quotient(outer, p->leading[1]);
  return (char *)fm_at(view, first, outer - first * p->leading[1]) +
         (row - outer * p->leading[2]) * view->stride[2] * view->element_size;
}

/* The scale of a block whose largest finite magnitude is `amax`. */
FM_INLINE float fm_quantize_scale(float amax, bool power_of_two) {
  const float scale = fmaxf(amax, 1e-4f) * (1.0f / FM_E4M3_MAX);
  return power_of_two ? fm_float_of((fm_bits_of(scale) + 0x7fffff) & 0x7f800000) : scale;
}

extern const fm_kernel fm_quantize_reference, fm_quantize_gpu;
FM_DECLARE_CPU_KERNELS(fm_quantize);

FM_END_C

#endif
