/* The rotary position embedding, and its inverse. R of each vector's D elements turn in pairs,
 *
 *   (a, b) -> (a cos - b sin, b cos + a sin)      with sin negated for the inverse
 *
 * in fp32, and are rounded once to x's dtype. The others are copied. Tables, positions and pairings
 * are those of prepare.h: a token at a negative position is padding, and all of it becomes zero.
 * One past the tables becomes NaN, and without `positions` such a call is refused.
 *
 * With FM_ROPE_NORMALIZE, each vector is also normalized as by rms_norm.h without a weight, before
 * that one rounding. An e4m3 `out` is as described there. Without the norm, every back end gives
 * the same bits, but for those of a NaN. None needs a workspace.
 *
 * out may be the very same view as x, and then only the elements that change are touched. With H,
 * a shape may start with B, n instead of T, and `positions` is then needed. The last dimension of
 * x, out, cos and sin has stride 1. Limits: D at most 1024, T at most 2^30, H at most 4096. */
#ifndef FULMEN_ROPE_H
#define FULMEN_ROPE_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  FM_ROPE_INTERLEAVED = 1, /* pair elements 2i and 2i + 1, not i and i + R / 2 */
  FM_ROPE_TRAILING = 2,    /* rotate the last R elements, not the first */
  FM_ROPE_INVERSE = 4,
  FM_ROPE_NORMALIZE = 8
};

typedef struct fm_rope_args {
  size_t struct_size;
  fm_tensor x;          /* float [T, H, D] or [T, D] */
  fm_tensor cos;        /* float [P, R / 2], with R from 2 to D */
  fm_tensor sin;        /* cos's dtype and shape */
  fm_tensor positions;  /* optional int [T]: each token's row of cos and sin; t if absent */
  fm_tensor out;        /* output of x's shape, in x's dtype or e4m3 */
  fm_tensor scales;     /* output for e4m3: f32 or u8 (ue8m0) [..., ceil(D / block_size)] */
  int64_t block_size;   /* elements that share a scale: 32, 64 or 128; 0 means 128 */
  int64_t power_of_two; /* nonzero rounds each scale up to a power of two, as u8's always are */
  uint32_t flags;       /* FM_ROPE_* */
  double epsilon;       /* of the norm: a positive, normal fp32 number; 0 means 1e-6 */
} fm_rope_args;

FM_API fm_status fm_rope(const fm_rope_args *args, const fm_context *context);
FM_API fm_status fm_rope_workspace(const fm_rope_args *args, const fm_context *context,
                                   size_t *bytes);
FM_API fm_status fm_rope_kernel(const fm_rope_args *args, const fm_context *context,
                                const char **name);

/* What precedes attention in DeepSeek-V4 and V4.1, in one launch on a GPU. It rotates each token's
 * queries and its row of kv, with FM_ROPE_INTERLEAVED and FM_ROPE_TRAILING, and appends that row.
 *
 * out has the bits of fm_rope on q, and may be the very same view. The cache receives what
 * fm_kv_append makes of fm_rope's result on kv. With kv_weight, the row is first normalized as by
 * rms_norm.h, and still rounded to its dtype only once. Shapes, strides and limits are those of the
 * two, with an even D and at least one head. */
typedef struct fm_rope_and_append_args {
  size_t struct_size;
  fm_tensor q;         /* float [T, H, D] */
  fm_tensor kv;        /* q's dtype [T, D] */
  fm_tensor kv_weight; /* optional float [D] */
  fm_tensor cos;       /* these three are as in fm_rope_args */
  fm_tensor sin;
  fm_tensor positions;
  fm_tensor slots; /* these three, and format, are as in fm_kv_append_args */
  fm_tensor scale;
  fm_tensor cache;
  fm_tensor out; /* output of q's dtype and shape */
  int64_t format;
  int64_t normalize; /* nonzero for FM_ROPE_NORMALIZE on q, as in V4 */
  double epsilon;    /* of both norms, as in fm_rope_args */
} fm_rope_and_append_args;

FM_API fm_status fm_rope_and_append(const fm_rope_and_append_args *args, const fm_context *context);
FM_API fm_status fm_rope_and_append_workspace(const fm_rope_and_append_args *args,
                                              const fm_context *context, size_t *bytes);
FM_API fm_status fm_rope_and_append_kernel(const fm_rope_and_append_args *args,
                                           const fm_context *context, const char **name);

#ifdef __cplusplus
}
#endif

#endif
