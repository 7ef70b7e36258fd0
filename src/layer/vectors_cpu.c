#include "layer/vectors_cpu.h"

enum { MOST_BLOCKS = FM_PIECE / 32 };

FM_FORCE_INLINE fm_ivec finite_magnitude(fm_vec x) {
  return fm_vec_magnitude(x) & fm_vec_is_finite(x);
}

/* All the scales come first, so that no block waits for its own division. */
FM_FORCE_INLINE void quantize_as(fm_dtype dtype, const fm_layer_output *output,
                                 fm_vector_index index, int32_t first, int32_t length,
                                 const fm_piece *piece) {
  const int32_t bits = output->block_bits;
  float factors[MOST_BLOCKS] = {0};
  for (int32_t start = 0; start < length; start += 1 << bits) {
    const int64_t width = fm_min(1 << bits, length - start);
    fm_ivec amax = {0};
    FM_FOR_EACH_REGISTER(
        width,
        amax = fm_ivec_max(amax, finite_magnitude(fm_vec_load_as(dtype, piece, start + i, count))));
    const float scale =
        fm_quantize_scale(fm_float_of((uint32_t)fm_ivec_reduce_max(amax)), output->power_of_two);
    fm_store_block_scale(output, index, first + start, scale);
    factors[start >> bits] = 1.0f / scale;
  }
  uint8_t *codes = (uint8_t *)fm_vector_at(&output->values, index) + first;
  FM_FOR_EACH_REGISTER(
      length, fm_vec_store_fp8(FM_E4M3, codes + i,
                               fm_vec_load_as(dtype, piece, i, count) * factors[i >> bits], count));
}

void fm_quantize_piece(const fm_layer_output *output, fm_dtype dtype, fm_vector_index index,
                       int32_t first, int32_t length, const fm_piece *piece) {
  FM_WITH_DTYPE(dtype, quantize_as, output, index, first, length, piece);
}
