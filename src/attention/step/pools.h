/* What the kernels that expand pools share. */
#ifndef FM_ATTENTION_STEP_POOLS_H
#define FM_ATTENTION_STEP_POOLS_H

#include "core/batch.h"
#include "core/dispatch.h"

FM_BEGIN_C

typedef struct fm_pools_problem {
  fm_view pools, positions, indices;
  fm_page_table table;          /* its page_size is 0 if there is none */
  int32_t capacity;             /* max_pages * page_size */
  int32_t tokens, count, width; /* T, n, m */
  int32_t ratio;
} fm_pools_problem;

/* Consecutive tokens. */
typedef struct fm_pool {
  int32_t first, count;
} fm_pool;

/* Pool i of a query, where pool n is the tail. */
FM_INLINE fm_pool fm_pool_at(const fm_pools_problem *p, int32_t t, fm_token query, int32_t i) {
  const int32_t seen = (query.position + 1) / p->ratio;
  const int32_t entry = i < p->count ? fm_index_at(&p->pools, t, i) : seen;
  const bool counts = i == p->count || (uint32_t)entry < (uint32_t)seen;
  const int32_t first = counts ? entry * p->ratio : 0;
  const fm_pool pool = {first, counts ? (int32_t)fm_min(p->ratio, query.position + 1 - first) : 0};
  return pool;
}

/* What is written for token j of a pool. */
FM_INLINE int32_t fm_pool_element(const fm_pools_problem *p, fm_token query, fm_pool pool,
                                  int32_t j) {
  if (j >= pool.count || pool.first + j >= p->capacity)
    return -1;
  return p->table.page_size ? fm_slot_of(&p->table, query.sequence, pool.first + j)
                            : pool.first + j;
}

FM_INLINE int32_t fm_expanded_at(const fm_pools_problem *p, int32_t t, fm_token query, int32_t j) {
  return fm_pool_element(p, query, fm_pool_at(p, t, query, j / p->ratio), j % p->ratio);
}

extern const fm_kernel fm_expand_pools_reference, fm_expand_pools_gpu;
FM_DECLARE_CPU_KERNELS(fm_expand_pools);

FM_END_C

#endif
