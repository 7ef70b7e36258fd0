/* Some rows of an operand, as the CPU's loops read them. */
#ifndef FM_GEMM_LINES_CPU_H
#define FM_GEMM_LINES_CPU_H

#include "gemm/block_cpu.h"
#include "gemm/gemm.h"

#define fm_load_adjustments FM_ISA_SYMBOL(fm_load_adjustments)
#define fm_load_line_floats FM_ISA_SYMBOL(fm_load_line_floats)
#define fm_load_line_scales FM_ISA_SYMBOL(fm_load_line_scales)
#define fm_source_of_lines FM_ISA_SYMBOL(fm_source_of_lines)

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

/* The two halves of an fm_block_source's `load`, the first with floats in place of words. */
void fm_load_line_floats(const fm_lines *lines, int64_t line, fm_slice slice, float *to);
void fm_load_line_scales(const fm_lines *lines, int64_t line, fm_slice slice, float *to);

/* For each FM_NVFP4_BLOCK terms of the slice, NVFP4's scale or what a zero point adds. Then zeros
 * up to a multiple of FM_NVFP4_RUN. */
void fm_load_adjustments(const fm_lines *lines, int64_t line, fm_slice slice, float *to);

fm_block_source fm_source_of_lines(const fm_lines *lines);

#endif
