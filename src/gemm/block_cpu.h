/* The CPU's main loop for block-scaled products. It knows no format and no layout: the caller says
 * how to load a line of each operand and how to store a row of results.
 *
 *   acc[i, j] = sum over runs of (left[i, run] . right[j, run]) * (left's scale * right's scale)
 *
 * Terms are added in the order of k, so a result's bits depend on its two lines and `run` alone. */
#ifndef FM_GEMM_BLOCK_CPU_H
#define FM_GEMM_BLOCK_CPU_H

#include "core/arena.h"
#include "cpu/matmul.h"

#define fm_block_scratch_for FM_ISA_SYMBOL(fm_block_scratch_for)
#define fm_multiply_block FM_ISA_SYMBOL(fm_multiply_block)

enum {
  /* The largest block, whose accumulators and packed slices stay in L2. */
  FM_BLOCK_ROWS = 40 * FM_TILE_ROWS,
  FM_BLOCK_COLUMNS = 256,
  FM_SLICE_DEPTH = 256 * FM_WORD_DEPTH,
  FM_SHORTEST_RUN = 32
};

/* Terms k to k + depth - 1, in runs that share a scale. k is a multiple of 256. */
typedef struct fm_slice {
  int64_t k, depth, run;
} fm_slice;

typedef struct fm_block_source {
  const void *self;
  /* Stores a line's terms, then zeros up to a multiple of FM_SHORTEST_RUN, and a scale for each
   * run. It may overwrite FM_LANES scales more. */
  void (*load)(const void *self, int64_t line, fm_slice slice, fm_word *words, float *scales);
  void (*prefetch)(const void *self, int64_t line, fm_slice slice); /* optional */
} fm_block_source;

typedef struct fm_block_sink {
  const void *self;
  /* It may read `acc` up to the end of a vector. */
  void (*store)(const void *self, int64_t row, const float *acc);
} fm_block_sink;

typedef struct fm_block {
  fm_block_source left, right;
  fm_block_sink sink;
  int64_t rows, columns, depth; /* the first two at least 1 */
  int64_t run;                  /* a power of two from FM_SHORTEST_RUN to FM_SLICE_DEPTH */
} fm_block;

typedef struct fm_block_scratch {
  fm_word *left, *lines, *panel;
  float *left_scales, *panel_scales, *acc;
  double *totals;
} fm_block_scratch;

/* Room for blocks up to that size. */
fm_block_scratch fm_block_scratch_for(fm_arena *arena, int64_t rows, int64_t columns,
                                      int64_t depth);

void fm_multiply_block(const fm_block *block, const fm_block_scratch *scratch);

#endif
