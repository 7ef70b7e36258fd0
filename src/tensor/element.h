/* Single elements of the types in epilogue.h, and the activations. */
#ifndef FM_TENSOR_ELEMENT_H
#define FM_TENSOR_ELEMENT_H

#include "core/fp8.h"

#include <fulmen/epilogue.h>

#define FM_ELEMENT_TYPES (FM_WIDE_FLOATS | FM_TYPE(FM_E4M3) | FM_TYPE(FM_E5M2) | FM_TYPE(FM_I8))

FM_INLINE float fm_load_element(const void *data, fm_dtype dtype, int64_t offset) {
  if (dtype == FM_I8)
    return ((const int8_t *)data)[offset];
  if (dtype == FM_E5M2)
    return fm_e5m2_to_float(((const uint8_t *)data)[offset]);
  return fm_load_float(data, dtype, offset);
}

FM_INLINE uint8_t fm_float_to_byte(fm_dtype dtype, float x) {
  if (dtype != FM_I8)
    return (uint8_t)fm_float_to_fp8(dtype, x);
  return isnan(x) ? 0 : (uint8_t)(int32_t)rintf(fminf(fmaxf(x, INT8_MIN), INT8_MAX));
}

FM_INLINE void fm_store_element(void *data, fm_dtype dtype, int64_t offset, float x) {
  if (dtype == FM_F32)
    ((float *)data)[offset] = x;
  else if (dtype == FM_BF16 || dtype == FM_F16)
    ((uint16_t *)data)[offset] = dtype == FM_BF16 ? fm_float_to_bf16(x) : fm_float_to_f16(x);
  else
    ((uint8_t *)data)[offset] = fm_float_to_byte(dtype, x);
}

typedef struct fm_activator {
  fm_activation kind;
  float alpha, beta;
} fm_activator;

FM_INLINE float fm_activate(fm_activator f, float x) {
  switch (f.kind) {
  case FM_ACTIVATION_RELU:
    return x < 0 ? 0 : x;
  case FM_ACTIVATION_LEAKY_RELU:
    return x < 0 ? f.alpha * x : x;
  case FM_ACTIVATION_CLIP:
    return isnan(x) ? x : fminf(fmaxf(x, f.alpha), f.beta);
  case FM_ACTIVATION_ABS:
    return fabsf(x);
  case FM_ACTIVATION_SIGMOID:
    return 1 / (1 + expf(-x));
  case FM_ACTIVATION_SILU:
    return x / (1 + expf(-x));
  case FM_ACTIVATION_GELU:
    return 0.5f * x * erfcf(-0.70710678f * x);
  case FM_ACTIVATION_TANH:
    return tanhf(x);
  case FM_ACTIVATION_SOFTPLUS:
    return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
  case FM_ACTIVATION_ELU:
    return x < 0 ? f.alpha * expm1f(x) : x;
  case FM_ACTIVATION_POWER:
    return isnan(x) ? x : powf(x, f.alpha);
  default:
    return x;
  }
}

#endif
