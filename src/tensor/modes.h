/* A mode is a dimension that several tensors step through together. An operation sorts its modes
 * into groups, and counts each group's elements by one index, whose last mode moves fastest. */
#ifndef FM_TENSOR_MODES_H
#define FM_TENSOR_MODES_H

#include "core/dispatch.h"

FM_BEGIN_C

enum { FM_MAX_MODES = 12, FM_MODE_GROUPS = 4 };

typedef struct fm_modes {
  int64_t size[FM_MAX_MODES];
  int32_t first[FM_MODE_GROUPS + 1]; /* of each group, and then their count */
} fm_modes;

/* A tensor, with a stride of 0 for a mode that it lacks. */
typedef struct fm_strided {
  void *data;
  int64_t stride[FM_MAX_MODES];
  fm_dtype dtype; /* FM_DTYPE_NONE if it is absent */
} fm_strided;

/* The elements in a group, or 2^62 if there are more. */
int64_t fm_group_size(const fm_modes *modes, int group);

FM_INLINE int64_t fm_offset_in(const fm_modes *modes, int group, const fm_strided *x,
                               int64_t index) {
  int64_t offset = 0;
  for (int mode = modes->first[group + 1] - 1; index && mode >= modes->first[group]; mode--) {
    const int64_t outer = index < modes->size[mode] ? 0 : fm_quotient(index, modes->size[mode]);
    offset += (index - outer * modes->size[mode]) * x->stride[mode];
    index = outer;
  }
  return offset;
}

/* A group's fastest mode. One with no modes is like a mode of size 1. */
FM_INLINE int64_t fm_inner_size(const fm_modes *modes, int group) {
  return modes->first[group] < modes->first[group + 1] ? modes->size[modes->first[group + 1] - 1]
                                                       : 1;
}
FM_INLINE int64_t fm_inner_stride(const fm_modes *modes, int group, const fm_strided *x) {
  return modes->first[group] < modes->first[group + 1] ? x->stride[modes->first[group + 1] - 1] : 0;
}

/* Adds a mode to the last group so far, or to a later one, and returns its number. */
int fm_add_mode(fm_modes *modes, int group, int64_t size);

/* Drops a group's modes of size 1, and merges neighbours that step as one in all the tensors. With
 * `leader`, they are first put in the order of its strides. */
void fm_simplify_group(fm_modes *modes, int group, const fm_strided *leader, fm_strided *tensors,
                       size_t count);

/* Whether x can be read in aligned runs of `length` elements along a mode. */
bool fm_has_aligned_runs(const fm_modes *modes, const fm_strided *x, int mode, int64_t length);

/* A checked tensor whose dimensions are the modes `mode_of`. If it has fewer than `ndim`, it has
 * the last of them. */
fm_strided fm_strided_from(const fm_tensor *x, const int *mode_of, int ndim);

FM_END_C

#endif
