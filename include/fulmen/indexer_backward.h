/* Training the indexer of indexer.h, on unquantized q and k:
 *
 *   z[t, h, s]  = q[t, h] . k[s]
 *   score[t, s] = sum_h weights[t, h] * max(0, z[t, h, s])
 *
 * A query's keys are its range, starts[t] <= s < ends[t], with both bounds clamped to [0, S]. With
 * `indices`, they are those entries of its list that lie in its range: any other, such as -1, is
 * skipped, and a duplicate counts twice. What is skipped or out of range never influences a
 * result, whatever bits it holds. Subnormal operands may count as zero.
 *
 * The last dimension of q, k, the scores and the gradients of those three has stride 1.
 * Limits: T, S and n at most 2^30, H and D from 1 to 4096. */
#ifndef FULMEN_INDEXER_BACKWARD_H
#define FULMEN_INDEXER_BACKWARD_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The scores of listed keys: scores[t, j] = score[t, indices[t, j]], or -inf if that is skipped.
 * FM_BACKEND_SM90 takes H up to 128 and D of 128, 512 or 576, with the rows of q and k starting on
 * 16-byte boundaries. */
typedef struct fm_indexer_selected_args {
  size_t struct_size;
  fm_tensor q;       /* bf16 [T, H, D] */
  fm_tensor k;       /* bf16 [S, D] */
  fm_tensor weights; /* float [T, H] */
  fm_tensor starts;  /* optional int [T]; 0 if absent */
  fm_tensor ends;    /* optional int [T]; S if absent */
  fm_tensor indices; /* int [T, n]: positions in k */
  fm_tensor scores;  /* output, f32 [T, n] */
} fm_indexer_selected_args;

FM_API fm_status fm_indexer_selected(const fm_indexer_selected_args *args,
                                     const fm_context *context);
FM_API fm_status fm_indexer_selected_workspace(const fm_indexer_selected_args *args,
                                               const fm_context *context, size_t *bytes);
FM_API fm_status fm_indexer_selected_kernel(const fm_indexer_selected_args *args,
                                            const fm_context *context, const char **name);

/* The gradients of the scores' inputs. With g the gradient of the scores, and s running over each
 * query's keys:
 *
 *   grad_weights[t, h] = sum_s g[t, s] * max(0, z[t, h, s])
 *   grad_q[t, h]       = sum_s g[t, s] * weights[t, h] * [z[t, h, s] > 0] * k[s]
 *   grad_k[s]          = sum_{t, h} g[t, s] * weights[t, h] * [z[t, h, s] > 0] * q[t, h]
 *
 * z is computed again and never stored. Factors may be rounded to bf16, and sums are in fp32. A key
 * that no query has, and a query that has no key, get gradients of 0. A NaN or infinity in what a
 * query uses may reach any gradient of that query and of its keys, and no other. The workspace does
 * not grow with T x S.
 *
 * Without `deterministic`, a GPU may add up grad_k in any order, so that its last bits vary from
 * call to call.
 *
 * FM_BACKEND_SM90 takes D of 128 and n, or without indices S, up to 2^20, with the rows of q, k and
 * their gradients starting on 16-byte boundaries. Without indices it also needs a query, a key, and
 * strides of q and k that are not negative. */
typedef struct fm_indexer_backward_args {
  size_t struct_size;
  fm_tensor q; /* these five are as in fm_indexer_selected_args */
  fm_tensor k;
  fm_tensor weights;
  fm_tensor starts;
  fm_tensor ends;
  fm_tensor indices;      /* optional int [T, n] */
  fm_tensor grad_scores;  /* f32 or bf16 [T, S], or [T, n] with indices */
  fm_tensor grad_q;       /* output, bf16 or f32 [T, H, D] */
  fm_tensor grad_k;       /* output, bf16 or f32 [S, D] */
  fm_tensor grad_weights; /* output, float [T, H] */
  int32_t deterministic;  /* nonzero gives the same bits every time */
  int32_t accumulate;     /* nonzero adds to what grad_k holds, which must then be f32 */
} fm_indexer_backward_args;

FM_API fm_status fm_indexer_backward(const fm_indexer_backward_args *args,
                                     const fm_context *context);
FM_API fm_status fm_indexer_backward_workspace(const fm_indexer_backward_args *args,
                                               const fm_context *context, size_t *bytes);
FM_API fm_status fm_indexer_backward_kernel(const fm_indexer_backward_args *args,
                                            const fm_context *context, const char **name);

#ifdef __cplusplus
}
#endif

#endif
