/* The CPU's main loop for block-scaled products. It knows no format and no layout: the caller says
 * how to load a line of each operand and how to store a row of results.
 *
 *   acc[i, j] = sum over runs of (left[i, run] . right[j, run]) * (left's scale * right's scale)
 *
 * Terms are added in a fixed order, so a result's bits depend on its two lines and `run` alone. */
#ifndef FM_GEMM_BLOCK_CPU_H
#define FM_GEMM_BLOCK_CPU_H

#include "core/arena.h"
#include "cpu/matmul.h"

#define fm_block_scratch_for FM_ISA_SYMBOL(fm_block_scratch_for)
#define fm_load_lanes FM_ISA_SYMBOL(fm_load_lanes)
#define fm_multiply_block FM_ISA_SYMBOL(fm_multiply_block)

enum {
  /* The largest block, whose accumulators and packed slices stay in L2. */
  FM_BLOCK_ROWS = 40 * FM_TILE_ROWS,
  FM_BLOCK_COLUMNS = 256,
  FM_SLICE_DEPTH = 256 * FM_WORD_DEPTH,
  FM_SHORTEST_RUN = 32,
  FM_MOST_RUNS = FM_SLICE_DEPTH / FM_SHORTEST_RUN,
  FM_SLICE_WORDS = FM_SLICE_DEPTH / FM_WORD_DEPTH,
  FM_LINE_STRIDE = FM_SLICE_WORDS + 16 /* an odd number of cache lines */
};

/* Terms k to k + depth - 1, in runs that share a scale. k is a multiple of 256. */
typedef struct fm_slice {
  int64_t k, depth, run;
} fm_slice;

FM_INLINE int64_t fm_slice_words(fm_slice slice) {
  return fm_round_up(slice.depth, FM_SHORTEST_RUN) / FM_WORD_DEPTH;
}

typedef struct fm_block_source {
  const void *self;
  /* Stores a line's terms, then zeros up to a multiple of FM_SHORTEST_RUN, and a scale for each
   * run. It may overwrite FM_LANES scales more. */
  void (*load)(const void *self, int64_t line, fm_slice slice, fm_word *words, float *scales);
  void (*prefetch)(const void *self, int64_t line, fm_slice slice); /* optional */
} fm_block_source;

/* A vector of words for each word of a slice, and of scales for each run, `width` apart. */
typedef struct fm_block_lanes {
  fm_word *words;
  float *scales;
  int64_t width;
} fm_block_lanes;

/* Gives a lane to each of FM_LANES lines from `first` on, or zeros from `end` on. It leaves them in
 * `lines` too, FM_LINE_STRIDE apart. */
void fm_load_lanes(const fm_block_source *source, int64_t first, int64_t end, fm_slice slice,
                   fm_word *lines, fm_block_lanes to);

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
