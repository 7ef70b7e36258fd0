/* RMSNorm along the last dimension, after an optional residual sum. In fp32:
 *
 *   s   = x + residual, rounded to x's dtype and stored in residual_out; or x
 *   out = s / sqrt(mean(s^2) + epsilon) * weight, rounded once to x's dtype, to nearest even
 *
 * An e4m3 `out` has, with its scales, the bits that fm_quantize_operand gives of that rounded
 * result for blocks of one row, so fm_gemm takes the two as an operand.
 *
 * A row whose sum of squares is not finite in fp32 becomes NaN. On one back end a row's bits depend
 * on its own elements alone, and not on the batch or the layout. No back end needs a workspace.
 *
 * out and residual_out may each be the very same view as x or residual. The last dimension of all
 * but weight and scales has stride 1. Limits: D from 1 to 2^18, and at most 2^30 rows. */
#ifndef FULMEN_RMS_NORM_H
#define FULMEN_RMS_NORM_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fm_rms_norm_args {
  size_t struct_size;
  fm_tensor x;            /* float [..., D], with 1 to 4 dimensions */
  fm_tensor weight;       /* optional float [D] */
  fm_tensor residual;     /* optional, of x's dtype and shape */
  fm_tensor out;          /* output, x's dtype or e4m3 [..., D] */
  fm_tensor scales;       /* output for e4m3: f32 or u8 (ue8m0) [..., ceil(D / block_size)] */
  fm_tensor residual_out; /* output like residual, given if and only if that is */
  double epsilon;         /* a positive, normal fp32 number; 0 means 1e-6 */
  int64_t block_size;     /* elements that share a scale: 32, 64 or 128; 0 means 128 */
  int64_t power_of_two;   /* nonzero rounds each scale up to a power of two, as u8's always are */
} fm_rms_norm_args;

FM_API fm_status fm_rms_norm(const fm_rms_norm_args *args, const fm_context *context);
FM_API fm_status fm_rms_norm_workspace(const fm_rms_norm_args *args, const fm_context *context,
                                       size_t *bytes);
FM_API fm_status fm_rms_norm_kernel(const fm_rms_norm_args *args, const fm_context *context,
                                    const char **name);

#ifdef __cplusplus
}
#endif

#endif
