/* Dense attention over a paged cache or contiguous tensors, for prefill and decode.
 *
 * Sequence b has the rows q_offsets[b] to q_offsets[b + 1] - 1 of q, n of them, and L keys. Its
 * query i stands at position p = L - n + i, so that the two end together. It sees key s unless
 * `causal` and s > p, or there is a `window` and s <= p - window, or a `window_after` and
 * s > p + window_after. Query head h reads key head h / (Hq / Hkv). Over the keys that it sees,
 * each times its page's scale as its value is:
 *
 *   logit[s]  = scale * q_scale * q[t, h] . k[s], then soft_cap * tanh(logit[s] / soft_cap)
 *   lse[t, h] = log sum_s exp(logit[s])
 *   out[t, h] = sigmoid(lse[t, h] - sink[h]) * sum_s exp(logit[s] - lse[t, h]) * v[s]
 *
 * A query that sees nothing, or is in no sequence, gets out 0 and lse -inf. Probabilities may be
 * rounded to bf16 or f16, sums are in fp32, and subnormal operands may count as zero. Over an FP8
 * cache, a bf16 q may lose the bits that are under 2^-38 of its head's largest element.
 *
 * k and v are [pages, page_size, Hkv, D or V] with any strides, which covers NHD, HND and the two
 * packed together; [S, Hkv, D or V] is S pages of one key. v may be a view of k, as in MLA. A
 * sequence's keys are found in one of four ways:
 *
 *   block_table   key s is number s % page_size of page block_table[b, s / page_size]; L is
 *                 kv_lengths[b]
 *   page lists    FlashInfer's: its pages are page_indices[page_indptr[b] : page_indptr[b + 1]],
 *                 of which the last holds last_page_lengths[b] keys
 *   kv_offsets    it has the slots kv_offsets[b] to kv_offsets[b + 1] - 1, where a slot is
 *                 page * page_size + number
 *   none of them  B divides pages, and each sequence has that share in a row, so [B, S, Hkv, D]
 *                 is a plain batch; L is kv_lengths[b], or all that those pages hold
 *
 * Offsets and lengths are clamped to their ranges, and a page number out of range masks its keys.
 * An entry of q_offsets counts as the largest so far. A key that a query does not see never
 * influences its result, whatever bits it holds, and page numbers past a length are not read.
 *
 * q, k and v are all bf16, all f16 or all e4m3; or k and v are e4m3 or e5m2 under a bf16 or f16 q.
 * out is of q's dtype, or either of bf16 and f16 for an e4m3 q. Scales are finite and at least 0.
 * For one scale a tensor, broadcast kv_scales by strides of 0; for one each 128 keys of a
 * contiguous tensor, describe it as pages of 128.
 *
 * With `fp8_probabilities`, FM_BACKEND_SM90 multiplies by v in FP8 too, which is the fastest way.
 * Each probability times its value's scale is then rounded to e4m3, relative to the largest of 128
 * neighbours. That moves it by up to 1/16, or by 2^-18 of that largest one, and a row of out by
 * about 2.5% if its terms cancel like noise, however many keys there are. lse is as accurate as
 * without. A scale of v must be at most 2^48, and one under 2^-64 may count as 0.
 *
 * When queries are few, their keys are split over the device, so a result's last bits depend on the
 * batch. With `batch_invariant`, on one back end they depend only on the query, its position, its
 * sequence's keys, and the options, dtypes and head counts.
 *
 * Where a shape starts with T, it may start with B, n instead, as in paged_indexer.h. The last
 * dimension of q, k, v and out has stride 1.
 * Limits: T, B, pages * page_size and the keys that a table or the lists can name are at most 2^30,
 * Hq at most 4096. D and V are multiples of 8, up to 576 and 512.
 * FM_BACKEND_SM90 takes D and V up to 256, which for an FP8 cache are multiples of 16, and T * Hq
 * up to 2^30, with the rows of q, k, v and out starting on 16-byte boundaries. It also takes MLA in
 * bf16 with no soft cap: one key head of 576, whose first 512 elements are v. For few queries over
 * an FP8 cache it runs the kernel of FM_BACKEND_GPU, unless the probabilities are in FP8. */
#ifndef FULMEN_PAGED_ATTENTION_H
#define FULMEN_PAGED_ATTENTION_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fm_paged_attention_args {
  size_t struct_size;
  fm_tensor q; /* [T, Hq, D] */
  fm_tensor k; /* [pages, page_size, Hkv, D], where Hkv divides Hq */
  fm_tensor v; /* [pages, page_size, Hkv, V] */
  /* Optional int [B + 1]. If absent, each sequence has T / B queries, with B from the tensors
   * below, or else from a shape [B, n, ...], or else 1. */
  fm_tensor q_offsets;
  fm_tensor block_table;       /* optional int [B, max_pages] */
  fm_tensor kv_lengths;        /* int [B]; needed by a table, optional with none of these */
  fm_tensor page_indptr;       /* optional int [B + 1]; these three come together */
  fm_tensor page_indices;      /* int [any] */
  fm_tensor last_page_lengths; /* int [B] */
  fm_tensor kv_offsets;        /* optional int [B + 1] */
  fm_tensor q_scale;           /* optional float [1] or [], for an e4m3 q */
  fm_tensor kv_scales;         /* optional float [pages, Hkv, 2], of k and of v, if they are FP8 */
  fm_tensor sink;              /* optional float [Hq], not scaled */
  fm_tensor out;               /* output, [T, Hq, V] */
  fm_tensor lse;               /* optional output, f32 [T, Hq]: natural log, without the sink */
  double scale;                /* positive and finite; 0 means D^-1/2 */
  double soft_cap;             /* positive and finite; 0 means none */
  int64_t window; /* keys back from a query's position, its own included; 0 means all */
  int32_t causal;
  int32_t batch_invariant;
  int64_t fp8_probabilities; /* nonzero lets a kernel round them to e4m3; needs an e4m3 q */
  int64_t window_after; /* keys that a query sees past its position, unless causal; 0 means all */
} fm_paged_attention_args;

FM_API fm_status fm_paged_attention(const fm_paged_attention_args *args, const fm_context *context);
FM_API fm_status fm_paged_attention_workspace(const fm_paged_attention_args *args,
                                              const fm_context *context, size_t *bytes);
FM_API fm_status fm_paged_attention_kernel(const fm_paged_attention_args *args,
                                           const fm_context *context, const char **name);

#ifdef __cplusplus
}
#endif

#endif
