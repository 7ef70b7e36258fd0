#include "layer/vectors.h"

#include <inttypes.h>

fm_status fm_check_vectors(fm_checker *checker, fm_tensor_rule rule, fm_vector_dims *dims,
                           fm_dim *last) {
  rule.flags |= dims->flags;
  for (int d = 0; d <= dims->count; d++)
    rule.dims[d] = d < dims->count ? &dims->leading[d] : last;
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  rule.view->stride[3] = rule.view->stride[dims->count];
  for (int d = dims->count; d < 3; d++) {
    rule.view->stride[d] = 0;
    dims->leading[d].size = 1;
  }
  return FM_OK;
}

fm_status fm_check_output(fm_checker *checker, fm_output_args args, fm_dtype unquantized,
                          fm_vector_dims *dims, fm_layer_output *output) {
  *output = (fm_layer_output){.power_of_two = args.power_of_two || args.scales->dtype == FM_U8};
  const uint32_t types = FM_TYPE(unquantized) | FM_TYPE(FM_E4M3);
  const fm_tensor_rule out = {"out", args.out, &output->values, types, FM_OUTPUT | FM_DENSE_ROWS,
                              {0}};
  FM_TRY(fm_check_vectors(checker, out, dims, &dims->width));
  const int64_t block = args.block_size ? args.block_size : FM_LAYER_MAX_BLOCK;
  if (block != 32 && block != 64 && block != 128)
    return fm_fail(block < 0 ? FM_INVALID_ARGUMENT : FM_UNSUPPORTED,
                   "block_size: expected 32, 64 or 128, got %" PRId64, block);
  if (args.out->dtype != FM_E4M3)
    return fm_is_given(args.scales)
               ? fm_fail(FM_INVALID_ARGUMENT, "scales: expected none unless out is e4m3")
               : FM_OK;
  output->block_bits = __builtin_ctzll(block);
  fm_dim blocks = {
      .name = "blocks", .size = fm_ceil_div(dims->width.size, block), .source = "D and block_size"};
  const fm_tensor_rule scales = {
      "scales", args.scales, &output->scales, FM_TYPE(FM_F32) | FM_TYPE(FM_U8), FM_OUTPUT, {0}};
  return fm_check_vectors(checker, scales, dims, &blocks);
}

void fm_store_output(const fm_layer_output *output, fm_dtype dtype, fm_vector_index index,
                     int32_t first, int32_t count, const float *x) {
  void *values = fm_vector_at(&output->values, index);
  if (!output->block_bits) {
    for (int32_t i = 0; i < count; i++)
      fm_store_float(values, dtype, first + i, x[i]);
    return;
  }
  const int32_t block = 1 << output->block_bits;
  for (int32_t start = 0; start < count; start += block) {
    const int32_t end = (int32_t)fm_min(start + block, count);
    float amax = 0;
    for (int32_t i = start; i < end; i++)
      if (isfinite(fm_rounded_to(dtype, x[i])))
        amax = fmaxf(amax, fabsf(fm_rounded_to(dtype, x[i])));
    const float scale = fm_quantize_scale(amax, output->power_of_two);
    fm_store_block_scale(output, index, first + start, scale);
    for (int32_t i = start; i < end; i++)
      ((uint8_t *)values)[first + i] =
          fm_float_to_e4m3(fm_rounded_to(dtype, x[i]) * (1.0f / scale));
  }
}

bool fm_allow_in_place(fm_checker *checker, const char *name, const fm_view *input,
                       const fm_view *output) {
  if (!input->data || input->data != output->data || input->dtype != output->dtype ||
      memcmp(input->stride, output->stride, sizeof input->stride) != 0)
    return false;
  for (int i = 0; i < checker->count; i++)
    if (strcmp(checker->spans[i].name, name) == 0)
      checker->spans[i] = checker->spans[--checker->count];
  return true;
}

fm_status fm_check_both_or_neither(const char *name, const fm_tensor *tensor,
                                   const char *other_name, const fm_tensor *other) {
  if (fm_is_given(tensor) == fm_is_given(other))
    return FM_OK;
  return fm_fail(FM_INVALID_ARGUMENT, "%s, %s: expected both or neither, got only %s", name,
                 other_name, fm_is_given(tensor) ? name : other_name);
}
