/* Manifold-constrained hyper-connections (mHC), which DeepSeek-V4 and V4.1 have in place of a
 * residual sum. A token has S streams of D elements. fm_mhc_pre collapses them to a sublayer's
 * input, and fm_mhc_mix makes the next streams from the sublayer's output.
 *
 * On one back end a token's bits depend on its own elements alone, and not on the batch or the
 * layout. A shape may start with B, n instead of T, as in paged_indexer.h. The last dimension of
 * streams, x, fn and out has stride 1.
 * Limits: S from 1 to 4, D from 1 to 2^18, and T at most 2^30. */
#ifndef FULMEN_MHC_H
#define FULMEN_MHC_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* With x as a token's streams laid end to end, in fp32:
 *
 *   m    = x fn^T / sqrt(mean(x^2) + norm_epsilon), by fm_mhc_project
 *   a, b, c = the first S, next S and last S * S of m, each times its scale, plus base
 *   pre  = sigmoid(a) + epsilon
 *   post = 2 sigmoid(b)
 *   comb = softmax(c as [S, S], along its rows) + epsilon
 *   out  = sum_i pre[i] streams[i], with the bits of fm_mhc_mix
 *
 * Then each of Sinkhorn's iterations divides comb by its rows' sums + epsilon, except that the
 * first does not, and by its columns' sums + epsilon.
 *
 * V4.1 collapses with previous_pre, and keeps `pre` for the next sublayer. V4's head, after the
 * last layer, is a call with neither post nor comb, where N is S and there is one scale.
 *
 * A token whose sum of squares is not finite in fp32 gets NaN for pre, post and comb. */
typedef struct fm_mhc_pre_args {
  size_t struct_size;
  fm_tensor streams;      /* float [T, S, D] */
  fm_tensor fn;           /* f32 [N, S * D], where N is 2 S + S * S */
  fm_tensor scale;        /* float [3] */
  fm_tensor base;         /* float [N] */
  fm_tensor previous_pre; /* optional f32 [T, S], which `out` takes in place of pre */
  fm_tensor out;          /* output, the streams' dtype [T, D] */
  fm_tensor pre;          /* output, f32 [T, S] */
  fm_tensor post;         /* optional output, f32 [T, S] */
  fm_tensor comb;         /* output, f32 [T, S, S], given if and only if post is */
  double norm_epsilon;    /* a positive, normal fp32 number; 0 means 1e-6 */
  double epsilon;         /* the same */
  int64_t iterations;     /* of Sinkhorn, at most 1000; 0 means 20 */
} fm_mhc_pre_args;

FM_API fm_status fm_mhc_pre(const fm_mhc_pre_args *args, const fm_context *context);
FM_API fm_status fm_mhc_pre_workspace(const fm_mhc_pre_args *args, const fm_context *context,
                                      size_t *bytes);
FM_API fm_status fm_mhc_pre_kernel(const fm_mhc_pre_args *args, const fm_context *context,
                                   const char **name);

/* out[j] = post[j] x + sum_i comb[i, j] streams[i]
 *
 * by fused multiply-adds in fp32, in that order, then rounded once. With `pre` for comb and without
 * x, it only collapses, as after V4.1's last layer. Every back end gives the same bits, but for
 * those of a NaN, and none needs a workspace. out may be the very same view as streams. */
typedef struct fm_mhc_mix_args {
  size_t struct_size;
  fm_tensor streams; /* float [T, S, D] */
  fm_tensor comb;    /* f32 [T, S, J], with J from 1 to 4 */
  fm_tensor x;       /* optional, the streams' dtype [T, D] */
  fm_tensor post;    /* f32 [T, J], given if and only if x is */
  fm_tensor out;     /* output, the streams' dtype [T, J, D] */
} fm_mhc_mix_args;

FM_API fm_status fm_mhc_mix(const fm_mhc_mix_args *args, const fm_context *context);
FM_API fm_status fm_mhc_mix_workspace(const fm_mhc_mix_args *args, const fm_context *context,
                                      size_t *bytes);
FM_API fm_status fm_mhc_mix_kernel(const fm_mhc_mix_args *args, const fm_context *context,
                                   const char **name);

/* out = x fn^T and squares = sum_k x^2, in one pass over x, with sums in fp32.
 *
 * A GPU's tensor cores take an element of fn, and of an f32 x, as the sum of two bf16. That keeps
 * 16 bits of it where tf32 would keep 11, for magnitudes from 2^-110 to 2^127. An infinity may
 * count as NaN. Limits: N from 1 to 32, and K from 1 to 2^20. */
typedef struct fm_mhc_project_args {
  size_t struct_size;
  fm_tensor x;       /* float [T, K] */
  fm_tensor fn;      /* f32 [N, K] */
  fm_tensor out;     /* output, f32 [T, N] */
  fm_tensor squares; /* output, f32 [T] */
} fm_mhc_project_args;

FM_API fm_status fm_mhc_project(const fm_mhc_project_args *args, const fm_context *context);
FM_API fm_status fm_mhc_project_workspace(const fm_mhc_project_args *args,
                                          const fm_context *context, size_t *bytes);
FM_API fm_status fm_mhc_project_kernel(const fm_mhc_project_args *args, const fm_context *context,
                                       const char **name);

#ifdef __cplusplus
}
#endif

#endif
