/* The tensors of RMSNorm and RoPE: vectors under up to three dimensions, and an output of them that
 * may be quantized. */
#ifndef FM_LAYER_VECTORS_H
#define FM_LAYER_VECTORS_H

#include "core/dispatch.h"
#include "quant/quantize.h"

FM_BEGIN_C

#define FM_LAYER_MAX_DIM (1 << 18)
#define FM_LAYER_MAX_BLOCK 128

typedef struct fm_vector_dims {
  fm_dim leading[3], width;
  int count;      /* of the leading ones that the tensors have */
  uint32_t flags; /* for each of them */
} fm_vector_dims;

/* For a rule without dimensions. The view gets three leading ones, of which those that the tensor
 * lacks come last. */
fm_status fm_check_vectors(fm_checker *checker, fm_tensor_rule rule, fm_vector_dims *dims,
                           fm_dim *last);

typedef struct fm_vector_index {
  int64_t at[3];
} fm_vector_index;

FM_INLINE void *fm_vector_at(const fm_view *view, fm_vector_index index) {
  return (char *)fm_at(view, index.at[0], index.at[1]) +
         index.at[2] * view->stride[2] * view->element_size;
}

typedef struct fm_output_args {
  const fm_tensor *out, *scales;
  int64_t block_size, power_of_two;
} fm_output_args;

typedef struct fm_layer_output {
  fm_view values, scales;
  int32_t block_bits; /* log2 of the elements under a scale; 0 unless the values are e4m3 */
  bool power_of_two;
} fm_layer_output;

fm_status fm_check_output(fm_checker *checker, fm_output_args args, fm_dtype unquantized,
                          fm_vector_dims *dims, fm_layer_output *output);

/* The scale of the block that element d of a vector is in. */
FM_INLINE void fm_store_block_scale(const fm_layer_output *output, fm_vector_index index, int32_t d,
                                    float scale) {
  void *scales = fm_vector_at(&output->scales, index);
  const int64_t at = (d >> output->block_bits) * output->scales.stride[3];
  if (output->scales.dtype == FM_U8)
    ((uint8_t *)scales)[at] = (uint8_t)(fm_bits_of(scale) >> 23);
  else
    ((float *)scales)[at] = scale;
}

static inline float fm_rounded_to(fm_dtype dtype, float x) {
  if (dtype == FM_F32)
    return x;
  return dtype == FM_BF16 ? fm_bf16_to_float(fm_float_to_bf16(x))
                          : fm_f16_to_float(fm_float_to_f16(x));
}

/* The definition of the output: rounds `count` elements from `first` on, where a block starts, to
 * `dtype`, and stores or quantizes them. */
void fm_store_output(const fm_layer_output *output, fm_dtype dtype, fm_vector_index index,
                     int32_t first, int32_t count, const float *x);

/* Whether the two checked tensors, of one shape, are the very same view. If so the input no longer
 * counts for overlap, and kernels must read each element before they write it. */
bool fm_allow_in_place(fm_checker *checker, const char *name, const fm_view *input,
                       const fm_view *output);

/* Refuses one of the two without the other. */
fm_status fm_check_both_or_neither(const char *name, const fm_tensor *tensor,
                                   const char *other_name, const fm_tensor *other);

/* What normalizes `count` elements with that sum of squares. Zero would hide an overflow. */
FM_INLINE float fm_rms_factor(float squares, int32_t count, float epsilon) {
  return squares < INFINITY ? 1.0f / sqrtf(squares / (float)count + epsilon) : NAN;
}

FM_END_C

#endif
