/* Reading indices of either width. */
#ifndef FM_CORE_INDEX_H
#define FM_CORE_INDEX_H

#include "core/base.h"

/* Even branches that are never taken cost some kernels several percent. Those are compiled a second
 * time with FM_USUAL_TYPES, for calls whose indices are i32 and whose small floats are f32. */
#ifdef FM_USUAL_TYPES
#define FM_ANY_TYPES false
#define FM_TYPED_SYMBOL(name) name##_usual
#else
#define FM_ANY_TYPES true
#define FM_TYPED_SYMBOL(name) name
#endif

/* Element `offset` of an array of i32 or i64. It saturates, and every limit is under 2^31, so a
 * value that int32 cannot hold is out of range too. */
FM_INLINE int32_t fm_load_index(const void *data, fm_dtype dtype, int64_t offset) {
  if (!FM_ANY_TYPES || dtype != FM_I64)
    return ((const int32_t *)data)[offset];
  return (int32_t)fm_clamp(((const int64_t *)data)[offset], INT32_MIN, INT32_MAX);
}

/* An index whose load is in flight. Nothing is computed from it until fm_settle_index, so a GPU
 * thread does not stall on the load before then. */
typedef struct fm_pending_index {
  int32_t low, high;
} fm_pending_index;

FM_INLINE fm_pending_index fm_request_index(const void *data, fm_dtype dtype, int64_t offset,
                                            bool wanted) {
  const bool is_wide = FM_ANY_TYPES && dtype == FM_I64;
  const int32_t *words = (const int32_t *)data;
  const fm_pending_index index = {wanted ? words[offset * (1 + is_wide)] : -1,
                                  wanted && is_wide ? words[2 * offset + 1] : 0};
  return index;
}

/* Negative if it was not wanted, or is no int32 from 0 up. */
FM_INLINE int32_t fm_settle_index(fm_pending_index index) { return index.high ? -1 : index.low; }

#endif
