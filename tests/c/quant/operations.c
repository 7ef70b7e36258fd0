/* Arguments for the operations on operands and for the FNUZ conversion. */
#include "fixture.h"

fm_operand operand_like(const fm_tensor *x, recipe how) {
  fm_tensor values = *x;
  fm_tensor scales = *x;
  const int last = x->ndim - 1;
  values.shape[last] /= how.values == FM_I32 ? 8 : how.values == FM_U8 ? 2 : 1;
  for (int d = last - 1; d <= last; d++) {
    const int64_t block = d == last ? how.block_k : how.block_rows;
    scales.shape[d] = block ? x->shape[d] / block + (x->shape[d] % block > 0) : 1;
  }
  return (fm_operand){.values = tensor_new(how.values, x->ndim, values.shape),
                      .scales = how.scales ? tensor_new(how.scales, x->ndim, scales.shape)
                                           : (fm_tensor){0},
                      .block_rows = how.block_rows,
                      .block_k = how.block_k};
}

fm_quantize_operand_args quantize_operand_args(const fm_tensor *x, recipe how) {
  return (fm_quantize_operand_args){.struct_size = sizeof(fm_quantize_operand_args),
                                    .x = *x,
                                    .out = operand_like(x, how),
                                    .power_of_two = how.power_of_two,
                                    .least_amax = how.least_amax};
}

fm_convert_fp8_args convert_fp8_args(const fm_tensor *x, const fm_tensor *scales) {
  static const fm_dtype counterparts[] = {[FM_E4M3] = FM_E4M3_FNUZ,
                                          [FM_E5M2] = FM_E5M2_FNUZ,
                                          [FM_E4M3_FNUZ] = FM_E4M3,
                                          [FM_E5M2_FNUZ] = FM_E5M2};
  return (fm_convert_fp8_args){.struct_size = sizeof(fm_convert_fp8_args),
                               .x = *x,
                               .out = tensor_new(counterparts[x->dtype], x->ndim, x->shape),
                               .scales = *scales,
                               .out_scales = tensor_copy(scales)};
}

void fill_random_bytes(const fm_tensor *tensor) {
  const size_t count = byte_count(tensor);
  for (size_t i = 0; i < count; i++)
    ((uint8_t *)tensor->data)[i] = (uint8_t)random_bits();
}

/* Its blocks are large enough to need a workspace. */
static void *quantize_operand_example(void) {
  const fm_tensor x = TENSOR(FM_BF16, 2, 130, 512);
  fill_normal(&x);
  const fm_quantize_operand_args args =
      quantize_operand_args(&x, (recipe){.values = FM_E4M3, .scales = FM_F32});
  return scope_copy(&args, sizeof args);
}

static void *dequantize_example(void) {
  const fm_tensor out = TENSOR(FM_BF16, 3, 5, 128);
  const fm_dequantize_args args = {
      sizeof args, operand_like(&out, (recipe){FM_E4M3, FM_F32, 2, .block_k = 32}), .out = out};
  fill_random_bytes(&args.x.values);
  fill_normal(&args.x.scales);
  return scope_copy(&args, sizeof args);
}

static void *convert_fp8_example(void) {
  const fm_tensor x = TENSOR(FM_E4M3, 3, 5, 128);
  const fm_tensor scales = TENSOR(FM_F32, 5, 4);
  fill_random_bytes(&x);
  fill_normal(&scales);
  const fm_convert_fp8_args args = convert_fp8_args(&x, &scales);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_quantize_operand)
const operation quantize_operand_op = {
    ENTRY_POINTS(fm_quantize_operand),
    .example = quantize_operand_example,
    .fields = {FIELD(fm_quantize_operand_args, x, DENSE_ROWS),
               FIELD(fm_quantize_operand_args, out.values, OUTPUT | DENSE_ROWS),
               FIELD(fm_quantize_operand_args, out.scales, OUTPUT)},
};

WRAP_ENTRY_POINTS(fm_dequantize)
const operation dequantize_op = {
    ENTRY_POINTS(fm_dequantize),
    .first_args_size = offsetof(fm_dequantize_args, x_global_scale),
    .example = dequantize_example,
    .fields = {FIELD(fm_dequantize_args, x.values, DENSE_ROWS),
               FIELD(fm_dequantize_args, x.scales, OPTIONAL),
               FIELD(fm_dequantize_args, out, OUTPUT | DENSE_ROWS)},
};

WRAP_ENTRY_POINTS(fm_convert_fp8)
const operation convert_fp8_op = {
    ENTRY_POINTS(fm_convert_fp8),
    .example = convert_fp8_example,
    .fields = {FIELD(fm_convert_fp8_args, x, DENSE_ROWS),
               FIELD(fm_convert_fp8_args, out, OUTPUT | DENSE_ROWS),
               FIELD(fm_convert_fp8_args, scales, 0),
               FIELD(fm_convert_fp8_args, out_scales, OUTPUT)},
};
