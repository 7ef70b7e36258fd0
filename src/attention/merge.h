/* What the kernels that merge partial results share. */
#ifndef FM_ATTENTION_MERGE_H
#define FM_ATTENTION_MERGE_H

#include "core/dispatch.h"

#include <float.h>

FM_BEGIN_C

typedef struct fm_merge_problem {
  fm_view parts, parts_lse, sink, out, lse;
  int32_t part_count, queries, heads, value_dim; /* P, T, H, V */
} fm_merge_problem;

FM_INLINE const void *fm_merge_part(const fm_merge_problem *p, int64_t part, int64_t t, int64_t h) {
  return (const char *)fm_at(&p->parts, part, t) + h * p->parts.stride[2] * p->parts.element_size;
}

/* -inf for an empty part, under either mark. */
FM_INLINE float fm_merge_part_lse(const fm_merge_problem *p, int64_t part, int64_t t, int64_t h) {
  const int64_t *stride = p->parts_lse.stride;
  const float lse =
      ((const float *)p->parts_lse.data)[part * stride[0] + t * stride[1] + h * stride[2]];
  return lse == INFINITY ? -INFINITY : lse;
}

FM_INLINE void fm_merge_checkpoint(int64_t part) {
#if defined(__CUDACC__) || defined(__HIPCC__)
  (void)part;
#else
  fm_checkpoint_at(part);
#endif
}

/* A head's softmax over its parts and its sink, in fp32. */
typedef struct fm_merge_softmax {
  float row_max, row_sum, factor;
} fm_merge_softmax;

FM_INLINE bool fm_merge_is_long(const fm_merge_problem *p) {
  return p->part_count > FM_LONGEST_CHAIN;
}

FM_INLINE fm_merge_softmax fm_merge_softmax_of(const fm_merge_problem *p, int64_t t, int64_t h,
                                               bool is_long) {
  /* Finite, so that empty parts and an absent sink weigh 0 and not NaN. */
  fm_merge_softmax softmax = {-FLT_MAX, 0, 0};
  for (int32_t part = 0; part < p->part_count; part++, fm_merge_checkpoint(part))
    softmax.row_max = fmaxf(softmax.row_max, fm_merge_part_lse(p, part, t, h));
  float sum = 0;
  for (int32_t part = 0; part < p->part_count; part++, fm_merge_checkpoint(part)) {
    sum += expf(fm_merge_part_lse(p, part, t, h) - softmax.row_max);
    if (is_long)
      fm_carry(&softmax.row_sum, &sum);
  }
  softmax.row_sum += sum;
  softmax.factor =
      1 / (softmax.row_sum + expf(fm_float_or(&p->sink, h, 0, -INFINITY) - softmax.row_max));
  return softmax;
}

/* The weight of a part that is not empty. */
FM_INLINE float fm_merge_weight(fm_merge_softmax softmax, float part_lse) {
  return expf(part_lse - softmax.row_max) * softmax.factor;
}

FM_INLINE void fm_merge_store_lse(const fm_merge_problem *p, int64_t t, int64_t h,
                                  fm_merge_softmax softmax) {
  if (p->lse.data)
    *(float *)fm_at(&p->lse, t, h) = softmax.row_max + logf(softmax.row_sum);
}

extern const fm_kernel fm_merge_attention_reference, fm_merge_attention_gpu;
FM_DECLARE_CPU_KERNELS(fm_merge_attention);

FM_END_C

#endif
