/* The backward passes of the indexer and of sparse attention. From the dot product of each head
 * with each key, both compute its gradient `a` (FlashAttention's dS), and attention also the
 * probability `p`. These are the factors in
 *
 *   grad_q[t, h]  = sum_j a[h, j] * k[j]
 *   grad_k[j]    += sum_h a[h, j] * q[t, h] + p[h, j] * grad_out[t, h] */
#ifndef FM_TRAIN_GRADIENTS_H
#define FM_TRAIN_GRADIENTS_H

#include "core/dispatch.h"
#include "train/keys.h"

FM_BEGIN_C

/* Hopper's kernels accumulate a row of grad_q in the tensor cores, which round toward zero. */
enum { FM_SM90_MAX_COLUMNS = 1 << 20 };

/* Attention's H may be 0. */
typedef struct fm_gradients {
  fm_key_lists lists;
  fm_view q, k, grad_out, grad_q, grad_k;
  int32_t heads, dim;
  int32_t value_dim; /* the width of grad_out, or 0 for the indexer */
  bool deterministic, accumulate;
} fm_gradients;

typedef struct fm_indexer_gradients {
  fm_gradients base;
  fm_view weights, grad_scores, grad_weights;
} fm_indexer_gradients;

FM_INLINE float fm_head_weight(const fm_indexer_gradients *p, int64_t t, int64_t h) {
  return h < p->base.heads ? fm_load_float(fm_at(&p->weights, t, h), p->weights.dtype, 0) : 0;
}

FM_INLINE float fm_grad_score(const fm_indexer_gradients *p, int64_t t, int64_t column) {
  return fm_load_float(fm_at(&p->grad_scores, t, 0), p->grad_scores.dtype, column);
}

enum { FM_ATTENTION_GRADIENTS_MAX_DIM = 1024, FM_ATTENTION_GRADIENTS_MAX_HEADS = 4096 };

typedef struct fm_attention_gradients {
  fm_gradients base;
  fm_view sink, out, lse, grad_lse, grad_sink;
  float scale;
} fm_attention_gradients;

/* What one head of one query contributes, given each key's score = q . kv and
 * grad_prob = grad_out . kv[0 : V]. With e = min(1, exp(scale * score - lse)):
 *
 *   a = e * scale * (gate * grad_prob + offset)
 *   p = e * gate */
typedef struct __attribute__((aligned(16))) fm_head_factors {
  float lse;
  float gate, offset;
  float grad_sink; /* its term of that sum */
} fm_head_factors;

/* Those of an empty list, or of a head past the last. */
FM_INLINE fm_head_factors fm_no_head_factors(void) {
  const fm_head_factors none = {INFINITY, 0, 0, 0};
  return none;
}

FM_INLINE fm_head_factors fm_head_factors_of(const fm_attention_gradients *p, int64_t t, int64_t h,
                                             float delta) {
  const float lse = *(const float *)fm_at(&p->lse, t, h);
  const float sink = fm_float_or(&p->sink, h, 0, -INFINITY);
  const float gate = 1 / (1 + expf(sink - lse));
  const fm_head_factors some = {lse, gate, fm_float_or(&p->grad_lse, t, h, 0) - gate * delta,
                                -delta / (1 + expf(lse - sink))};
  return isinf(lse) ? fm_no_head_factors() : some;
}

extern const fm_kernel fm_indexer_backward_reference, fm_indexer_backward_gpu,
    fm_indexer_backward_sm90, fm_listed_indexer_backward_sm90;
extern const fm_kernel fm_sparse_attention_backward_reference, fm_sparse_attention_backward_gpu,
    fm_sparse_attention_backward_sm90;
FM_DECLARE_CPU_KERNELS(fm_indexer_backward);
FM_DECLARE_CPU_KERNELS(fm_sparse_attention_backward);

FM_END_C

#endif
