/* The steps of a mixture-of-experts layer around its grouped products:
 *
 *   route -> permute -> fm_gemm -> swiglu -> fm_gemm -> unpermute
 *
 * T tokens each choose k experts, and a choice that is served here gets a row of its own.
 * moe_layer.h runs all the steps after routing as one call. */
#ifndef FULMEN_MOE_H
#define FULMEN_MOE_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An expert's score, from its logit x. */
enum {
  FM_SCORE_SIGMOID = 0,       /* 1 / (1 + exp(-x)): DeepSeek-V3, GLM-5 */
  FM_SCORE_SQRT_SOFTPLUS = 1, /* sqrt(log(1 + exp(x))): DeepSeek-V4 */
  FM_SCORE_SOFTMAX = 2        /* over all E logits, NaN left out: gpt-oss */
};

/* Chooses each token's k experts, best first, and weighs them:
 *
 *   weights[t, j] = scale * score[ids[t, j]] / (sum of the k chosen scores + 1e-20)
 *
 * Experts are ranked by score + bias in fp32, or without a bias by their logits, which is exact.
 * With `groups`, the experts form that many equal runs, and only the `keep_groups` best runs
 * compete. A run is ranked by the sum of its best two with a bias, and otherwise by its best. A tie
 * goes to the lower index, -0 equals +0, and NaN comes last, so a row's ids are always distinct and
 * in [0, E). A NaN logit has a NaN score, an infinite one scores as the largest finite f32 of its
 * sign, and a score under 2^-60 may come out as 0.
 *
 * With a table there is no ranking, and so no bias or groups: token t takes table[tokens[t]]. An id
 * out of range becomes -1 with weight 0, as do all k if the token is no row of the table. So does
 * the repeat of an id, after adding its weight to the first.
 *
 * Every back end gives the same ids and the same weights, apart from the bits of a NaN, and none
 * needs a workspace. Where a shape starts with T, it may start with B, n instead, as in
 * paged_indexer.h. The last dimension of logits has stride 1.
 * Limits: T and V at most 2^30, E at most 4096, k at most 256. */
typedef struct fm_moe_route_args {
  size_t struct_size;
  fm_tensor logits;     /* float [T, E] */
  fm_tensor bias;       /* optional float [E] */
  fm_tensor table;      /* optional int [V, k] */
  fm_tensor tokens;     /* with a table, int [T] */
  fm_tensor weights;    /* output, f32 [T, k] */
  fm_tensor ids;        /* output, i32 [T, k] */
  int64_t score;        /* FM_SCORE_* */
  int64_t groups;       /* divides E; 0 means 1 */
  int64_t keep_groups;  /* which hold at least k experts; 0 means all */
  int64_t unnormalized; /* nonzero leaves out the division */
  double scale;         /* 0 means 1 */
} fm_moe_route_args;

FM_API fm_status fm_moe_route(const fm_moe_route_args *args, const fm_context *context);
FM_API fm_status fm_moe_route_workspace(const fm_moe_route_args *args, const fm_context *context,
                                        size_t *bytes);
FM_API fm_status fm_moe_route_kernel(const fm_moe_route_args *args, const fm_context *context,
                                     const char **name);

/* Gives each choice of the experts first_expert to first_expert + G - 1 a row, ordered by expert,
 * then token, then choice, and copies the token there:
 *
 *   out[rows[t, j]] = x[t]        out_scales[rows[t, j]] = x_scales[t]
 *
 * Any other id, such as -1, goes nowhere and has the row -1. An id that repeats gets a row each
 * time. With an alignment, each expert's rows are padded to a multiple of it, and group_ends
 * includes the padding. Rows that no choice has, padding among them, are not written.
 *
 * If x is bf16 or f16 and out is e4m3, a token is quantized on the way, to the bits that
 * fm_quantize gives with a block_size of 128. Then x_scales is absent and S is ceil(D / 128).
 * Without x and out, only the rows are numbered. Every back end gives the same bits.
 *
 * The last dimension of x and of out has stride 1. Scales may have any strides.
 * Limits: M and D at most 2^30, G at most 4096. */
