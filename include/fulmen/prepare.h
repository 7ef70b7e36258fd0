/* Preparing the indexer's queries and keys in one pass. Each vector of D elements goes through
 * these steps in fp32, all but the last optional:
 *
 *   norm      LayerNorm or RMSNorm, then times norm_weight, plus norm_bias
 *   RoPE      on R of the elements, in pairs (a, b) -> (a cos - b sin, b cos + a sin)
 *   Hadamard  the Sylvester transform, times D^-1/2
 *   output    e4m3 with one scale, as fm_quantize makes it; or FP4; or bf16
 *
 * FP4 has a ue8m0 scale for each 32 elements: the power of two at or above
 * max(largest |x|, 1e-4) * (1 / 6), or NaN over zero codes if any of them is not finite. Elements
 * round to the nearest e2m1, ties to even. paged_indexer.h gives the byte layouts.
 *
 * A token at a negative position is padding, and becomes zero. One past the tables becomes NaN, and
 * without `positions` such a call is refused. `positions` needs the tables. Every back end gives
 * the same bits, and none needs a workspace.
 *
 * Where a shape starts with T, it may start with B, n instead, as in paged_indexer.h; RoPE then
 * needs `positions`. The last dimension of x, out, cos and sin has stride 1.
 * Limits: D of 32, 64, 128 or 256; R a power of two from 16 to D; T at most 2^30, H at most 4096.
 */
#ifndef FULMEN_PREPARE_H
#define FULMEN_PREPARE_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t fm_norm;
enum { FM_NORM_NONE = 0, FM_NORM_LAYER = 1, FM_NORM_RMS = 2 };

enum {
  FM_PREPARE_ROPE_INTERLEAVED = 1, /* pair elements 2i and 2i + 1, not i and i + R / 2 */
  FM_PREPARE_ROPE_TRAILING = 2,    /* rotate the last R elements, not the first */
  FM_PREPARE_HADAMARD = 4,
  FM_PREPARE_POWER_OF_TWO = 8 /* round e4m3's scales up to powers of two */
};

/* The dtype of `out` chooses the format. The results are the indexer's q and q_scale. */
typedef struct fm_indexer_prepare_q_args {
  size_t struct_size;
  fm_tensor x;           /* float [T, H, D] */
  fm_tensor norm_weight; /* optional float [D]; needs a norm */
  fm_tensor norm_bias;   /* the same */
  fm_tensor cos;         /* optional float [P, R / 2]; without it there is no RoPE */
  fm_tensor sin;         /* cos's dtype and shape, given if and only if cos is */
  fm_tensor positions;   /* optional int [T]: each token's row of cos and sin; t if absent */
  fm_tensor out;         /* output: e4m3 or bf16 [T, H, D], or FP4 as u8 [T, H, D / 2] */
  fm_tensor scales; /* output: f32 [T, H] for e4m3, u8 [T, H, D / 32] for FP4, absent for bf16 */
  double epsilon;   /* of the norm, at least 0; 0 means 1e-6 */
  fm_norm norm;
  uint32_t flags; /* FM_PREPARE_* */
} fm_indexer_prepare_q_args;

FM_API fm_status fm_indexer_prepare_q(const fm_indexer_prepare_q_args *args,
                                      const fm_context *context);
FM_API fm_status fm_indexer_prepare_q_workspace(const fm_indexer_prepare_q_args *args,
                                                const fm_context *context, size_t *bytes);
FM_API fm_status fm_indexer_prepare_q_kernel(const fm_indexer_prepare_q_args *args,
                                             const fm_context *context, const char **name);

/* Writes either `out` and `scales`, or each token's slot of `cache`, whose shape chooses the
 * format. A slot outside the cache, such as -1, is skipped. Two tokens must not name one slot. */
typedef struct fm_indexer_prepare_k_args {
  size_t struct_size;
  fm_tensor x;           /* float [T, D] */
  fm_tensor norm_weight; /* optional float [D]; needs a norm */
  fm_tensor norm_bias;   /* the same */
  fm_tensor cos;         /* optional float [P, R / 2]; without it there is no RoPE */
  fm_tensor sin;         /* cos's dtype and shape, given if and only if cos is */
  fm_tensor positions;   /* optional int [T]: each token's row of cos and sin; t if absent */
  fm_tensor out;         /* output, as for q but without H */
  fm_tensor scales;      /* the same */
  fm_tensor cache;       /* output, in place of those two: pages as in paged_indexer.h */
  fm_tensor slots;       /* int [T], given if and only if cache is */
  double epsilon;        /* of the norm, at least 0; 0 means 1e-6 */
  fm_norm norm;
  uint32_t flags; /* FM_PREPARE_* */
} fm_indexer_prepare_k_args;

FM_API fm_status fm_indexer_prepare_k(const fm_indexer_prepare_k_args *args,
                                      const fm_context *context);
FM_API fm_status fm_indexer_prepare_k_workspace(const fm_indexer_prepare_k_args *args,
                                                const fm_context *context, size_t *bytes);
FM_API fm_status fm_indexer_prepare_k_kernel(const fm_indexer_prepare_k_args *args,
                                             const fm_context *context, const char **name);

#ifdef __cplusplus
}
#endif

#endif
