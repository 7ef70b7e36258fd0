/* Stable sorting by key, largest first. */
#ifndef FM_TOPK_SORT_CPU_H
#define FM_TOPK_SORT_CPU_H

#include "topk/cutoff_cpu.h"

#define fm_split_segment FM_ISA_SYMBOL(fm_split_segment)
#define fm_sort_segment FM_ISA_SYMBOL(fm_sort_segment)

/* A range of a list. Sorting it touches nothing outside, so threads can share the list. */
typedef struct fm_segment {
  int32_t *keys, *positions;
  int32_t *scratch; /* twice the count */
  fm_key_range range;
} fm_segment;

/* Shrinks the segment to its better part and returns the rest; either may be empty. */
fm_segment fm_split_segment(fm_segment *segment);

void fm_sort_segment(fm_segment *segment);

#endif
