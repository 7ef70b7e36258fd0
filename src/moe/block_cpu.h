/* A block of activations held in vectors until it is quantized or stored. */
#ifndef FM_MOE_BLOCK_CPU_H
#define FM_MOE_BLOCK_CPU_H

#include "cpu/convert.h"
#include "moe/swiglu.h"
#include "quant/quantize.h"

/* In a partial block, the last vector that has elements ends in zeros. */
typedef struct fm_vec_block {
  fm_vec at[FM_ACTIVATION_BLOCK / FM_LANES];
} fm_vec_block;

/* Writes `count` codes and returns their scale. */
FM_FORCE_INLINE float fm_vec_block_encode(const fm_vec_block *block, int64_t count,
                                          bool power_of_two, uint8_t *out) {
  fm_ivec amax = {0};
  for (int64_t i = 0; i < count; i += FM_LANES) {
    const fm_vec x = block->at[i / FM_LANES];
    amax = fm_ivec_max(amax, fm_vec_magnitude(x) & fm_vec_is_finite(x));
  }
  const float scale = fm_quantize_scale(fm_vec_reduce_max((fm_vec)amax), power_of_two);
  for (int64_t i = 0; i < count; i += FM_LANES)
    fm_vec_store_fp8(FM_E4M3, out + i, block->at[i / FM_LANES] * (1.0f / scale), count - i);
  return scale;
}

/* The same from a block of bf16 or f16. */
FM_FORCE_INLINE float fm_quantize_halves(const void *x, fm_dtype dtype, int64_t count,
                                         bool power_of_two, uint8_t *out) {
  fm_vec_block block;
  for (int64_t i = 0; i < count; i += FM_LANES)
    block.at[i / FM_LANES] = dtype == FM_BF16 ? fm_vec_load_as(FM_BF16, x, i, count - i)
                                              : fm_vec_load_as(FM_F16, x, i, count - i);
  return fm_vec_block_encode(&block, count, power_of_two, out);
}

#endif
