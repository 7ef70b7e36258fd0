/* Comparisons of whole tensors. A failure says how much is wrong, where, and the first values. */
#ifndef COMPARE_H
#define COMPARE_H

#include <fulmen.h>
#include <stdbool.h>

bool expect_same_bits(const char *name, const fm_tensor *got, const fm_tensor *expected);

/* The same, but any NaN matches any other. */
bool expect_same_values(const char *name, const fm_tensor *got, const fm_tensor *expected);

/* Exact results for a tensor, in its order. */
typedef struct truth {
  double *values;
  /* For each run of the last dimension, how large an element is when its terms do not cancel. */
  double *typical;
} truth;

/* As `typical`: the run's values were not worked out, so it need only be written and finite. */
#define NOT_SAMPLED (-1.0)

truth truth_for(const fm_tensor *tensor);

/* Bounds the relative L2 error of each run of the last dimension. Its norm counts a few typical
 * elements more, so that cancellation does not fail a very short run. What is not finite, and
 * what the truth leaves poisoned, must match exactly. */
bool expect_close_rows(const char *name, const fm_tensor *got, truth expected, double tolerance);

/* Bounds each element's error by tolerance * max(1, |expected|). */
bool expect_close_elements(const char *name, const fm_tensor *got, const double *expected,
                           double tolerance);

/* What an f32 output holds where the call did not write. */
double poisoned_f32(void);

#endif
