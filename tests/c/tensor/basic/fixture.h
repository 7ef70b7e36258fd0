/* Inputs for softmax, add and the plain matrix product. */
#ifndef BASIC_FIXTURE_H
#define BASIC_FIXTURE_H

#include "harness/harness.h"

#include <fulmen/basic.h>

extern const operation softmax_op, add_op, plain_matmul_op;

typedef struct dtype_pair {
  fm_dtype from, to;
} dtype_pair;

/* Every input dtype with itself, then the narrow ones with f32. */
enum { SAME_PAIRS = 3, ALL_PAIRS = 5 };
extern const dtype_pair dtype_pairs[ALL_PAIRS];

/* The largest relative error of rounding to the dtype. */
double rounding_error(fm_dtype dtype);

/* Logits a few units apart, and no lengths. */
fm_softmax_args softmax_args(dtype_pair dtypes, int64_t rows, int64_t width);

/* Random lengths, of which some are out of range, with NaN and infinities past them. */
void add_softmax_lengths(fm_softmax_args *args);

/* Both have normal inputs. */
fm_add_args add_args(fm_dtype dtype, int ndim, const int64_t *shape);
fm_plain_matmul_args matmul_args(dtype_pair dtypes, int64_t m, int64_t n, int64_t k);

#endif
