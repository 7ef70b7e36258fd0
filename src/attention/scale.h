/* Checking the scale of attention's logits. */
#ifndef FM_ATTENTION_SCALE_H
#define FM_ATTENTION_SCALE_H

#include "core/status.h"

#include <float.h>
#include <math.h>

static inline fm_status fm_check_logit_scale(const char *name, double given, float *scale) {
  /* Half of FLT_MAX, because kernels multiply it by log2(e). */
  if (!(fabs(given) >= FLT_MIN && fabs(given) <= FLT_MAX / 2))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected a finite, nonzero fp32 number, got %g", name,
                   given);
  *scale = (float)given;
  return FM_OK;
}

#endif
