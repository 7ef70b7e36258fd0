/* What the sparse attention kernels share. */
#ifndef FM_ATTENTION_SPARSE_H
#define FM_ATTENTION_SPARSE_H

#include "core/dispatch.h"

FM_BEGIN_C

#define FM_SPARSE_MAX_DIM 1024

typedef struct fm_sparse_problem {
  fm_view q, kv, indices, lengths, sink, out, lse;
  int32_t queries, keys, heads, dim, value_dim; /* T, S, H, D, V */
  int32_t list_length;                          /* n */
  float scale;
} fm_sparse_problem;

/* How many entries of query t's list count. */
FM_INLINE int32_t fm_sparse_length(const fm_sparse_problem *p, int64_t t) {
  return (int32_t)fm_length_or(&p->lengths, t, p->list_length, p->list_length);
}

/* Entry j of query t's list, or -1 past its length. */
FM_INLINE int32_t fm_sparse_entry(const fm_sparse_problem *p, int64_t t, int32_t j,
                                  int32_t length) {
  const int64_t *stride = p->indices.stride;
  return j < length ? ((const int32_t *)p->indices.data)[t * stride[0] + j * stride[1]] : -1;
}

/* The row of kv that the entry names, or -1 if it is masked. */
FM_INLINE int32_t fm_sparse_row(const fm_sparse_problem *p, int64_t t, int32_t j, int32_t length) {
  const int32_t row = fm_sparse_entry(p, t, j, length);
  return (uint32_t)row < (uint32_t)p->keys ? row : -1;
}

/* The share of head h's output that the sink leaves; 0 for an empty list. */
FM_INLINE float fm_sparse_sink_gate(const fm_sparse_problem *p, int64_t h, float lse) {
  if (lse == -INFINITY)
    return 0;
  return p->sink.data ? 1.0f / (1.0f + expf(fm_f32_or(&p->sink, h, 0, 0) - lse)) : 1.0f;
}

extern const fm_kernel fm_sparse_attention_reference, fm_sparse_attention_gpu,
    fm_sparse_attention_sm90;
FM_DECLARE_CPU_KERNELS(fm_sparse_attention);

FM_END_C

#endif
