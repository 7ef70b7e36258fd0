/* What this family's CPU kernels share. */
#ifndef FM_LAYER_VECTORS_CPU_H
#define FM_LAYER_VECTORS_CPU_H

#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "layer/vectors.h"

enum { FM_TASK_ELEMENTS = 1 << 15, FM_PIECE = 1024 /* elements, in whole blocks */ };

/* Room for a piece of a vector, in any dtype. */
typedef union fm_piece {
  float f32[FM_PIECE];
  uint16_t u16[FM_PIECE];
} fm_piece;

/* Calls function(dtype, ...) with the dtype as a constant. */
#define FM_WITH_DTYPE(dtype, function, ...)             \
  ((dtype) == FM_BF16  ? function(FM_BF16, __VA_ARGS__) \
   : (dtype) == FM_F16 ? function(FM_F16, __VA_ARGS__)  \
                       : function(FM_F32, __VA_ARGS__))

/* Runs a statement for each register's worth of `length` elements, from element `i` on. Its `count`
 * is a constant in all but the last. */
#define FM_FOR_EACH_REGISTER(length, ...)             \
  do {                                                \
    int64_t i = 0;                                    \
    for (; i + FM_LANES <= (length); i += FM_LANES) { \
      const int64_t count = FM_LANES;                 \
      __VA_ARGS__;                                    \
    }                                                 \
    if (i < (length)) {                               \
      const int64_t count = (length) - i;             \
      __VA_ARGS__;                                    \
    }                                                 \
  } while (0)

/* Of at most a piece. Two sums take turns, so that an addition does not wait for the last. */
FM_FORCE_INLINE float fm_sum_of_squares(fm_dtype dtype, const void *x, int64_t length) {
  fm_vec sums[2] = {0};
  FM_FOR_EACH_REGISTER(length, {
    const fm_vec terms = fm_vec_load_as(dtype, x, i, count);
    const fm_vec sum = fm_vec_fma(terms, terms, sums[0]);
    sums[0] = sums[1];
    sums[1] = sum;
  });
  return fm_vec_reduce_sum(sums[0] + sums[1]);
}

/* fm_store_output of a piece that is rounded already, to an output of e4m3. */
#define fm_quantize_piece FM_ISA_SYMBOL(fm_quantize_piece)
void fm_quantize_piece(const fm_layer_output *output, fm_dtype dtype, fm_vector_index index,
                       int32_t first, int32_t length, const fm_piece *piece);

#endif
