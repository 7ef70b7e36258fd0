#include "tensor/modes.h"

#include <stdlib.h>

int64_t fm_group_size(const fm_modes *modes, int group) {
  const int64_t most = (int64_t)1 << 62;
  int64_t size = 1;
  for (int mode = modes->first[group]; mode < modes->first[group + 1]; mode++)
    if (__builtin_mul_overflow(size, modes->size[mode], &size) || size > most)
      size = most;
  return size;
}

int fm_add_mode(fm_modes *modes, int group, int64_t size) {
  const int mode = modes->first[FM_MODE_GROUPS];
  modes->size[mode] = size;
  for (int later = group + 1; later <= FM_MODE_GROUPS; later++)
    modes->first[later]++;
  return mode;
}

static void swap(int64_t *pair) {
  const int64_t first = pair[0];
  pair[0] = pair[1];
  pair[1] = first;
}

static void swap_with_next(fm_modes *modes, int mode, fm_strided *tensors, size_t count) {
  swap(&modes->size[mode]);
  for (size_t i = 0; i < count; i++)
    swap(&tensors[i].stride[mode]);
}

static void drop(fm_modes *modes, int group, int mode, fm_strided *tensors, size_t count) {
  for (; mode + 1 < modes->first[FM_MODE_GROUPS]; mode++)
    swap_with_next(modes, mode, tensors, count);
  for (int later = group + 1; later <= FM_MODE_GROUPS; later++)
    modes->first[later]--;
}

static bool steps_with_next(const fm_modes *modes, int mode, const fm_strided *tensors,
                            size_t count) {
  int64_t product = 0;
  for (size_t i = 0; i < count; i++)
    if (__builtin_mul_overflow(tensors[i].stride[mode + 1], modes->size[mode + 1], &product) ||
        tensors[i].stride[mode] != product)
      return false;
  return !__builtin_mul_overflow(modes->size[mode], modes->size[mode + 1], &product);
}

void fm_simplify_group(fm_modes *modes, int group, const fm_strided *leader, fm_strided *tensors,
                       size_t count) {
  const int first = modes->first[group];
  for (int mode = modes->first[group + 1] - 1; mode >= first; mode--)
    if (modes->size[mode] == 1)
      drop(modes, group, mode, tensors, count);
  for (int end = modes->first[group + 1]; leader && end > first; end--)
    for (int mode = first; mode + 1 < end; mode++)
      if (llabs(leader->stride[mode]) < llabs(leader->stride[mode + 1]))
        swap_with_next(modes, mode, tensors, count);
  for (int mode = modes->first[group + 1] - 2; mode >= first; mode--)
    if (steps_with_next(modes, mode, tensors, count)) {
      modes->size[mode + 1] *= modes->size[mode];
      drop(modes, group, mode, tensors, count);
    }
}

bool fm_has_aligned_runs(const fm_modes *modes, const fm_strided *x, int mode, int64_t length) {
  bool aligned = x->stride[mode] == 1 && modes->size[mode] % length == 0 &&
                 (uintptr_t)x->data % (length * fm_dtype_size(x->dtype)) == 0;
  for (int other = 0; other < modes->first[FM_MODE_GROUPS]; other++)
    aligned &= other == mode || x->stride[other] % length == 0;
  return aligned;
}

fm_strided fm_strided_from(const fm_tensor *x, const int *mode_of, int ndim) {
  fm_strided strided = {.data = x->data, .dtype = x->dtype};
  for (int d = 0; d < x->ndim; d++)
    strided.stride[mode_of[ndim - x->ndim + d]] = x->strides[d];
  return strided;
}
