/* The epilogue's activations. */
#ifndef FM_TENSOR_ACTIVATION_H
#define FM_TENSOR_ACTIVATION_H

#include "core/convert.h"

#include <fulmen/epilogue.h>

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