typedef struct fm_moe_permute_args {
  size_t struct_size;
  fm_tensor ids;      /* int [T, k] */
  fm_tensor x;        /* optional [T, D], of any dtype but i32 */
  fm_tensor x_scales; /* optional f32 or u8 [T, S] */
  /* With x: output, x's dtype or e4m3 [M, D], where M is at least T * k + G * (alignment - 1). */
  fm_tensor out;
  fm_tensor out_scales;   /* with x_scales, or f32 to quantize: output [M, S] */
  fm_tensor rows;         /* output, i32 [T, k] */
  fm_tensor group_ends;   /* output, i32 [G], as fm_gemm takes it */
  fm_tensor group_counts; /* optional output, i32 [G]: each expert's rows, without padding */
  int64_t first_expert;
  int64_t alignment;    /* 0 means 1 */
  int64_t power_of_two; /* as in fm_quantize */
} fm_moe_permute_args;

FM_API fm_status fm_moe_permute(const fm_moe_permute_args *args, const fm_context *context);
FM_API fm_status fm_moe_permute_workspace(const fm_moe_permute_args *args,
                                          const fm_context *context, size_t *bytes);
FM_API fm_status fm_moe_permute_kernel(const fm_moe_permute_args *args, const fm_context *context,
                                       const char **name);

/* The gated activation, in fp32, where a row of x is I gates and then I ups:
 *
 *   g   = min(gate, limit)        u = clamp(up, -limit, limit)        both keep a NaN
 *   out = g * sigmoid(alpha * g) * (u + up_offset)
 *
 *   model         limit   alpha   up_offset   interleaved
 *   DeepSeek-V3   none    1       0           no
 *   DeepSeek-V4   10      1       0           no
 *   gpt-oss       7       1.702   1           yes
 *
 * An e4m3 out is those fp32 values quantized as fm_quantize does with a block_size of 128. Rows
 * from the largest of group_ends on, or from group_counts[g] on in x[g], are neither read nor
 * written; both are clamped to [0, M]. On one back end a row's bits depend on no other row. No back
 * end needs a workspace.
 *
 * The last dimension of x and of out has stride 1. Limits: G * M and 2 I at most 2^30. */
typedef struct fm_swiglu_args {
  size_t struct_size;
  fm_tensor x;            /* float [M, 2 I] or [G, M, 2 I] */
  fm_tensor group_ends;   /* optional int [any], if x has no G */
  fm_tensor group_counts; /* optional int [G] */
  fm_tensor out;          /* output, float or e4m3 [M, I] or [G, M, I] */
  fm_tensor scales;       /* with e4m3: output, f32, shaped as out with ceil(I / 128) for I */
  double limit;           /* positive; 0 means none */
  double alpha;           /* positive; 0 means 1 */
  double up_offset;
  int64_t interleaved;  /* nonzero if a row of x alternates instead: gate, up, gate, up */
  int64_t power_of_two; /* as in fm_quantize */
} fm_swiglu_args;

FM_API fm_status fm_swiglu(const fm_swiglu_args *args, const fm_context *context);
FM_API fm_status fm_swiglu_workspace(const fm_swiglu_args *args, const fm_context *context,
                                     size_t *bytes);
FM_API fm_status fm_swiglu_kernel(const fm_swiglu_args *args, const fm_context *context,
                                  const char **name);

/* Sums each token's rows in fp32, in the order written, and rounds the sum once to out's dtype:
 *
 *   out[t] = 0 + weights[t, 0] * x[rows[t, 0]] + ... + weights[t, k - 1] * x[...] + addend[t]
 *
 * A row outside [0, M), such as -1, is left out, whatever its weight. No product is fused with its
 * sum, so every back end gives the same bits, apart from a NaN's. None needs a workspace.
 *
 * The last dimension of x, addend and out has stride 1. Limits: T, k, M and D at most 2^30. */
typedef struct fm_moe_unpermute_args {
  size_t struct_size;
  fm_tensor x;       /* float [M, D], or [G, M / G, D] if those two step as one */
  fm_tensor rows;    /* int [T, k] */
  fm_tensor weights; /* optional float [T, k]; 1 if absent */
  fm_tensor addend;  /* optional float [T, D], such as the shared expert's output */
  fm_tensor out;     /* output, float [T, D] */
} fm_moe_unpermute_args;

FM_API fm_status fm_moe_unpermute(const fm_moe_unpermute_args *args, const fm_context *context);
FM_API fm_status fm_moe_unpermute_workspace(const fm_moe_unpermute_args *args,
                                            const fm_context *context, size_t *bytes);
FM_API fm_status fm_moe_unpermute_kernel(const fm_moe_unpermute_args *args,
                                         const fm_context *context, const char **name);

#ifdef __cplusplus
}
#endif

#endif
