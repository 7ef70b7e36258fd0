/* What convolutions and contractions share: their types, and what becomes of their sums.
 *
 * Operands and results are f32, bf16, f16, e4m3, e5m2 or i8, in any mix. If an operand is f32, or
 * one is bf16 and the other f16, products are IEEE fp32. Otherwise they are those of f16 if an
 * operand is f16, or else of bf16, which hold the 8-bit types exactly; subnormals may then count as
 * zero. Sums are in fp32, so a sum of integers is exact while its parts stay under 2^24.
 *
 * Results are rounded to nearest even. The 8-bit types saturate, but an infinity or NaN becomes NaN
 * in FP8, and NaN becomes 0 in i8. */
#ifndef FULMEN_EPILOGUE_H
#define FULMEN_EPILOGUE_H

#include "core.h"

/* Each keeps a NaN. */
typedef int32_t fm_activation;
enum {
  FM_ACTIVATION_NONE = 0,
  FM_ACTIVATION_RELU = 1,
  FM_ACTIVATION_LEAKY_RELU = 2, /* alpha * x below 0 */
  FM_ACTIVATION_CLIP = 3,       /* to [alpha, beta] */
  FM_ACTIVATION_ABS = 4,
  FM_ACTIVATION_SIGMOID = 5,
  FM_ACTIVATION_SILU = 6,
  FM_ACTIVATION_GELU = 7, /* by erf */
  FM_ACTIVATION_TANH = 8,
  FM_ACTIVATION_SOFTPLUS = 9,
  FM_ACTIVATION_ELU = 10,  /* alpha * (exp(x) - 1) below 0 */
  FM_ACTIVATION_POWER = 11 /* x to the power alpha, as powf has it */
};

/*   y   = sum * scale * input_scale * weight_scale + addend_scale * addend + bias
 *   out = activation(y) * multiplier * out_scale
 *
 * in fp32. All zeros give out = sum. Every tensor is optional, has any of the types above, and is
 * broadcast to out's shape as NumPy would: it may lack leading dimensions, and have sizes of 1.
 * Argument structs embed this one, so it never grows. */
typedef struct fm_epilogue {
  fm_tensor input_scale;
  fm_tensor weight_scale;
  fm_tensor addend;
  fm_tensor bias;
  fm_tensor multiplier;
  fm_tensor out_scale;
  double scale;        /* finite in fp32; 0 means 1 */
  double addend_scale; /* likewise */
  double alpha, beta;  /* of the activation; 0 is 0 */
  fm_activation activation;
  int32_t invert_scales; /* nonzero divides by input_scale, weight_scale and out_scale */
} fm_epilogue;

#endif
