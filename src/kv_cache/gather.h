/* What the kernels that gather from a cache share. */
#ifndef FM_KV_CACHE_GATHER_H
#define FM_KV_CACHE_GATHER_H

#include "core/dispatch.h"
#include "kv_cache/cache.h"

FM_BEGIN_C

typedef struct fm_gather_problem {
  fm_kv_cache cache;
  fm_view slots, scale, out;
  int32_t rows; /* N */
} fm_gather_problem;

/* The slot of row i, or -1 if it is masked. */
FM_INLINE int32_t fm_gather_slot(const fm_gather_problem *p, int64_t i) {
  const int32_t slot = fm_index_at(&p->slots, i, 0);
  return fm_kv_has_slot(&p->cache, slot) ? slot : -1;
}

FM_INLINE float fm_gather_scale(const fm_gather_problem *p) {
  return fm_float_or(&p->scale, 0, 0, 1);
}

extern const fm_kernel fm_kv_gather_reference, fm_kv_gather_gpu;
FM_DECLARE_CPU_KERNELS(fm_kv_gather);

FM_END_C

#endif
