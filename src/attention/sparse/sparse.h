/* What the sparse attention kernels share. */
#ifndef FM_ATTENTION_SPARSE_SPARSE_H
#define FM_ATTENTION_SPARSE_SPARSE_H

#include "attention/sink.h"
#include "core/dispatch.h"
#include "kv_cache/cache.h"

#include <float.h>

FM_BEGIN_C

enum { FM_SPARSE_LISTS = 2 };

/* A cache, and each query's list of its slots. An absent one has no entries. */
typedef struct fm_sparse_list {
  fm_kv_cache cache;
  fm_view indices, lengths;
  int32_t entries; /* n */
} fm_sparse_list;

typedef struct fm_sparse_problem {
  fm_view q, sink, out, lse, max_logits;
  fm_sparse_list lists[FM_SPARSE_LISTS];
  int32_t queries, heads, dim, value_dim; /* T, H, D, V */
  float scale;
  bool batch_invariant, fp8_probabilities;
  fm_view q_scale, kv_scale;
} fm_sparse_problem;

/* What multiplies the weighted sum of the rows as they are stored. */
FM_INLINE float fm_sparse_value_scale(const fm_sparse_problem *p) {
  return fm_float_or(&p->kv_scale, 0, 0, 1);
}

/* What multiplies their dot products. Never 0, so that its product with -inf is no NaN. */
FM_INLINE float fm_sparse_logit_scale(const fm_sparse_problem *p) {
  if (!p->q_scale.data && !p->kv_scale.data)
    return p->scale;
  const float scale =
      (float)((double)p->scale * fm_float_or(&p->q_scale, 0, 0, 1) * fm_sparse_value_scale(p));
  return fabsf(scale) < FLT_MIN ? FLT_MIN : scale;
}

/* How many entries of query t's list count. */
FM_INLINE int32_t fm_sparse_length(const fm_sparse_list *list, int64_t t) {
  return (int32_t)fm_length_or(&list->lengths, t, list->entries, list->entries);
}

/* Entry j of query t's list, which is masked past its length. */
FM_INLINE fm_pending_index fm_sparse_entry(const fm_sparse_list *list, int64_t t, int32_t j,
                                           int32_t length) {
  return fm_request_index_at(&list->indices, t, j, j < length);
}

/* The slot that the entry names, or -1 if it is masked. */
FM_INLINE int32_t fm_sparse_slot(const fm_sparse_list *list, int64_t t, int32_t j, int32_t length) {
  const int32_t slot = fm_settle_index(fm_sparse_entry(list, t, j, length));
  return fm_kv_has_slot(&list->cache, slot) ? slot : -1;
}

extern const fm_kernel fm_sparse_attention_reference, fm_sparse_attention_gpu,
    fm_sparse_attention_sm90, fm_sparse_attention_sm90_usual, fm_sparse_attention_codes_sm90,
    fm_sparse_attention_fp8_sm90;
FM_DECLARE_CPU_KERNELS(fm_sparse_attention);

FM_END_C

#endif
