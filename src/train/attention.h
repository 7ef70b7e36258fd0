/* What the kernels of sparse attention's gradients share. */
#ifndef FM_TRAIN_ATTENTION_H
#define FM_TRAIN_ATTENTION_H

#include "core/dispatch.h"

FM_BEGIN_C

enum { FM_BACKWARD_MAX_DIM = 1024 };

/* Any of T, S, n and H may be 0. */
typedef struct fm_backward_problem {
  fm_view q, kv, indices, lengths, sink, out, lse, grad_out, grad_lse;
  fm_view grad_q, grad_kv, grad_sink;
  int32_t queries, keys, entries, heads, dim, value_dim; /* T, S, n, H, D, V */
  float scale;
  bool deterministic;
} fm_backward_problem;

/* How many entries of query t's list count. */
FM_INLINE int32_t fm_backward_length(const fm_backward_problem *p, int64_t t) {
  return (int32_t)fm_length_or(&p->lengths, t, p->entries, p->entries);
}

/* The row of kv that entry j of query t's list names, or -1 if it is skipped. */
FM_INLINE int32_t fm_backward_key(const fm_backward_problem *p, int64_t t, int32_t j,
                                  int32_t length) {
  const int32_t s = j < length ? *(const int32_t *)fm_at(&p->indices, t, j) : -1;
  return 0 <= s && s < p->keys ? s : -1;
}

/* What one head of one query contributes, given each key's dot = q . kv and
 * grad_p = grad_out . kv[0 : V]:
 *
 *   p = min(1, exp(scale * dot - lse))
 *   a = p * (gate * grad_p + offset) */
typedef struct __attribute__((aligned(16))) fm_head_factors {
  float lse; /* +inf for an empty list, which makes p 0 */
  float gate, offset;
  float grad_sink; /* its term of that sum */
} fm_head_factors;

FM_INLINE fm_head_factors fm_head_factors_of(const fm_backward_problem *p, int64_t t, int64_t h,
                                             float delta) {
  const float lse = *(const float *)fm_at(&p->lse, t, h);
  const float sink = fm_f32_or(&p->sink, h, 0, -INFINITY);
  const float gate = 1 / (1 + expf(sink - lse));
  const fm_head_factors none = {INFINITY, 0, 0, 0};
  const fm_head_factors some = {lse, gate, fm_f32_or(&p->grad_lse, t, h, 0) - gate * delta,
                                -delta / (1 + expf(lse - sink))};
  return isinf(lse) ? none : some;
}

extern const fm_kernel fm_sparse_attention_backward_reference, fm_sparse_attention_backward_gpu,
    fm_sparse_attention_backward_sm90;
FM_DECLARE_CPU_KERNELS(fm_sparse_attention_backward);

FM_END_C

#endif
