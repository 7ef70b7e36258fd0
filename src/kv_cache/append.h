/* What the kernels that append to a cache share. */
#ifndef FM_KV_CACHE_APPEND_H
#define FM_KV_CACHE_APPEND_H

#include "core/dispatch.h"
#include "kv_cache/cache.h"

FM_BEGIN_C

typedef struct fm_append_problem {
  fm_view x, tail, slots, scale;
  fm_kv_cache cache;
  int32_t tokens;
  int32_t tail_start; /* the width of x */
} fm_append_problem;

FM_INLINE int32_t fm_append_slot(const fm_append_problem *p, int64_t t) {
  return fm_index_at(&p->slots, t, 0);
}

FM_INLINE float fm_append_scale(const fm_append_problem *p) {
  return fm_float_or(&p->scale, 0, 0, 1);
}

/* Element d of row t. */
FM_INLINE float fm_append_element(const fm_append_problem *p, int64_t t, int32_t d) {
  return d < p->tail_start ? fm_load_float(fm_at(&p->x, t, 0), p->x.dtype, d)
                           : fm_load_float(fm_at(&p->tail, t, 0), p->x.dtype, d - p->tail_start);
}

extern const fm_kernel fm_kv_append_reference, fm_kv_append_gpu;
FM_DECLARE_CPU_KERNELS(fm_kv_append);

FM_END_C

#endif
