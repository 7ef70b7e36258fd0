/* A checked tensor, in the compact form that kernels take by value. */
#ifndef FM_CORE_VIEW_H
#define FM_CORE_VIEW_H

#include "core/convert.h"
#include "core/index.h"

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

/* The rows of an optional tensor from `row` on. */
FM_INLINE fm_view fm_view_from(fm_view view, int64_t row) {
  view.data = view.data ? fm_at(&view, row, 0) : NULL;
  return view;
}

/* Element [i, j] of an optional tensor of f32, bf16 or f16. */
FM_INLINE float fm_float_or(const fm_view *view, int64_t i, int64_t j, float absent) {
  const fm_dtype dtype = FM_ANY_TYPES ? view->dtype : FM_F32;
  return view->data ? fm_load_wide(view->data, dtype, i * view->stride[0] + j * view->stride[1])
                    : absent;
}

/* Element [i, j] of a tensor of i32 or i64. */
FM_INLINE int32_t fm_index_at(const fm_view *view, int64_t i, int64_t j) {
  return fm_load_index(view->data, view->dtype, i * view->stride[0] + j * view->stride[1]);
}

FM_INLINE fm_pending_index fm_request_index_at(const fm_view *view, int64_t i, int64_t j,
                                               bool wanted) {
  return fm_request_index(view->data, view->dtype, i * view->stride[0] + j * view->stride[1],
                          wanted);
}

/* Whether this build of a file can read indices or small floats of that view. */
FM_INLINE bool fm_is_readable(const fm_view *view) {
  return FM_ANY_TYPES || view->dtype == FM_DTYPE_NONE || view->element_size == 4;
}

/* Element i of an optional vector of i32 or i64, clamped to [0, limit]. */
FM_INLINE int64_t fm_length_or(const fm_view *view, int64_t i, int64_t limit, int64_t absent) {
  return view->data ? fm_clamp(fm_index_at(view, i, 0), 0, limit) : absent;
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
