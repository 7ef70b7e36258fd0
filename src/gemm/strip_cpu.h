/* The block-scaled microkernel: one slice of a strip of b's lines, by all of a block's rows.
 *
 * It computes the transposed product. a's rows lie along the lanes and b is the broadcast operand,
 * so the weights, of which there are usually more, are only widened. */
#ifndef FM_GEMM_STRIP_CPU_H
#define FM_GEMM_STRIP_CPU_H

#include "gemm/lines_cpu.h"

#define fm_multiply_strip FM_ISA_SYMBOL(fm_multiply_strip)

enum {
  FM_STRIP_LINES = 2 * FM_LANES,
  FM_LINE_STRIDE = FM_SLICE_WORDS + 16, /* an odd number of cache lines */
  /* What a vector of a's rows has: a vector for each word and run of a slice, and for each line. */
  FM_VECTOR_WORDS = FM_SLICE_WORDS * FM_LANES,
  FM_VECTOR_SCALES = FM_MOST_RUNS * FM_LANES,
  FM_VECTOR_SUMS = FM_STRIP_LINES * FM_LANES
};

/* Lines `first` to `end` - 1, to be prefetched `each` at a time. */
typedef struct fm_upcoming_lines {
  const fm_lines *lines;
  fm_slice slice;
  int64_t first, end, each;
} fm_upcoming_lines;

FM_INLINE void fm_prefetch_next_lines(fm_upcoming_lines *next) {
  if (next->first < next->end)
    fm_prefetch_lines(next->lines, next->first, fm_min(next->first + next->each, next->end),
                      next->slice);
  next->first += next->each;
}

typedef struct fm_strip {
  const fm_word *a, *lines;
  const float *a_scales;    /* a vector for every 2^a_run_shift words */
  const float *line_scales; /* one for each run, `scale_stride` from line to line, which may be 0 */
  float *acc;
  int64_t vectors, words, run_words, scale_stride;
  int a_run_shift;
} fm_strip;

/* Adds each run's scaled sums to `acc`. On AMX the caller begins and ends the tiles. */
void fm_multiply_strip(const fm_strip *strip, fm_upcoming_lines upcoming);

#endif
