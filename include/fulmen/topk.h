/* Selection and sorting within rows.
 *
 * Results are exact, and indices are the same on every back end. A tie goes to the lower index,
 * -0 equals +0, and NaN comes last in either direction. A length is clamped to [0, N], and what
 * lies past it never influences a result.
 *
 * The last dimension of every [R, ...] matrix has stride 1.
 * Limits: R, N and k at most 2^30. */
#ifndef FULMEN_TOPK_H
#define FULMEN_TOPK_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The k best of each row. A row with fewer is padded with index -1 and the value -inf, or +inf if
 * `smallest` is set. Values are copied bit for bit.
 *
 * Only a row's range counts. It begins at starts[r], and stops at ends[r] or after lengths[r]
 * elements, whichever comes first. All three are clamped to [0, N].
 *
 * With a block table, element s of the range is written as its slot in a paged cache:
 * block_table[b, s / page_size] * page_size + s % page_size. The range also stops where the table
 * does, and is empty if b is no row of it. A slot outside [0, 2^30) is written as -1.
 * Limit: max_pages * page_size at most 2^30.
 *
 * FM_BACKEND_SM90 takes f32, N up to 2^20 and k up to 2048, unsorted. It needs no workspace,
 * and its time follows the ranges, not N. Unless forced, it is used only where it is faster. */
typedef struct fm_topk_args {
  size_t struct_size;
  fm_tensor x;           /* float [R, N] */
  fm_tensor lengths;     /* optional int [R]; N if absent */
  fm_tensor values;      /* optional output, x's dtype [R, k] */
  fm_tensor indices;     /* output, i32 [R, k] */
  int32_t sorted;        /* nonzero orders a row by rank, not by ascending index */
  int32_t smallest;      /* nonzero selects the smallest, not the largest */
  fm_tensor starts;      /* optional int [R]; 0 if absent */
  fm_tensor ends;        /* optional int [R]; N if absent */
  fm_tensor block_table; /* optional int [B, max_pages] */
  /* Optional int [R]: each row's b. If absent, B divides R and each b has R / B consecutive rows.
   */
  fm_tensor sequences;
  int64_t page_size; /* at least 1 with a block table, and otherwise 0 */
  int64_t relative;  /* nonzero counts indices from the row's clamped start */
} fm_topk_args;

FM_API fm_status fm_topk(const fm_topk_args *args, const fm_context *context);
FM_API fm_status fm_topk_workspace(const fm_topk_args *args, const fm_context *context,
                                   size_t *bytes);
FM_API fm_status fm_topk_kernel(const fm_topk_args *args, const fm_context *context,
                                const char **name);

/* The candidates of a two-level indexer, for fm_indexer_topk. A row's range is cut into blocks of
 * block_size from its start, and a block scores its largest element that is not NaN. The last block
 * is always chosen, with the k - 1 best of the others, except for those with no element above -inf.
 * A row of indices has their numbers in ascending order, and then -1.
 *
 * The workspace holds the blocks' scores, 4 R N / block_size bytes, and what fm_topk needs. */
typedef struct fm_topk_blocks_args {
  size_t struct_size;
  fm_tensor x;        /* f32 [R, N] */
  fm_tensor starts;   /* optional int [R]; 0 if absent */
  fm_tensor ends;     /* optional int [R]; N if absent */
  fm_tensor indices;  /* output, i32 [R, k] */
  int64_t block_size; /* at most 2^30; 0 means 8 */
} fm_topk_blocks_args;

FM_API fm_status fm_topk_blocks(const fm_topk_blocks_args *args, const fm_context *context);
FM_API fm_status fm_topk_blocks_workspace(const fm_topk_blocks_args *args,
                                          const fm_context *context, size_t *bytes);
FM_API fm_status fm_topk_blocks_kernel(const fm_topk_blocks_args *args, const fm_context *context,
                                       const char **name);

/* The k largest logits of each row, with their log-probabilities:
 *
 *   lse[r]         = log sum_i exp(logits[r, i] / temperature)
 *   logprobs[r, j] = logits[r, indices[r, j]] / temperature - lse[r]
 *
 * A NaN logit is left out of the sum and has a NaN log-probability. Logits of +inf share all the
 * probability. With no logit above -inf, lse is -inf and so are those logits' log-probabilities.
 * Padding is index -1 and -inf. A row's bits never depend on the other rows. */
typedef struct fm_topk_logprobs_args {
  size_t struct_size;
  fm_tensor logits;  /* float [R, N] */
  fm_tensor lengths; /* optional int [R]; N if absent */
  /* Optional float [R]. One outside [2^-64, 2^64], as a greedy request's 0 is, gives way to
   * `temperature`. */
  fm_tensor temperatures;
  fm_tensor logprobs; /* output, f32 [R, k] */
  fm_tensor indices;  /* output, i32 [R, k] */
  fm_tensor lse;      /* optional output, f32 [R] */
  double temperature; /* from 2^-64 to 2^64; 0 means 1 */
  int64_t sorted;     /* nonzero orders a row by rank, not by ascending index */
} fm_topk_logprobs_args;

FM_API fm_status fm_topk_logprobs(const fm_topk_logprobs_args *args, const fm_context *context);
FM_API fm_status fm_topk_logprobs_workspace(const fm_topk_logprobs_args *args,
                                            const fm_context *context, size_t *bytes);
FM_API fm_status fm_topk_logprobs_kernel(const fm_topk_logprobs_args *args,
                                         const fm_context *context, const char **name);

/* The stable order of each row. */
typedef struct fm_argsort_args {
  size_t struct_size;
  fm_tensor x;        /* float [R, N] */
  fm_tensor indices;  /* output, i32 [R, N] */
  int64_t descending; /* nonzero puts the largest first */
} fm_argsort_args;

FM_API fm_status fm_argsort(const fm_argsort_args *args, const fm_context *context);
FM_API fm_status fm_argsort_workspace(const fm_argsort_args *args, const fm_context *context,
                                      size_t *bytes);
FM_API fm_status fm_argsort_kernel(const fm_argsort_args *args, const fm_context *context,
                                   const char **name);

#ifdef __cplusplus
}
#endif

#endif
