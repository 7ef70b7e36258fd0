/* Checking the numbers among a call's arguments. */
#ifndef FM_CORE_NUMBERS_H
#define FM_CORE_NUMBERS_H

#include "core/status.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

/* Refuses a scalar outside [least, most], the second as unsupported. */
static inline fm_status fm_check_count(const char *name, int64_t value, int64_t least,
                                       int64_t most) {
  if (value >= least && value <= most)
    return FM_OK;
  return fm_fail(value < least ? FM_INVALID_ARGUMENT : FM_UNSUPPORTED,
                 "%s: expected %" PRId64 " to %" PRId64 ", got %" PRId64, name, least, most, value);
}

/* A number that stays finite as an f32, and if `positive`, normal and above 0. */
static inline fm_status fm_read_f32(const char *name, double given, bool positive, float if_zero,
                                    float *value) {
  if (!(fabs(given) <= FLT_MAX) || (positive && given != 0 && given < FLT_MIN))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected a finite%s f32, got %g", name,
                   positive ? ", positive" : "", given);
  *value = given == 0 ? if_zero : (float)given;
  return FM_OK;
}

static inline fm_status fm_check_logit_scale(const char *name, double given, float *scale) {
  /* Half of FLT_MAX, because kernels multiply it by log2(e). */
  if (!(fabs(given) >= FLT_MIN && fabs(given) <= FLT_MAX / 2))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected a finite, nonzero fp32 number, got %g", name,
                   given);
  *scale = (float)given;
  return FM_OK;
}

#endif
