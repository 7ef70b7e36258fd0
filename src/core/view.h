/* A checked tensor, in the compact form that kernels take by value. */
#ifndef FM_CORE_VIEW_H
#define FM_CORE_VIEW_H

#include "core/dtype.h"

#define FM_VIEW_DIMS 4

/* `data` is NULL for an absent tensor. A dimension of size 1 has stride 0. */
typedef struct fm_view {
  void *data;
  int64_t stride[FM_VIEW_DIMS]; /* in elements */
  fm_dtype dtype;
  int32_t element_size;
} fm_view;

/* The address of element [i, j]; pass j = 0 for a vector. */
FM_INLINE void *fm_at(const fm_view *view, int64_t i, int64_t j) {
  return (char *)view->data + (i * view->stride[0] + j * view->stride[1]) * view->element_size;
}

/* Element [i, j] of an optional f32 tensor. */
FM_INLINE float fm_f32_or(const fm_view *view, int64_t i, int64_t j, float absent) {
  return view->data ? ((const float *)view->data)[i * view->stride[0] + j * view->stride[1]]
                    : absent;
}

/* Element i of an optional i32 vector, clamped to [0, limit]. */
FM_INLINE int64_t fm_length_or(const fm_view *view, int64_t i, int64_t limit, int64_t absent) {
  return view->data ? fm_clamp(((const int32_t *)view->data)[i * view->stride[0]], 0, limit)
                    : absent;
}

/* Whether every row that the first `outer_dims` dimensions reach starts at a multiple of `bytes`.
 */
FM_INLINE bool fm_rows_aligned(const fm_view *view, int outer_dims, int64_t bytes) {
  uint64_t bits = (uintptr_t)view->data;
  for (int d = 0; d < outer_dims; d++)
    bits |= (uint64_t)(view->stride[d] * view->element_size);
  return bits % (uint64_t)bytes == 0;
}

#endif
