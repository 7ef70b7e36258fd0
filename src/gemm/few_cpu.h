/* The product of a few rows of a, for which transposing b would cost more than the arithmetic. */
#ifndef FM_GEMM_FEW_CPU_H
#define FM_GEMM_FEW_CPU_H

#include "gemm/block_cpu.h"

#define fm_few_scratch_for FM_ISA_SYMBOL(fm_few_scratch_for)
#define fm_multiply_few FM_ISA_SYMBOL(fm_multiply_few)

enum { FM_FEW_ROWS = 8 };

typedef struct fm_few_scratch {
  float *a, *a_scales, *b_scales, *adjustments, *scales, *acc;
  double *totals;
} fm_few_scratch;

fm_few_scratch fm_few_scratch_for(fm_arena *arena);

/* Takes up to FM_BLOCK_COLUMNS columns. Past FM_FEW_ROWS rows, fm_multiply_block is faster. */
void fm_multiply_few(const fm_block *few, const fm_few_scratch *scratch);

#endif
