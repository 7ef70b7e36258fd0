/* The block-scaled matrix product, plain or grouped by expert.
 *
 *   out[m, n] = bias[n] + sum_k a[m, k] * b[n, k]      added to out if `accumulate`
 *
 * where an operand's element is its value times the scale of its block. Products are summed in
 * fp32, and the result is rounded once, to nearest even.
 *
 * No scale is clamped, flushed or folded into a narrower type: a sum of products of values is
 * multiplied by the fp32 product of its two scales. So an element need not fit fp32, and scales of
 * 2^-127 and 2^127 cancel exactly. Accuracy holds while that product of scales is exact or normal
 * in fp32, and the products and sums, both before and after scaling, are 0 or from 2^-112 to 2^127
 * in magnitude. Past those bounds they underflow or overflow. A subnormal bf16 value may count as
 * 0, as does a scale of 2^-127 on a CPU thread that was told to flush subnormals.
 *
 * A NaN among the values or scales makes NaN of every result that it is part of. */
#ifndef FULMEN_GEMM_H
#define FULMEN_GEMM_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* How an operand's bytes are laid out. Stored weights keep their meaning in every later release. */
enum {
  FM_LAYOUT_PLAIN = 0,  /* as checkpoints have them */
  FM_LAYOUT_TILES_1 = 1 /* for b only: see gemm_pack.h. N is then out's, and K is a's. */
};

/* A matrix of R rows of K elements, or G such matrices. The dtype of `values` gives the format:
 *
 *   e4m3, e5m2, bf16, f16   [R, K]
 *   u8                      [R, K / 2]: FP4 (e2m1), even k in the low nibble
 *   i32                     [R, K / 8]: int4 as value + 8, from the lowest nibble up
 *
 * So K is even if either operand is FP4, and a multiple of 8 with int4; otherwise it is free. The
 * last dimension has stride 1. Scales may have any strides, so either order. A u8 scale is ue8m0:
 * 2^(byte - 127), or NaN for 255. Blocks at the edges may be partial.
 *
 *   scales           block_rows   block_k
 *   per tensor       0            0
 *   per row          1            0
 *   DeepSeek-V3      1 or 128     128
 *   MXFP4            1            32
 *   NVFP4            1            16
 *
 * NVFP4 is FP4 under e4m3 scales, which no other operand has. A call may also give it a global
 * scale, which multiplies: a float tensor whose dimensions are the first of [G, R], or of [R] for
 * one matrix, and may each be 1 instead. So [] serves all. Its rows have stride 1. To fm_gemm, a
 * code times its e4m3 is then the value, which is exact, and the global scale is the scale.
 *
 * A call may give zero points to int4 in blocks of one row: i32 [ceil(R / 8), ceil(K / block_k)],
 * after any G, in any strides, and the same in either layout. Each holds those of eight rows, from
 * the lowest nibble up. A value is then its nibble less its block's zero point, in place of 8. */
typedef struct fm_operand {
  fm_tensor values;
  /* Optional float, u8 or e4m3 [ceil(R / block_rows), ceil(K / block_k)], after G if `values`
   * has it; "all" counts as one block, whose dimension may be left out. So a tensor's one scale may
   * be [] or [1], and then serves all G. Without scales, both block sizes must be 0. */
  fm_tensor scales;
  int64_t block_rows; /* rows that share a scale; 0 is all */
  int64_t block_k;    /* elements of a row that do: a multiple of 32, or 16 in NVFP4; 0 is all */
  int64_t layout;     /* FM_LAYOUT_* */
} fm_operand;

