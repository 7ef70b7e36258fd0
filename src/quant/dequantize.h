/* What the dequantization kernels share. */
#ifndef FM_QUANT_DEQUANTIZE_H
#define FM_QUANT_DEQUANTIZE_H

#include "quant/operand.h"

FM_BEGIN_C

typedef struct fm_dequantize_problem {
  fm_operand_view x;    /* in the plain layout */
  fm_view global_scale; /* [G, R]; only with FP4 */
  fm_view out;          /* [G, R, K] */
  int64_t groups, rows, width;
} fm_dequantize_problem;

extern const fm_kernel fm_dequantize_reference, fm_dequantize_gpu;
FM_DECLARE_CPU_KERNELS(fm_dequantize);

FM_END_C

#endif
