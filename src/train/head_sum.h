/* The scores of listed keys and the attention mass. Both add up, over a query's heads, a function
 * of each head's dot product with a key. */
#ifndef FM_TRAIN_HEAD_SUM_H
#define FM_TRAIN_HEAD_SUM_H

#include "core/dispatch.h"
#include "train/keys.h"

FM_BEGIN_C

typedef struct fm_head_sum_problem {
  fm_key_lists lists;
  fm_view q, k;     /* k is [S, G, D], or [S, D] if G is 1 */
  fm_view per_head; /* the weights, or lse */
  fm_view out;
  int32_t heads, groups, dim;
  float scale; /* of the mass's logits */
  bool is_mass;
} fm_head_sum_problem;

FM_INLINE float fm_per_head(const fm_head_sum_problem *p, int64_t t, int64_t h) {
  return fm_load_float(fm_at(&p->per_head, t, h), p->per_head.dtype, 0);
}

/* What a column without a key gets. */
FM_INLINE float fm_sum_of_no_key(const fm_head_sum_problem *p) {
  return p->is_mass ? 0 : -INFINITY;
}

/* Each operation has its own names for the same kernels. */
extern const fm_kernel fm_indexer_selected_reference, fm_indexer_selected_gpu,
    fm_indexer_selected_sm90, fm_indexer_selected_sm90_usual;
extern const fm_kernel fm_attention_mass_reference, fm_attention_mass_gpu, fm_attention_mass_sm90,
    fm_attention_mass_sm90_usual;
FM_DECLARE_CPU_KERNELS(fm_indexer_selected);
FM_DECLARE_CPU_KERNELS(fm_attention_mass);

FM_END_C

#endif
