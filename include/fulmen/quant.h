/* Quantization. */
#ifndef FULMEN_QUANT_H
#define FULMEN_QUANT_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Quantizes to FP8 with one scale for each block of the last dimension. In fp32:
 *
 *   scale = max(largest finite |x| in the block, 1e-4) * (1 / 448)
 *   out   = x * (1 / scale), rounded to the nearest e4m3, ties to even
 *
 * so out * scale approximates x. NaN and the infinities become e4m3's NaN (0x7f) and leave the
 * rest of their block alone. Every back end gives the same bits, and none needs a workspace.
 *
 * The last dimension of x and of out has stride 1. Limits: D from 1 to 2^30. */
typedef struct fm_quantize_args {
  size_t struct_size;
  fm_tensor x;   /* f32, bf16 or f16 [..., D], with 1 to 4 dimensions */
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

#ifdef __cplusplus
}
#endif

#endif
