/* The CPU's main loop for block-scaled products.
 *
 *   acc[i, j] = sum over runs of (a[i, run] . b[j, run]) * (a's scale * b's scale)
 *
 * Terms are added in a fixed order, so a result's bits depend on its two lines and their formats
 * alone. */
#ifndef FM_GEMM_BLOCK_CPU_H
#define FM_GEMM_BLOCK_CPU_H

#include "core/arena.h"
#include "gemm/strip_cpu.h"

#define fm_block_scratch_for FM_ISA_SYMBOL(fm_block_scratch_for)
#define fm_multiply_block FM_ISA_SYMBOL(fm_multiply_block)

enum { FM_BLOCK_ROWS = 256, FM_BLOCK_COLUMNS = 512 }; /* the largest block */

typedef struct fm_block_sink {
  const void *self;
  /* It may read `acc` up to the end of a vector. */
  void (*store)(const void *self, int64_t row, const float *acc);
} fm_block_sink;

typedef struct fm_block {
  const fm_lines *a, *b; /* b's are consecutive rows */
  fm_block_sink sink;
  int64_t rows, columns, depth; /* the first two at least 1 */
} fm_block;

typedef struct fm_block_scratch {
  fm_word *a, *lines;
  float *a_scales, *line_scales, *acc, *spare_acc;
  double *totals;
} fm_block_scratch;

/* Room for blocks up to that size. */
fm_block_scratch fm_block_scratch_for(fm_arena *arena, int64_t rows, int64_t columns,
                                      int64_t depth);

void fm_multiply_block(const fm_block *block, const fm_block_scratch *scratch);

#endif
