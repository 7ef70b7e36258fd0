/* Training sparse attention. */
#ifndef FULMEN_ATTENTION_BACKWARD_H
#define FULMEN_ATTENTION_BACKWARD_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The gradients of fm_sparse_attention's q, kv and sink, given its out and lse and their gradients.
 * With j running over the query's list, as in attention.h:
 *
 *   gate[t, h]   = sigmoid(lse[t, h] - sink[h])
 *   delta[t, h]  = grad_out[t, h] . out[t, h]
 *   p[j]         = min(1, exp(logit[j] - lse[t, h]))
 *   a[j]         = p[j] * gate * (grad_out[t, h] . kv[j, 0 : V] - delta) + p[j] * grad_lse[t, h]
 *   grad_q[t, h] = scale * sum_j a[j] * kv[j]
 *   grad_kv[j]  += scale * a[j] * q[t, h], and in its first V elements p[j] * gate * grad_out[t, h]
 *   grad_sink[h] = -sum_t (1 - gate[t, h]) * delta[t, h]
 *
 * An index that is no row of kv is skipped, a duplicate counts twice, and a length is clamped to
 * [0, n]. A query with an empty list, whose lse is infinite, adds nothing and has a gradient of 0,
 * as has a row that no list names. p and a may be rounded to bf16, sums are in fp32, and subnormal
 * operands may count as zero. The workspace does not grow with T x n.
 *
 * Without `deterministic`, a GPU may add up grad_kv in any order, so that its last bits vary from
 * call to call. With it, the workspace is up to 640 MiB larger.
 *
 * Where a shape starts with T, it may start with B, n instead, as in paged_indexer.h. The last
 * dimension of q, kv, out and their gradients has stride 1.
 * Limits: T, S and n at most 2^30, H at most 4096, D from 1 to 1024, V from 1 to D.
 * FM_BACKEND_SM90 takes D of 512 or 576 with V of 512 and n up to 2^20, with the rows of q, kv,
 * grad_out, grad_q and grad_kv starting on 16-byte boundaries. */
typedef struct fm_sparse_attention_backward_args {
  size_t struct_size;
  fm_tensor q;           /* bf16 [T, H, D] */
  fm_tensor kv;          /* bf16 [S, D] */
  fm_tensor indices;     /* int [T, n] */
  fm_tensor lengths;     /* optional int [T]; n if absent */
  fm_tensor sink;        /* optional float [H]; -inf if absent */
  fm_tensor out;         /* bf16 [T, H, V] */
  fm_tensor lse;         /* f32 [T, H] */
  fm_tensor grad_out;    /* bf16 [T, H, V] */
  fm_tensor grad_lse;    /* optional float [T, H]; 0 if absent */
  fm_tensor grad_q;      /* output, bf16 [T, H, D] */
  fm_tensor grad_kv;     /* output, bf16 or f32 [S, D] */
  fm_tensor grad_sink;   /* optional output, f32 [H]; needs sink */
  double scale;          /* required, finite and not zero */
  int64_t deterministic; /* nonzero gives the same bits every time */
} fm_sparse_attention_backward_args;

FM_API fm_status fm_sparse_attention_backward(const fm_sparse_attention_backward_args *args,
                                              const fm_context *context);
FM_API fm_status fm_sparse_attention_backward_workspace(
    const fm_sparse_attention_backward_args *args, const fm_context *context, size_t *bytes);
FM_API fm_status fm_sparse_attention_backward_kernel(const fm_sparse_attention_backward_args *args,
                                                     const fm_context *context, const char **name);

#ifdef __cplusplus
}
#endif

#endif
