/* Quantizing an operand and dequantizing one, from the header's formulas. */
#include "fixture.h"

#include "harness/minifloat.h"

enum { WORTH_THREADS = 1 << 18 };

static bool is_nibbles(fm_dtype values) { return values == FM_U8 || values == FM_I32; }

double value_of_code(fm_dtype values, uint32_t code) {
  static const double e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (values == FM_U8)
    return code & 8 ? -e2m1[code & 7] : e2m1[code];
  return values == FM_I32 ? code - 8.0 : minifloat_decode(values, code);
}

static uint32_t nearest_code(fm_dtype values, double x) {
  if (values == FM_I32)
    return (uint32_t)clamp(llrint(x), -8, 7) + 8;
  if (values != FM_U8)
    return minifloat_encode(values, isinf(x) ? NAN : x);
  uint32_t code = 0;
  for (; code < 7; code++) {
    const double halfway = (value_of_code(values, code) + value_of_code(values, code + 1)) / 2;
    if (fabs(x) < halfway || (fabs(x) == halfway && code % 2 == 0))
      break;
  }
  return code | (signbit(x) ? 8 : 0);
}

/* Which scale goes with element `index` of `wide`, a tensor of the operand's elements. */
static int64_t scale_index(const fm_operand *x, const fm_tensor *wide, int64_t index) {
  const int64_t *shape = wide->shape + wide->ndim - 2;
  const int64_t *blocks = x->scales.shape + wide->ndim - 2;
  const int64_t row = index / shape[1];
  const int64_t down = x->block_rows ? row % shape[0] / x->block_rows : 0;
  return (row / shape[0] * blocks[0] + down) * blocks[1] +
         (x->block_k ? index % shape[1] / x->block_k : 0);
}

static float scale_at(const fm_operand *x, int64_t index) {
  const double stored = get(&x->scales, index);
  if (x->scales.dtype != FM_U8)
    return (float)stored;
  return stored == 255 ? NAN : ldexpf(1, (int)stored - 127);
}

static void set_with_one_nan(const fm_tensor *tensor, int64_t index, float value) {
  set(tensor, index, value);
  if (tensor->dtype == FM_F32 && isnan(value))
    ((uint32_t *)tensor->data)[index] = 0x7fffffff;
}

/* `largest` is NaN for a block that its format cannot hold. */
static void set_scale(const fm_tensor *scales, int64_t index, recipe how, float largest) {
  static const float tops[] = {[FM_E4M3] = 448, [FM_E5M2] = 57344, [FM_U8] = 6, [FM_I32] = 7.5f};
  const float least = how.least_amax ? (float)how.least_amax : 1e-4f;
  double scale = (largest < least ? least : largest) * (1 / tops[how.values]);
  if (how.scales == FM_U8) {
    set(scales, index, isnan(scale) ? 255 : ceil(log2(scale)) + 127);
    return;
  }
  if (how.power_of_two)
    scale = exp2(ceil(log2(scale)));
  if (how.scales != FM_F32) {
    const uint32_t code = minifloat_encode(how.scales, scale);
    scale = minifloat_decode(how.scales, code + (minifloat_decode(how.scales, code) < scale));
  }
  set_with_one_nan(scales, index, isinf(scale) ? NAN : (float)scale);
}

static void quantize(const fm_tensor *x, recipe how, const fm_operand *out) {
  const scope begun = scope_begin();
  const int64_t count = element_count(x);
  const int64_t blocks = element_count(&out->scales);
  const double *elements = as_doubles(x);
  float *largest = scope_alloc((size_t)blocks * sizeof *largest);
  for (int64_t i = 0; i < count; i++) {
    float *of_block = &largest[scale_index(out, x, i)];
    if (isfinite(elements[i]) && fabs(elements[i]) > *of_block)
      *of_block = (float)fabs(elements[i]);
    else if (!isfinite(elements[i]) && is_nibbles(how.values))
      *of_block = NAN;
  }
  for (int64_t block = 0; block < blocks; block++)
    set_scale(&out->scales, block, how, largest[block]);

  const int per_byte = is_nibbles(how.values) ? 2 : 1;
#pragma omp parallel for if (count > WORTH_THREADS)
  for (int64_t byte = 0; byte < count / per_byte; byte++) {
    const float scale = scale_at(out, scale_index(out, x, byte * per_byte));
    uint32_t codes = 0;
    for (int i = 0; i < per_byte; i++) {
      const float value = isnan(scale) ? 0 : (float)elements[byte * per_byte + i] * (1 / scale);
      codes |= nearest_code(how.values, value) << 4 * i;
    }
    ((uint8_t *)out->values.data)[byte] = (uint8_t)codes;
  }
  scope_end(begun);
}

static void dequantize(const fm_operand *x, const fm_tensor *out) {
  const fm_dtype format = x->values.dtype;
  const uint8_t *bytes = x->values.data;
  const int64_t count = element_count(out);
#pragma omp parallel for if (count > WORTH_THREADS)
  for (int64_t i = 0; i < count; i++) {
    const double value = is_nibbles(format) ? value_of_code(format, bytes[i / 2] >> i % 2 * 4 & 15)
                                            : get(&x->values, i);
    const float scale = is_present(&x->scales) ? scale_at(x, scale_index(x, out, i)) : 1;
    set_with_one_nan(out, i, (float)value * scale);
  }
}

static void compare(const operation *op, const void *args, const void *expected,
                    const fm_tensor *wide, const fm_operand *narrow, layout arrangement) {
  describe_case("%s ndim=%d R=%" PRId64 " K=%" PRId64 ", %s under %s in blocks of %" PRId64
                " x %" PRId64 ", %s",
                fm_dtype_name(wide->dtype), wide->ndim, wide->shape[wide->ndim - 2],
                wide->shape[wide->ndim - 1], fm_dtype_name(narrow->values.dtype),
                fm_dtype_name(narrow->scales.dtype), narrow->block_rows, narrow->block_k,
                layout_name(arrangement));
  FOR_EACH_BACKEND(element_count(wide))
    if (run_once(op, args, (call_options){.layout = arrangement, .shifted = random_bits() % 2}))
      expect_same_outputs(op, args, expected, "against the formula");
}

fm_operand check_quantize_operand(const fm_tensor *x, recipe how, layout arrangement) {
  const fm_quantize_operand_args expected = quantize_operand_args(x, how);
  quantize(x, how, &expected.out);
  const fm_quantize_operand_args args = quantize_operand_args(x, how);
  compare(&quantize_operand_op, &args, &expected, x, &args.out, arrangement);
  return expected.out;
}

fm_tensor check_dequantize(const fm_operand *x, fm_dtype dtype, layout arrangement) {
  fm_tensor like = x->values;
  like.shape[like.ndim - 1] *= is_nibbles(like.dtype) ? 2 * (int64_t)fm_dtype_size(like.dtype) : 1;
  const fm_dequantize_args args = {
      .struct_size = sizeof args, .x = *x, .out = tensor_new(dtype, like.ndim, like.shape)};
  const fm_dequantize_args *expected = with_own_outputs(&dequantize_op, &args);
  dequantize(x, &expected->out);
  compare(&dequantize_op, &args, expected, &args.out, x, arrangement);
  return expected->out;
}
