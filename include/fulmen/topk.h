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
 * `smallest` is set. Values are copied bit for bit. */
typedef struct fm_topk_args {
  size_t struct_size;
  fm_tensor x;       /* float [R, N] */
  fm_tensor lengths; /* optional int [R]; N if absent */
  fm_tensor values;  /* optional output, x's dtype [R, k] */
  fm_tensor indices; /* output, i32 [R, k] */
  int32_t sorted;    /* nonzero orders a row by rank, not by ascending index */
  int32_t smallest;  /* nonzero selects the smallest, not the largest */
} fm_topk_args;

FM_API fm_status fm_topk(const fm_topk_args *args, const fm_context *context);
FM_API fm_status fm_topk_workspace(const fm_topk_args *args, const fm_context *context,
                                   size_t *bytes);
FM_API fm_status fm_topk_kernel(const fm_topk_args *args, const fm_context *context,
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
