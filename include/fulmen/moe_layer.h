/* A mixture-of-experts layer on one device, after routing. With e = ids[t, j] - first_expert:
 *
 *   hidden[t, j] = swiglu(gate_up[e] x[t] + gate_up_bias[e])
 *   out[t]       = sum_j weights[t, j] * (down[e] hidden[t, j] + down_bias[e]) + addend[t]
 *
 * A choice whose e is outside [0, G) is left out, whatever its weight. */
#ifndef FULMEN_MOE_LAYER_H
#define FULMEN_MOE_LAYER_H

#include "gemm.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The steps are fm_moe_permute, fm_gemm, fm_swiglu, fm_gemm and fm_moe_unpermute, and those calls'
 * rules and limits hold. Both products are rounded to bf16, or to f16 if the activations are. FP8
 * activations are e4m3 with an f32 scale for each 128 elements of a row. With `batch_invariant`, on
 * one back end a token's bits depend on no other token.
 *
 * The workspace holds T * k rows, wherever the ids send them, and so no token is ever dropped.
 * Where a shape starts with T, it may start with B, n instead, as in paged_indexer.h.
 *
 * A forced back end runs the products; FM_BACKEND_SM90 leaves the other steps to FM_BACKEND_GPU.
 * Otherwise each step takes its fastest kernel, and fm_moe_layer_kernel names the lower of the two
 * products' back ends. Hopper runs the first product and SwiGLU as one kernel, with the same bits,
 * if the activations are FP8, gate_up is e4m3 in blocks with no bias and not interleaved, I is a
 * multiple of 128, and an expert usually gets over 50 rows. */
typedef struct fm_moe_layer_args {
  size_t struct_size;
  fm_tensor x;            /* bf16, f16 or e4m3 [T, H] */
  fm_tensor x_scales;     /* with e4m3, f32 or u8 [T, ceil(H / 128)] */
  fm_tensor ids;          /* int [T, k] */
  fm_tensor weights;      /* float [T, k] */
  fm_operand gate_up;     /* [G, 2 I, H], in any format of fm_gemm's b */
  fm_operand down;        /* [G, H, I], likewise */
  fm_tensor gate_up_bias; /* optional float [G, 2 I] */
  fm_tensor down_bias;    /* optional float [G, H] */
  fm_tensor addend;       /* optional float [T, H] */
  fm_tensor out;          /* output, float [T, H] */
  /* The dtype that enters both products: FM_E4M3, or that of x. 0 means FM_E4M3 if x or
   * gate_up is FP8, and otherwise the latter. */
  int64_t activations;
  int64_t power_of_two; /* as in fm_quantize, for the activations */
  int64_t intermediate; /* I; 0 takes it from gate_up, if that is in FM_LAYOUT_PLAIN */
  int64_t first_expert;
  /* How many rows an expert gets on average, which guides the choice of tiles; 0 means T * k / G,
   * which is too many if the ids also name other devices' experts. */
  int64_t expected_rows;
  double limit, alpha, up_offset; /* as in fm_swiglu */
  int64_t interleaved;            /* likewise, for the rows of gate_up */
  int64_t batch_invariant;
  fm_tensor gate_up_global_scale, down_global_scale; /* optional, for NVFP4 */
  fm_tensor gate_up_zero_points, down_zero_points;   /* optional, for int4 */
} fm_moe_layer_args;

FM_API fm_status fm_moe_layer(const fm_moe_layer_args *args, const fm_context *context);
FM_API fm_status fm_moe_layer_workspace(const fm_moe_layer_args *args, const fm_context *context,
                                        size_t *bytes);
FM_API fm_status fm_moe_layer_kernel(const fm_moe_layer_args *args, const fm_context *context,
                                     const char **name);

#ifdef __cplusplus
}
#endif

#endif
