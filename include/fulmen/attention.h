/* Attention. */
#ifndef FULMEN_ATTENTION_H
#define FULMEN_ATTENTION_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each query attends to the rows of kv that its list names; all its heads share them. With j
 * running over indices[t, 0 : lengths[t]] and V the width of out:
 *
 *   logit[j]  = scale * q[t, h] . kv[j]
 *   lse[t, h] = log sum_j exp(logit[j])
 *   out[t, h] = sigmoid(lse[t, h] - sink[h]) * sum_j exp(logit[j] - lse[t, h]) * kv[j, 0 : V]
 *
 * kv is a matrix or a paged cache, in any format of kv_cache.h, and an index is a slot. With
 * extra_kv, j also runs over the rows of it that extra_indices names, under the same softmax.
 *
 * An index that is no slot is skipped, a duplicate counts twice, and a length is clamped to [0, n].
 * Causality lives in the indices. An empty list gives out 0 and lse -inf. Rows that no list names
 * never influence a result. Probabilities may be rounded to bf16, sums are in fp32, and subnormal
 * operands may count as zero.
 *
 * When queries are few, a GPU splits their lists by the lengths that it finds at run time, and may
 * round the parts to bf16. When they are many, it may take neighbours together. So a result's last
 * bits depend on the batch. With `batch_invariant`, on one back end they depend only on H, the
 * scale, the sink, the query, and the value of the row at each place of its lists: not on the
 * batch, the thread count, the caches' formats and pages, or -1 at the end of a list.
 *
 * With an f32 q, kv and extra_kv are f32 matrices, nothing is rounded below fp32, and every call is
 * batch-invariant. That is for exact comparisons: it uses no tensor cores, and is many times
 * slower.
 *
 * If one cache is in FM_KV_E4M3, both are, and kv_scale multiplies their rows with no rounding.
 * Then q may be e4m3 too, and q_scale multiplies it. Scales are finite. With such a q, out is bf16,
 * and FM_BACKEND_SM90 computes q . kv on FP8 tensor cores, whose accumulators are short:
 * docs/attention.md gives the error.
 *
 * With `fp8_probabilities`, FM_BACKEND_SM90 may multiply by the values in FP8 too, which is the
 * fastest way. Each probability is then rounded to e4m3, relative to the largest of 64 neighbours
 * in its list. That moves it by up to 1/16, or by 2^-18 of that largest one, and a row of out by
 * 2% to 4% if its terms cancel like noise, however long the list is. The logits are coarser too.
 *
 * Where a shape starts with T, it may start with B, next_n instead, as in paged_indexer.h. The last
 * dimension of q and of out has stride 1.
 * Limits: T and n at most 2^30, H at most 4096, D from 1 to 1024, V from 1 to D.
 * FM_BACKEND_SM90 takes bf16 or e4m3 q and D of 512 or 576 with V of 512, with the rows of q, the
 * caches and out starting on 16-byte boundaries. Under a bf16 q it takes every format but
 * FM_KV_E4M3, and FM_KV_V4 beside no other but bf16. */
typedef struct fm_sparse_attention_args {
  size_t struct_size;
  fm_tensor q;       /* bf16, e4m3 or f32 [T, H, D] */
  fm_tensor kv;      /* q's dtype [S, D], or a cache */
  fm_tensor indices; /* int [T, n] */
  fm_tensor lengths; /* optional int [T]; n if absent */
  fm_tensor sink;    /* optional float [H], not scaled; -inf if absent */
  fm_tensor out;     /* output, bf16 [T, H, V]; f32 if q is */
  fm_tensor lse;     /* optional output, f32 [T, H]: natural log, without the sink */
  /* Required, finite and not zero. It has no default because these models do not use D^-1/2. */
  double scale;
  fm_tensor extra_kv;      /* optional, with a format and page size of its own */
  fm_tensor extra_indices; /* int [T, any n], given if and only if extra_kv is */
  fm_tensor extra_lengths; /* optional int [T] */
  int64_t batch_invariant; /* nonzero for the promise above */
  /* Optional output, f32 [T, H]: the largest logit; -inf or NaN where lse is. */
  fm_tensor max_logits;
  fm_tensor q_scale;            /* optional float [1] or [], for an e4m3 q */
  fm_tensor kv_scale;           /* likewise, for caches in FM_KV_E4M3 */
  int64_t fp8_probabilities;    /* nonzero lets a kernel round them to e4m3; needs an e4m3 q */
  int64_t format, extra_format; /* FM_KV_*, of kv and extra_kv */
} fm_sparse_attention_args;

FM_API fm_status fm_sparse_attention(const fm_sparse_attention_args *args,
                                     const fm_context *context);
FM_API fm_status fm_sparse_attention_workspace(const fm_sparse_attention_args *args,
                                               const fm_context *context, size_t *bytes);
FM_API fm_status fm_sparse_attention_kernel(const fm_sparse_attention_args *args,
                                            const fm_context *context, const char **name);

#ifdef __cplusplus
}
#endif

#endif
