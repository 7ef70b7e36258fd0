/* What the indexer's kernels share. */
#ifndef FM_INDEXER_INDEXER_H
#define FM_INDEXER_INDEXER_H

#include "core/dispatch.h"
#include "topk/rank.h"

FM_BEGIN_C

/* One struct serves both operations: `scores` is the output of one, `indices` of the other. */
typedef struct fm_indexer_problem {
  fm_view q, k, weights, q_scale, k_scale, starts, ends;
  fm_view scores, indices, values;
  int32_t queries, keys, heads, dim; /* T, S, H, D */
  int32_t topk;
  bool keep_outside, sorted, relative;
} fm_indexer_problem;

/* Keys start to end - 1, with 0 <= start <= end <= S. */
typedef struct fm_range {
  int32_t start, end;
} fm_range;

FM_INLINE fm_range fm_indexer_range(const fm_indexer_problem *p, int64_t t) {
  const int64_t start = fm_length_or(&p->starts, t, p->keys, 0);
  const int64_t end = fm_length_or(&p->ends, t, p->keys, p->keys);
  const fm_range range = {(int32_t)start, (int32_t)fm_max(start, end)};
  return range;
}

/* A head's weight with q's scale folded in. */
FM_INLINE float fm_indexer_weight(const fm_indexer_problem *p, int64_t t, int64_t h) {
  return fm_load_float(fm_at(&p->weights, t, h), p->weights.dtype, 0) *
         fm_float_or(&p->q_scale, t, h, 1.0f);
}

/* Scales a sum over heads; adding +0 turns -0 into +0. */
FM_INLINE float fm_scaled_score(float sum, float k_scale) { return fmaf(sum, k_scale, 0.0f); }

/* The most keys that a query can select. */
FM_INLINE int32_t fm_indexer_max_selected(const fm_indexer_problem *p) {
  return (int32_t)fm_min(p->topk, p->keys);
}

/* A range up to this long is selected whole and in order, and so needs no score. */
FM_INLINE int32_t fm_indexer_unscored(const fm_indexer_problem *p) {
  return p->sorted || p->values.data ? 0 : p->topk;
}

/* Writes slot `slot` of query t's result: a selected key's rank, or 0 for padding. */
FM_INLINE void fm_indexer_emit(const fm_indexer_problem *p, int64_t t, int32_t start, int64_t slot,
                               uint64_t rank) {
  ((int32_t *)fm_at(&p->indices, t, 0))[slot] =
      rank ? fm_rank_position(rank) - (p->relative ? start : 0) : -1;
  if (p->values.data)
    ((float *)fm_at(&p->values, t, 0))[slot] = rank ? fm_rank_score(rank) : -INFINITY;
}

/* Checks the outputs of a top-k over `t` queries, adding `flags` to their rules, and sets topk. */
fm_status fm_indexer_check_selection(fm_checker *checker, const fm_tensor *indices,
                                     const fm_tensor *values, fm_dim *t, uint32_t flags,
                                     fm_indexer_problem *p);

extern const fm_kernel fm_indexer_scores_reference, fm_indexer_scores_gpu, fm_indexer_scores_sm90;
extern const fm_kernel fm_indexer_topk_reference, fm_indexer_topk_gpu, fm_indexer_topk_sm90;
extern const fm_kernel *const fm_indexer_scores_kernels[];
FM_DECLARE_CPU_KERNELS(fm_indexer_scores);
FM_DECLARE_CPU_KERNELS(fm_indexer_topk);

FM_END_C

#endif
