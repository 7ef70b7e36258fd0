/* Whether two tensors share a byte. */
#ifndef FM_CORE_OVERLAP_H
#define FM_CORE_OVERLAP_H

#include "core/base.h"

FM_BEGIN_C

/* The bytes of an argument: runs of `run_bytes` at `begin` plus any sum of its steps. */
typedef struct fm_span {
  const char *name;
  uintptr_t begin, end;
  bool written;
  int32_t step_count; /* 0 if it has no gaps, and then the rest is not read */
  int64_t run_bytes;
  struct {
    int64_t bytes, most; /* it is taken up to `most` times */
  } steps[FM_MAX_DIMS];
} fm_span;

/* Exact, but true for the rare pair of tangled strides that would take long to tell apart. */
bool fm_spans_meet(const fm_span *a, const fm_span *b);

FM_END_C

#endif
