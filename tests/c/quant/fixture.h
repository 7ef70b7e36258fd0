/* Inputs for quantization, and a check that runs a case on every back end. */
#ifndef QUANT_FIXTURE_H
#define QUANT_FIXTURE_H

#include "harness/harness.h"

extern const operation quantize_op;

/* Arguments for `x`, with outputs of the right shapes. */
fm_quantize_args quantize_args(const fm_tensor *x, int64_t block_size);

/* Bit for bit against the header's formula, with and without power_of_two. */
void check_quantize(const fm_tensor *x, int64_t block_size, layout arrangement);

#endif
