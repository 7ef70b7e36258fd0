/* A layer's sparse attention over paged caches, driven by positions that stay on the device.
 *
 * A cache holds one entry for every `ratio` tokens of a sequence: a ratio of 1 is a row a token,
 * and fm_compress makes the others. The token at position p sees the first (p + 1) / ratio entries,
 * rounded down, and brings the last of them if ratio divides p + 1. Entry e of sequence b has the
 * slot block_table[b, e / page_size] * page_size + e % page_size. An entry past the table's end, or
 * whose page number is out of range, is masked. Only the page numbers of the entries asked for are
 * read, so the pages behind a sliding window may be freed or used again.
 *
 * A token whose position is outside [0, 2^30), or whose sequence is no row of the table, is padding
 * and sees nothing. Without `sequences`, B divides T and each sequence has T / B consecutive
 * tokens. Where a shape starts with T, it may start with B, next_n instead, as in paged_indexer.h.
 */
#ifndef FULMEN_STEP_H
#define FULMEN_STEP_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Where each token's entries are. At least one of the three outputs is given. A masked entry's slot
 * is -1; as no cache is named here, a page number is in range if its slots are in [0, 2^30).
 * No back end needs a workspace. The last dimension of indices has stride 1.
 * Limits: T, n, ratio and max_pages * page_size at most 2^30. */
typedef struct fm_recent_slots_args {
  size_t struct_size;
  fm_tensor positions;   /* int [T] */
  fm_tensor block_table; /* int [B, max_pages] */
  fm_tensor sequences;   /* optional int [T]: each token's row of block_table */
  /* Optional output, i32 [T, n]: the slots of the last n entries seen, oldest first, then -1. */
  fm_tensor indices;
  /* Optional output, i32 [T]: how many entries are seen, even if that is more than n. It serves as
   * the lengths of fm_paged_indexer_topk and of fm_sparse_attention, which clamp it. */
  fm_tensor lengths;
  /* Optional output, i32 [T]: the slot of the entry that the token brings, or -1. It serves as the
   * slots of fm_kv_append, fm_indexer_prepare_k and fm_compress. */
  fm_tensor slots;
  int64_t page_size; /* entries in a page; required */
  int64_t ratio;     /* 0 means 1 */
} fm_recent_slots_args;

FM_API fm_status fm_recent_slots(const fm_recent_slots_args *args, const fm_context *context);
FM_API fm_status fm_recent_slots_workspace(const fm_recent_slots_args *args,
                                           const fm_context *context, size_t *bytes);
FM_API fm_status fm_recent_slots_kernel(const fm_recent_slots_args *args, const fm_context *context,
                                        const char **name);

/* From the entries that an indexer chose to their tokens, as GLM's k-pool needs. Entry e pools the
 * tokens from e * ratio on. Element i * ratio + j of a row is token j of entry pools[t, i], or -1
 * if the query does not see that entry. After those n * ratio come the tokens up to the query that
 * no entry has yet, and then -1. An m of n * ratio leaves out that tail.
 *
 * Tokens are written as positions, or with a block table as their slots in a cache of a row a
 * token. No back end needs a workspace. The last dimension of indices has stride 1. Limits: T, m,
 * ratio and max_pages * page_size at most 2^30. */
typedef struct fm_expand_pools_args {
  size_t struct_size;
  fm_tensor pools;       /* int [T, n] */
  fm_tensor positions;   /* int [T] */
  fm_tensor block_table; /* optional int [B, max_pages] */
  fm_tensor sequences;   /* optional int [T], with a block table: each token's row of it */
  fm_tensor indices;     /* output, i32 [T, m], with m from n * ratio to (n + 1) * ratio - 1 */
  int64_t page_size;     /* at least 1 with a block table, and otherwise 0 */
  int64_t ratio;         /* required */
} fm_expand_pools_args;

FM_API fm_status fm_expand_pools(const fm_expand_pools_args *args, const fm_context *context);
FM_API fm_status fm_expand_pools_workspace(const fm_expand_pools_args *args,
                                           const fm_context *context, size_t *bytes);
FM_API fm_status fm_expand_pools_kernel(const fm_expand_pools_args *args, const fm_context *context,
                                        const char **name);

/* Each query attends, under one softmax, to entries that it sees of `kv` and to the last `window`
 * tokens of `window_kv`, its own included. Either cache may be absent, together with all that
 * describes it. With an indexer the entries of kv are its `topk` best, and otherwise all of them.
 * The caches already hold the entries that these tokens bring.
 *
 *   layer                  kv         indexer    window
 *   DeepSeek-V3.2, GLM-5   ratio 1    topk 2048  none
 *   DeepSeek-V4, sliding   none       none       128
 *   DeepSeek-V4, CSA       ratio 4    topk 512   128     (1024 in V4 Pro)
 *   DeepSeek-V4, HCA       ratio 128  none       128
 *
 * The results are those of fm_recent_slots, fm_paged_indexer_topk with `slots`, and
 * fm_sparse_attention with kv's list ahead of the window's, and those calls' rules and limits hold.
 * The lists are kept in the workspace: 4 T bytes for each of `window` and of topk, or without an
 * indexer of max_pages * page_size. Limit: a list has at most 2^40 elements over all queries.
 *
 * A forced back end runs the indexer and the attention; FM_BACKEND_SM90 leaves the lists to
 * FM_BACKEND_GPU. Otherwise each part takes its fastest kernel, and fm_sparse_step_kernel names the
 * lower of the indexer's and the attention's back ends. */
typedef struct fm_sparse_step_args {
  size_t struct_size;
  fm_tensor q;         /* bf16 [T, H, D] */
  fm_tensor positions; /* int [T] */
  fm_tensor sequences; /* optional int [T]: each query's row of both tables */

  fm_tensor kv;          /* a cache of kv_cache.h */
  fm_tensor block_table; /* int [B, max_pages], of kv and index_cache */

  /* The q, q_scale, weights and cache of fm_paged_indexer_topk. The cache has kv's number of pages
   * and page size. */
  fm_tensor index_q, index_q_scale, index_weights, index_cache;

  fm_tensor window_kv;          /* a cache of kv_cache.h with a row a token */
  fm_tensor window_block_table; /* int [B, any max_pages] */

  fm_tensor sink; /* optional float [H] */
  fm_tensor out;  /* output, bf16 [T, H, V] */
  fm_tensor lse;  /* optional output, f32 [T, H] */
  /* Optional output, i32 [T, topk]: the slots that the indexer chose, by position, then -1. */
  fm_tensor indices;

  double scale;            /* required, as in fm_sparse_attention */
  int64_t ratio;           /* of kv; 0 means 1 */
  int64_t topk;            /* at least 1 with an indexer, and otherwise 0 */
  int64_t window;          /* at least 1 with window_kv, and otherwise 0 */
  int64_t batch_invariant; /* nonzero for fm_sparse_attention's promise */

  int64_t format, window_format; /* FM_KV_*, of kv and window_kv */
  fm_tensor kv_scale;            /* optional float [1] or [], if the caches are in FM_KV_E4M3 */
  fm_tensor candidates;          /* these two are the indexer's, as in fm_indexer_topk_args */
  int64_t candidate_size;
} fm_sparse_step_args;

FM_API fm_status fm_sparse_step(const fm_sparse_step_args *args, const fm_context *context);
FM_API fm_status fm_sparse_step_workspace(const fm_sparse_step_args *args,
                                          const fm_context *context, size_t *bytes);
FM_API fm_status fm_sparse_step_kernel(const fm_sparse_step_args *args, const fm_context *context,
                                       const char **name);

#ifdef __cplusplus
}
#endif

#endif
