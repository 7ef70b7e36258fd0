/* Reductions. */
#ifndef FULMEN_REDUCE_H
#define FULMEN_REDUCE_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Optional f32 outputs. Each has the shape of what is reduced, with a size of 1 on the reduced
 * axes. A NaN reaches all five. Those of no elements are 0, NaN, -inf, inf and 0. Argument structs
 * embed this one, so it never grows. */
typedef struct fm_reductions {
  fm_tensor sum;
  fm_tensor mean;
  fm_tensor max;
  fm_tensor min;
  fm_tensor squares; /* the sum of them */
} fm_reductions;

/* Several reductions in one pass over x. Sums are in fp32 or better, in an order that follows x's
 * shape and layout.
 * Limits: 1 to 8 dimensions, and at most 2^30 elements in an output. */
typedef struct fm_reduce_args {
  size_t struct_size;
  fm_tensor x;       /* float */
  fm_reductions out; /* at least one */
  int64_t axes;      /* bit d reduces dimension d */
} fm_reduce_args;

FM_API fm_status fm_reduce(const fm_reduce_args *args, const fm_context *context);
FM_API fm_status fm_reduce_workspace(const fm_reduce_args *args, const fm_context *context,
                                     size_t *bytes);
FM_API fm_status fm_reduce_kernel(const fm_reduce_args *args, const fm_context *context,
                                  const char **name);

#ifdef __cplusplus
}
#endif

#endif
