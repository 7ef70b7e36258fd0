/* What the kernels of fm_quantize and fm_quantize_operand share. */
#ifndef FM_QUANT_BLOCKS_H
#define FM_QUANT_BLOCKS_H

#include "quant/operand.h"

FM_BEGIN_C

/* A block's amax, its largest magnitude, is kept as bits. FP8 skips NaN and the infinities; in the
 * other formats they make it at least this. */
#define FM_INFINITY_BITS 0x7f800000u
/* No block of up to this many elements needs a workspace. */
#define FM_QUANTIZE_LARGE_BLOCK 65536

/* Every tensor is viewed as [outer, inner] matrices. A matrix may be empty and still have a block.
 */
typedef struct fm_quantize_problem {
  fm_view x, out, scales; /* the elements of `out` are bytes */
  int64_t outer, inner;
  int64_t rows, width;
  int64_t block_rows, block_k;        /* at least 1, and otherwise within a matrix */
  int64_t blocks_down, blocks_across; /* in a matrix */
  fm_format format;
  float least_amax, inverse_top;
  uint32_t dropped_bits; /* those that rounding a scale up clears */
  bool may_use_workspace;
} fm_quantize_problem;

/* Sets the fields from `format` to `dropped_bits`, once the scales are checked. */
void fm_quantize_choose_scales(fm_quantize_problem *p, fm_format format, float least_amax,
                               bool power_of_two);

typedef struct fm_quantize_block {
  const char *x;
  uint8_t *out;
  void *scale;
  int32_t rows, width;
} fm_quantize_block;

FM_INLINE int64_t fm_quantize_blocks(const fm_quantize_problem *p) {
  return p->outer * p->inner * p->blocks_down * p->blocks_across;
}

FM_INLINE fm_quantize_block fm_quantize_block_at(const fm_quantize_problem *p, int64_t matrix,
                                                 int64_t down, int32_t across) {
  const int64_t row = down * p->block_rows;
  const int32_t k = across * (int32_t)p->block_k;
  int64_t x = row * p->x.stride[2] + k;
  int64_t out = row * p->out.stride[2] + (fm_format_bits(p->format) == 4 ? k >> 1 : k);
  int64_t scale = down * p->scales.stride[2] + across * p->scales.stride[3];
  if (matrix) {
    const int64_t i = matrix < p->inner ? 0 : fm_quotient(matrix, p->inner);
    const int64_t j = matrix - i * p->inner;
    x += i * p->x.stride[0] + j * p->x.stride[1];
    out += i * p->out.stride[0] + j * p->out.stride[1];
    scale += i * p->scales.stride[0] + j * p->scales.stride[1];
  }
  const fm_quantize_block block = {
      (const char *)p->x.data + x * p->x.element_size, (uint8_t *)p->out.data + out,
      (char *)p->scales.data + scale * p->scales.element_size,
      (int32_t)fm_min(p->block_rows, p->rows - row), (int32_t)fm_min(p->block_k, p->width - k)};
  return block;
}

/* Exact in the dtype of the scales, or NaN. */
FM_INLINE float fm_quantize_block_scale(const fm_quantize_problem *p, uint32_t amax_bits) {
  const float least = fmaxf(fm_float_of(amax_bits), p->least_amax) * p->inverse_top;
  float scale = fm_float_of((fm_bits_of(least) + p->dropped_bits) & ~p->dropped_bits);
  if (p->scales.dtype == FM_F16) {
    scale = ceilf(scale * 0x1p24f) * 0x1p-24f; /* which moves only subnormals */
    amax_bits = scale > 65504 ? FM_INFINITY_BITS : amax_bits;
  }
  return amax_bits < FM_INFINITY_BITS ? scale : fm_float_of(0x7fffffff);
}

FM_INLINE void fm_quantize_store_scale(const fm_quantize_problem *p, void *to, float scale) {
  if (p->scales.dtype == FM_F32)
    *(float *)to = scale;
  else if (p->scales.dtype == FM_U8)
    *(uint8_t *)to = (uint8_t)(fm_bits_of(scale) >> 23);
  else if (p->scales.dtype == FM_BF16)
    *(uint16_t *)to = (uint16_t)(fm_bits_of(scale) >> 16);
  else
    *(uint16_t *)to = fm_float_to_f16(scale);
}

/* What fills a block whose scale is NaN. */
FM_INLINE uint8_t fm_zeros_byte(fm_format format) { return format == FM_FORMAT_INT4 ? 0x88 : 0; }

/* Into how many pieces, at most `most`, to cut each block so that there are `wanted` in all. Their
 * partial amaxes are combined through the workspace. */
static inline int64_t fm_quantize_pieces(const fm_quantize_problem *p, int64_t wanted,
                                         int64_t most) {
  if (!p->may_use_workspace || p->block_rows * p->block_k <= FM_QUANTIZE_LARGE_BLOCK)
    return 1;
  return fm_min(fm_ceil_div(wanted, fm_quantize_blocks(p)), most);
}

extern const fm_kernel *const fm_quantize_kernels[];
extern const fm_kernel fm_quantize_reference, fm_quantize_gpu;
FM_DECLARE_CPU_KERNELS(fm_quantize);

FM_END_C

#endif
