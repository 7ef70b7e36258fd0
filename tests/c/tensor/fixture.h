/* Inputs for the tensor operations. Their elements are small integers, so that every sum is exact.
 */
#ifndef TENSOR_FIXTURE_H
#define TENSOR_FIXTURE_H

#include "harness/harness.h"

extern const operation grouped_conv_op, contract_op, chained_matmul_op, reduce_op;

/* With two spatial dimensions, which are alike but for x's sizes. */
typedef struct conv_shape {
  fm_dtype dtype;
  int images, height, width, groups, channels, filters; /* the last two of a group */
  int taps, stride, padding, dilation;
} conv_shape;

/* With an addend, a bias, ReLU and an f32 out. */
fm_grouped_conv_args conv_args(conv_shape shape);

/* "gmk,gkn->ngm", with an addend of a, a multiplier of b, and the sum and max of the rows. */
fm_contract_args contract_args(fm_dtype dtype, int g, int m, int n, int k);

/* Of [before, terms, after], over the middle. */
fm_reduce_args reduce_args(fm_dtype dtype, int before, int terms, int after);

#endif
