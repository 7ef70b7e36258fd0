/* The lightning indexer of indexer.h over a paged cache, for decode and chunked prefill.
 *
 * Query t scores the first lengths[t] keys of its sequence. Key s of sequence b is number
 * s % page_size of page block_table[b, s / page_size]; its slot is page * page_size + that number.
 * A length is clamped to [0, max_pages * page_size]. A page or sequence number out of range masks
 * its keys: they score -inf and are never selected. Table entries past a length are not read, and
 * keys past it never influence a result. A query's result never depends on the other queries.
 *
 * The cache is [pages, page_size, bytes or elements a key]. Pages may be any distance apart, and
 * each is dense. The dtype and the last dimension tell the format:
 *
 *   FP8   u8, D + 4           page_size x D e4m3, then page_size f32 scales, as DeepGEMM has it
 *   FP4   u8, D / 2 + D / 32  page_size x D / 2 bytes of e2m1, even element in the low bits, then
 *                             page_size x D / 32 ue8m0 scales, one for each 32 elements
 *   bf16  bf16, D             page_size x D
 *
 * A ue8m0 byte stands for 2^(byte - 127), and 255 for NaN; an FP4 element counts as the bf16
 * of its value, with what indexer.h says of infinities and subnormals. D is a multiple of 32, and
 * pages start on 4-byte boundaries. FP8 pages take an e4m3 q and bf16 pages a bf16 q. FP4 pages
 * take either, or a q in FP4: u8 [..., H, D / 2] with a q_scale of u8 [..., H, D / 32].
 *
 * Where a shape below starts with T, it may start with B, next_n instead, if T = B * next_n and
 * the two dimensions step through memory as one. All that do agree on B, which with `sequences`
 * need not be the table's. The last dimension of q, of an FP4 q's scales and of each output has
 * stride 1. Limits: T, pages * page_size and max_pages * page_size at most 2^30, H and D at most
 * 4096, topk at most 2^24. FM_BACKEND_SM90 takes D of 128 and H up to 128, with the rows of q
 * starting on 16-byte boundaries. */
#ifndef FULMEN_PAGED_INDEXER_H
#define FULMEN_PAGED_INDEXER_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Writes the scores of each query's first S keys. A zero score is +0. */
typedef struct fm_paged_indexer_scores_args {
  size_t struct_size;
  fm_tensor q; /* [T, H, D] */
  fm_tensor cache;
  fm_tensor weights;     /* float [T, H] */
  fm_tensor q_scale;     /* optional float [T, H], or the scales that an FP4 q requires */
  fm_tensor block_table; /* int [B, max_pages] */
  fm_tensor lengths;     /* int [T] */
  /* Optional int [T]: each query's row of block_table. If absent, B divides T and each sequence has
   * T / B consecutive queries. Neighbouring queries of one sequence share their reads of it. */
  fm_tensor sequences;
  fm_tensor scores; /* output, f32 [T, S], for any S up to 2^30 */
  /* Scores past a query's length are set to -inf; nonzero leaves that memory untouched. */
  int64_t keep_outside;
} fm_paged_indexer_scores_args;

FM_API fm_status fm_paged_indexer_scores(const fm_paged_indexer_scores_args *args,
                                         const fm_context *context);
FM_API fm_status fm_paged_indexer_scores_workspace(const fm_paged_indexer_scores_args *args,
                                                   const fm_context *context, size_t *bytes);
FM_API fm_status fm_paged_indexer_scores_kernel(const fm_paged_indexer_scores_args *args,
                                                const fm_context *context, const char **name);

/* The exact top-k of what fm_paged_indexer_scores gives on the same back end, ordered and padded
 * as fm_indexer_topk's. On a GPU the workspace is at most 256 MiB for any T, while
 * max_pages * page_size is at most 2^22. */
typedef struct fm_paged_indexer_topk_args {
  size_t struct_size;
  fm_tensor q; /* these seven are as in fm_paged_indexer_scores_args */
  fm_tensor cache;
  fm_tensor weights;
  fm_tensor q_scale;
  fm_tensor block_table;
  fm_tensor lengths;
  fm_tensor sequences;
  fm_tensor indices;    /* output, i32 [T, topk]: positions in the sequence */
  fm_tensor values;     /* optional output, f32 [T, topk]: their scores */
  int32_t sorted;       /* nonzero orders a row by rank, not by ascending position */
  int32_t slots;        /* nonzero writes each position's slot in its place, in the same order */
  fm_tensor candidates; /* these three are as in fm_indexer_topk_args */
  int64_t candidate_size;
  fm_tensor blocks;
} fm_paged_indexer_topk_args;

FM_API fm_status fm_paged_indexer_topk(const fm_paged_indexer_topk_args *args,
                                       const fm_context *context);
FM_API fm_status fm_paged_indexer_topk_workspace(const fm_paged_indexer_topk_args *args,
                                                 const fm_context *context, size_t *bytes);
FM_API fm_status fm_paged_indexer_topk_kernel(const fm_paged_indexer_topk_args *args,
                                              const fm_context *context, const char **name);

#ifdef __cplusplus
}
#endif

#endif
