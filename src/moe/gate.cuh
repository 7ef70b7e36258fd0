/* SwiGLU in registers, for its own kernel and for a product's epilogue, which must give the same
 * bits. */
#ifndef FM_MOE_GATE_CUH
#define FM_MOE_GATE_CUH

#include "gpu/numeric.cuh"
#include "moe/swiglu.h"

/* Changes nothing if the limit is infinite. */
FM_DEVICE void fm_clamp_to_limit(const fm_gating &gating, float &gate, float &up) {
  gate = -fm_max_or_nan(-gate, -gating.limit);
  up = fm_max_or_nan(-fm_max_or_nan(-up, -gating.limit), -gating.limit);
}

FM_DEVICE float fm_gate_unclamped(const fm_gating &gating, float gate, float up) {
  const float silu = gate * fm_fast_reciprocal(1 + fm_exp2(gating.exponent * gate));
  return fm_rounded_product(silu, up + gating.up_offset);
}

FM_DEVICE float fm_gate(const fm_gating &gating, float gate, float up) {
  fm_clamp_to_limit(gating, gate, up);
  return fm_gate_unclamped(gating, gate, up);
}

#endif
