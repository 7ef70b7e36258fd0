/* Quantization, its inverse, and conversion to and from AMD's FP8. Every back end gives the same
 * bits. */
#ifndef FULMEN_QUANT_H
#define FULMEN_QUANT_H

#include "gemm.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Quantizes to FP8 with one scale for each block of the last dimension. In fp32:
 *
 *   scale = max(largest finite |x| in the block, 1e-4) * (1 / 448)
 *   out   = x * (1 / scale), rounded to the nearest e4m3, ties to even
 *
 * so out * scale approximates x. NaN and the infinities become e4m3's NaN (0x7f) and leave the
 * rest of their block alone. No back end needs a workspace.
 *
 * The last dimension of x and of out has stride 1. Limits: D from 1 to 2^30. */
typedef struct fm_quantize_args {
  size_t struct_size;
  fm_tensor x;   /* float [..., D], with 1 to 4 dimensions */
  fm_tensor out; /* e4m3 [..., D] */
  /* f32 [...] if block_size is 0, otherwise [..., ceil(D / block_size)] */
  fm_tensor scales;
  int64_t block_size;   /* elements that share a scale; 0 is the whole row */
  int64_t power_of_two; /* nonzero rounds each scale up to a power of two */
} fm_quantize_args;

FM_API fm_status fm_quantize(const fm_quantize_args *args, const fm_context *context);
FM_API fm_status fm_quantize_workspace(const fm_quantize_args *args, const fm_context *context,
                                       size_t *bytes);
FM_API fm_status fm_quantize_kernel(const fm_quantize_args *args, const fm_context *context,
                                    const char **name);

/* Quantizes a matrix, or G of them, into an operand of fm_gemm. For each block, in fp32:
 *
 *   scale = max(largest finite |x|, least_amax) * (1 / top), rounded up to the dtype of the scales
 *   value = x * (1 / scale), rounded to the nearest of the format, ties to even
 *
 *   format   e4m3   e5m2    FP4   int4
 *   top      448    57344   6     7.5
 *
 * These are the scales of DeepGEMM's quantizers and, for int4, of compressed-tensors'. Only int4
 * clips, from 7.5 to 7. (The rule that the MX specification suggests rounds scales down and clips
 * far more.) In e4m3 under f32 scales, blocks of one row get the bits that fm_quantize gives.
 *
 * In FP8, NaN and the infinities become NaN (0x7f) and leave the rest of their block alone. FP4 and
 * int4 have no NaN, so such a block gets a NaN scale and values of zero. So does a block of any
 * format whose scale is too large for f16 scales.
 *
 * Only blocks of more than 65536 elements may need a workspace. The last dimension of x has stride
 * 1. Limits: G, R and K are at most 2^30. */
typedef struct fm_quantize_operand_args {
  size_t struct_size;
  fm_tensor x;    /* float [R, K] or [G, R, K] */
  fm_operand out; /* output: any format but bf16, f16 and NVFP4, with scales, in FM_LAYOUT_PLAIN */
  int64_t
      power_of_two;  /* nonzero rounds each scale up to a power of two, as u8 scales always are */
  double least_amax; /* from 2^-100 to 2^100; 0 means 1e-4 */
} fm_quantize_operand_args;

FM_API fm_status fm_quantize_operand(const fm_quantize_operand_args *args,
                                     const fm_context *context);
FM_API fm_status fm_quantize_operand_workspace(const fm_quantize_operand_args *args,
                                               const fm_context *context, size_t *bytes);
FM_API fm_status fm_quantize_operand_kernel(const fm_quantize_operand_args *args,
                                            const fm_context *context, const char **name);

/* The elements of an operand: each value times its scale, and times any global scale, in fp32, then
 * rounded to the dtype of out, to nearest even. Every NaN has all bits set but the sign. No back
 * end needs a workspace.
 *
 * The last dimension of out has stride 1. Limits: G, R and K are at most 2^30. */
typedef struct fm_dequantize_args {
  size_t struct_size;
  fm_operand x;             /* any format, in FM_LAYOUT_PLAIN */
  fm_tensor out;            /* output, float [R, K] or [G, R, K] */
  fm_tensor x_global_scale; /* optional, for NVFP4 */
  fm_tensor x_zero_points;  /* optional, for int4 */
} fm_dequantize_args;

FM_API fm_status fm_dequantize(const fm_dequantize_args *args, const fm_context *context);
FM_API fm_status fm_dequantize_workspace(const fm_dequantize_args *args, const fm_context *context,
                                         size_t *bytes);
FM_API fm_status fm_dequantize_kernel(const fm_dequantize_args *args, const fm_context *context,
                                      const char **name);

/* Converts e4m3 or e5m2 to its FNUZ counterpart, or back. The same bits mean half as much in FNUZ.
 *
 * With scales, on the way to FNUZ, the values keep their bits and the scales are doubled, which
 * loses nothing. A scale whose dtype cannot hold that becomes NaN. Otherwise the values keep their
 * meaning and any scales are copied. From FNUZ, values in its two least binades (under 2^-6 in
 * e4m3, 2^-14 in e5m2) are then rounded to nearest even, and every other is exact.
 *
 * -0 becomes +0 in FNUZ, and NaN and the infinities become NaN: 0x80 in FNUZ, otherwise
 * 0x7f. Only an e4m3 past 240 without scales does not fit. It becomes NaN too unless `saturate` is
 * set.
 *
 * The last dimension of x and of out has stride 1. No back end needs a workspace. Limits: the last
 * dimension of each tensor is at most 2^30. */
typedef struct fm_convert_fp8_args {
  size_t struct_size;
  fm_tensor x;          /* any FP8, with 1 to 4 dimensions */
  fm_tensor out;        /* output of the same shape, in the counterpart of x's dtype */
  fm_tensor scales;     /* optional float or u8 (ue8m0), any shape of 0 to 4 dimensions */
  fm_tensor out_scales; /* output of the same shape and dtype, if there are scales */
  int64_t saturate;     /* nonzero gives what does not fit the largest magnitude that does */
} fm_convert_fp8_args;

FM_API fm_status fm_convert_fp8(const fm_convert_fp8_args *args, const fm_context *context);
FM_API fm_status fm_convert_fp8_workspace(const fm_convert_fp8_args *args,
                                          const fm_context *context, size_t *bytes);
FM_API fm_status fm_convert_fp8_kernel(const fm_convert_fp8_args *args, const fm_context *context,
                                       const char **name);

#ifdef __cplusplus
}
#endif

#endif
