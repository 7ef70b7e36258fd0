/* Some rows of an operand, as the CPU's loops read them. */
#ifndef FM_GEMM_LINES_CPU_H
#define FM_GEMM_LINES_CPU_H

#include "cpu/words.h"
#include "gemm/gemm.h"

#define fm_load_adjustments FM_ISA_SYMBOL(fm_load_adjustments)
#define fm_load_folded_line FM_ISA_SYMBOL(fm_load_folded_line)
#define fm_load_line_floats FM_ISA_SYMBOL(fm_load_line_floats)
#define fm_load_line_scales FM_ISA_SYMBOL(fm_load_line_scales)
#define fm_load_line_words FM_ISA_SYMBOL(fm_load_line_words)
#define fm_prefetch_lines FM_ISA_SYMBOL(fm_prefetch_lines)

enum {
  FM_SLICE_WORDS = 256,
  FM_SLICE_DEPTH = FM_SLICE_WORDS * FM_WORD_DEPTH,
  FM_MOST_RUNS = FM_SLICE_DEPTH / FM_GEMM_BLOCK_STEP
};

/* Terms k to k + depth - 1, in runs that share a scale. k is a multiple of 256. */
typedef struct fm_slice {
  int64_t k, depth, run;
} fm_slice;

FM_INLINE int64_t fm_slice_words(fm_slice slice) {
  return fm_round_up(slice.depth, FM_GEMM_BLOCK_STEP) / FM_WORD_DEPTH;
}

typedef struct fm_lines {
  const fm_operand_view *of;
  int64_t group, first;
  const int32_t *order; /* if set, `first` counts in this list of rows */
} fm_lines;

FM_INLINE int64_t fm_row_of_line(const fm_lines *lines, int64_t line) {
  return lines->order ? lines->order[lines->first + line] : lines->first + line;
}

FM_INLINE const uint8_t *fm_line_values(const fm_lines *lines, int64_t line, int64_t k) {
  return fm_operand_values_at(lines->of, lines->group, fm_row_of_line(lines, line),
                              fm_format_bytes(lines->of->format, k));
}

/* These store a line's terms, and then zeros up to a multiple of FM_GEMM_BLOCK_STEP. */
void fm_load_line_floats(const fm_lines *lines, int64_t line, fm_slice slice, float *to);
void fm_load_line_words(const fm_lines *lines, int64_t line, fm_slice slice, fm_word *to);

/* The same for up to FM_SLICE_DEPTH terms of MXFP4, times their scales. Returns false if one of
 * those is outside 2^-64 to 2^64, and then the words are of no use. */
bool fm_load_folded_line(const fm_lines *lines, int64_t line, fm_slice slice, fm_word *to);

/* A scale for each run. It may overwrite FM_LANES more. */
void fm_load_line_scales(const fm_lines *lines, int64_t line, fm_slice slice, float *to);

/* For each FM_NVFP4_BLOCK terms of the slice, NVFP4's scale or what a zero point adds. Then zeros
 * up to a multiple of FM_NVFP4_RUN. */
void fm_load_adjustments(const fm_lines *lines, int64_t line, fm_slice slice, float *to);

void fm_prefetch_lines(const fm_lines *lines, int64_t first, int64_t end, fm_slice slice);

#endif
