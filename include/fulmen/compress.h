/* The compressors of DeepSeek-V4 and V4.1, and GLM's k-pool, for prefill, chunks and decode alike.
 *
 * A sequence's positions are cut into windows of `ratio`, and the token at a window's last position
 * closes it. Window e becomes entry e, of D elements. Each channel d has a softmax of its own over
 * the window's positions s:
 *
 *   logit[s]  = gate[s, d] + bias[s % ratio, d], rounded to fp32
 *   pooled[d] = sum_s softmax(logit)[s] * x[s, d], or 0 if every logit is -inf
 *   entry     = RoPE(pooled / sqrt(mean(pooled^2) + epsilon) * norm_weight)
 *
 * An absent bias is 0, as in V4.1. With a ratio of 1 the gate may be absent too, and pooled is x.
 * `skip_norm` leaves out the division, as the k-pool does.
 *
 * RoPE takes row e * ratio of cos and sin, and turns the last R elements in neighbouring pairs,
 * (a, b) -> (a cos - b sin, b cos + a sin). An entry whose row is outside the tables becomes NaN,
 * and a call is refused if its shapes tell that there is one. Sums are in fp32.
 *
 * Without `overlap` (HCA), C = D and an entry spans W = ratio positions. With it (CSA and its
 * indexer), C = 2 D and W = 2 ratio: the softmax runs over column D + d of window e together with
 * column d of window e - 1, if there is one.
 *
 * In one call, a sequence's tokens are neighbouring rows at consecutive positions. A token whose
 * position is outside [0, 2^30), or whose sequence is negative or no row of `state`, is padding:
 * it may stand before or after them, and is neither read nor stored.
 *
 * Positions ahead of a sequence's first token in the call come from `state`; without one they are
 * left out of the softmax. Afterwards state[b, s % ring] holds x and then gate for the last `ring`
 * positions s that the call has of sequence b. So a state needs no clearing, for a new sequence
 * either, and a call may start up to ring - W + 1 positions before the furthest that any has ended:
 * that many speculative tokens can be taken back. On one back end, an entry has the same bits
 * however its tokens were batched or spread over calls.
 *
 * A token that closes a window writes the entry to slot slots[t] of `out`, unless that is no slot,
 * and nothing else in `out` changes. Two such tokens must not name one slot. fm_recent_slots finds
 * the slots in a paged cache. A cache receives what fm_kv_append makes of the f32 entry.
 * For the indexer's keys, take an f32 `out` of T rows with slots[t] = t, and hand it to
 * fm_indexer_prepare_k, whose own slots skip the rows that were not written.
 *
 * Where a shape starts with T, it may start with B, n instead, as in paged_indexer.h. The last
 * dimension of x, gate, bias, cos, sin, state and out has stride 1. No back end needs a workspace.
 * Limits: T and ring at most 2^30, D from 1 to 1024, ratio from 1 to 512, R even and at most D. */
#ifndef FULMEN_COMPRESS_H
#define FULMEN_COMPRESS_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fm_compress_args {
  size_t struct_size;
  fm_tensor x;           /* float [T, C] */
  fm_tensor gate;        /* [T, C], of x's dtype; optional if W is 1, without bias and state */
  fm_tensor bias;        /* optional float [ratio, C] */
  fm_tensor norm_weight; /* optional float [D] */
  fm_tensor cos;         /* optional float [P, R / 2]; without it there is no RoPE */
  fm_tensor sin;         /* cos's dtype and shape, given if and only if cos is */
  fm_tensor positions;   /* optional int [T]; if absent, every sequence starts at 0 */
  /* Optional int [T], which needs positions: each token's row of state. If absent, there are B
   * sequences of T / B tokens, with B from state, or else from a shape [B, n, ...], or else 1. */
  fm_tensor sequences;
  fm_tensor state;   /* optional, read and written: [B, ring, 2 C] of x's dtype, ring at least W */
  fm_tensor slots;   /* int [T]; optional for B = 1 without sequences: entry e then takes slot e */
  fm_tensor out;     /* output: f32 [S, D], or a cache of kv_cache.h that is not in FM_KV_E4M3 */
  double epsilon;    /* at least 0; 0 means 1e-6 */
  int64_t overlap;   /* nonzero for overlapping windows */
  int64_t format;    /* FM_KV_*, of a cache */
  int64_t ratio;     /* required without a bias; with one, 0 or its number of rows */
  int64_t skip_norm; /* nonzero for no division by the root mean square */
} fm_compress_args;

FM_API fm_status fm_compress(const fm_compress_args *args, const fm_context *context);
FM_API fm_status fm_compress_workspace(const fm_compress_args *args, const fm_context *context,
                                       size_t *bytes);
FM_API fm_status fm_compress_kernel(const fm_compress_args *args, const fm_context *context,
                                    const char **name);

#ifdef __cplusplus
}
#endif

#endif