/* a is in any format but int4, and b in any, except that bf16 and f16 do not mix. a, out and
 * row_groups may start with B, n instead of M, as in paged_indexer.h, unless there are
 * group_counts. With G matrices in b, and in bias, one of three tensors says which of them a row of
 * a takes:
 *
 *   row_groups     row m takes row_groups[m]
 *   group_ends     the rows from group_ends[g - 1], or 0, to group_ends[g] - 1 take g
 *   group_counts   a and out have G too, and the first group_counts[g] rows of a[g] take g
 *
 * A row that takes none, as one with an id of -1 or any other out of range, is not written unless
 * `zero_skipped`, and its values and scales influence nothing. Counts and ends are clamped to
 * [0, M], and an end counts as the largest so far. Ids may come in any order, but a GPU is fastest
 * if they change only at multiples of 128 rows, apart from padding.
 *
 * When M is small, K may be split over the device, in a fixed order, so a result's last bits depend
 * on M and on the groups' sizes. With `batch_invariant`, on one back end they depend only on its
 * row of a, its row of b, and the formats.
 *
 * With chunk_signals, a may arrive while the call runs. Its rows, counted through all its matrices,
 * form chunks of chunk_rows, and no result uses a chunk's values or scales before its signal is
 * nonzero. Their writer sets that last, with release order at system scope or by a later copy on
 * its stream. Work goes from first_chunk to the end and wraps around, in whole tiles, so chunks are
 * best a multiple of 256 rows. The bits are those of a call without signals. Every chunk must be
 * signalled, by a writer that waits neither for results nor for room on the GPU, which the call may
 * fill: a copy engine, another device or the host. A wait that times out stores 1 + its chunk in
 * late_chunk. While that is not 0 nothing waits and all results are NaN, so the caller
 * clears it beforehand, like the signals. The first use of a stream or a kernel can wait for the
 * GPU, so the writer's comes before this call.
 *
 * The last dimension of out has stride 1. Limits: G * M, G * N and K are at most 2^30, and G at
 * most 65536.
 *
 * Without groups, scales, a bias, `accumulate`, signals or max_sms, a product of bf16 or of f16
 * matrices in the plain layout goes to cuBLASLt, as and when fm_plain_matmul's would.
 *
 * FM_BACKEND_SM90 takes FP8 by e4m3, e4m3 or bf16 by MXFP4, bf16 by NVFP4, and bf16 or f16 by int4,
 * in either layout, for K from 1 to 2^17 and N up to 2^29, with the rows of a and b on 16-byte
 * boundaries and in ascending order in memory. Block sizes are 0 or powers of two. A 16-bit a has
 * no f16 scales and no block_k under 128. int4 has 16-bit scales for each row, or f32 ones from a
 * block_k of 128. It also takes NVFP4 by NVFP4, and MXFP4 by MXFP4 up to a K of 2^15, if K is a
 * multiple of 8 and there are no signals; the workspace then holds a in bf16. Its FP8 tensor cores
 * keep about 14 bits of the sum of each 128 products. */
typedef struct fm_gemm_args {
  size_t struct_size;
  fm_operand a;           /* [M, K], or [G, M, K] with group_counts */
  fm_operand b;           /* [N, K] or [G, N, K] */
  fm_tensor bias;         /* optional float [N] or [G, N] */
  fm_tensor row_groups;   /* optional int [M] */
  fm_tensor group_ends;   /* optional int [G] */
  fm_tensor group_counts; /* optional int [G] */
  fm_tensor out;          /* output, float [M, N], or [G, M, N] with group_counts */
  /* How many rows a group usually has, which guides the choice of tiles; 0 means M with
   * group_counts, and otherwise M / G. */
  int64_t expected_rows;
  int32_t accumulate;
  int32_t batch_invariant;
  fm_tensor chunk_signals; /* optional i32 [ceil(rows of a / chunk_rows)] */
  fm_tensor late_chunk;    /* with chunk_signals: input and output, i32 [1] */
  int64_t chunk_rows;
  int64_t first_chunk;  /* 0 with groups */
  double timeout;       /* of each wait, in seconds, at most 10^6; 0 means 60 */
  int64_t zero_skipped; /* nonzero writes zeros to the rows that take no matrix */
  fm_tensor a_global_scale, b_global_scale; /* optional, for NVFP4 */
  fm_tensor b_zero_points;                  /* optional, for int4 */
} fm_gemm_args;

FM_API fm_status fm_gemm(const fm_gemm_args *args, const fm_context *context);
FM_API fm_status fm_gemm_workspace(const fm_gemm_args *args, const fm_context *context,
                                   size_t *bytes);
FM_API fm_status fm_gemm_kernel(const fm_gemm_args *args, const fm_context *context,
                                const char **name);

#ifdef __cplusplus
}
#endif

#endif
