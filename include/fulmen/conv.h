/* Convolution. */
#ifndef FULMEN_CONV_H
#define FULMEN_CONV_H

#include "epilogue.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Over 1 to 3 spatial dimensions, channels last, as PyTorch defines it. With p and r running over
 * the positions in out and in the filter, and g = k / (K / groups):
 *
 *   sum[n, p, k] = sum_{r, c} x[n, p * stride + r * dilation - padding, g * C / groups + c]
 *                             * weight[k, r, c]
 *
 * where x is 0 outside its edges. Each spatial size of out must be
 * (x's + 2 * padding - dilation * (the filter's - 1) - 1) / stride + 1, and at least 1.
 *
 * On one back end an element's bits depend on its own operands alone. The workspace holds a copy of
 * x or weight if that is not as the kernel reads it. A GPU reads both in place if they are dense,
 * have the type of the products, and C / groups is a multiple of 8.
 *
 * Limits: each size, and the positions in all of out, at most 2^30; a filter at most 2^27 elements;
 * out at most 2^36 elements; stride, padding and dilation at most 2^20. FM_BACKEND_SM90 takes all
 * but products in fp32, and groups of one channel in and one out. */
typedef struct fm_grouped_conv_args {
  size_t struct_size;
  fm_tensor x;      /* [N, spatial..., C] */
  fm_tensor weight; /* [K, spatial..., C / groups] */
  fm_tensor out;    /* output, [N, spatial..., K] */
  fm_epilogue epilogue;
  int64_t groups; /* 0 means 1 */
  /* For each spatial dimension in order, and then zeros. A stride or dilation of 0 means 1. */
  int64_t stride[3], padding[3], dilation[3];
} fm_grouped_conv_args;

FM_API fm_status fm_grouped_conv(const fm_grouped_conv_args *args, const fm_context *context);
FM_API fm_status fm_grouped_conv_workspace(const fm_grouped_conv_args *args,
                                           const fm_context *context, size_t *bytes);
FM_API fm_status fm_grouped_conv_kernel(const fm_grouped_conv_args *args, const fm_context *context,
                                        const char **name);

#ifdef __cplusplus
}
#endif

#endif
