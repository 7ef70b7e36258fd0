/* The scale of fm_quantize, for operations that quantize as it does. */
#ifndef FM_QUANT_QUANTIZE_H
#define FM_QUANT_QUANTIZE_H

#include "core/convert.h"

#define FM_LEAST_AMAX 1e-4f

/* The scale of a block whose largest finite magnitude is `amax`. */
FM_INLINE float fm_quantize_scale(float amax, bool power_of_two) {
  const float scale = fmaxf(amax, FM_LEAST_AMAX) * (1.0f / FM_E4M3_MAX);
  return power_of_two ? fm_float_of((fm_bits_of(scale) + 0x7fffff) & 0x7f800000) : scale;
}

#endif
