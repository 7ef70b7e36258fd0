#include "fixture.h"

#include "harness/minifloat.h"

#include <string.h>

static const fm_dtype fp8_types[] = {FM_E4M3, FM_E5M2, FM_E4M3_FNUZ, FM_E5M2_FNUZ};
static const fm_dtype scale_types[] = {FM_F32, FM_BF16, FM_F16, FM_U8};
static const fm_tensor no_scales = {0};

static void expect_scales(const fm_convert_fp8_args *args, double factor) {
  const fm_tensor expected = tensor_copy(&args->scales);
  for (int64_t i = 0; i < element_count(&expected); i++) {
    const double scale = get(&args->scales, i);
    if (expected.dtype == FM_U8) {
      const double exponent = scale + log2(factor);
      set(&expected, i, scale == 255 || exponent < 0 ? 255 : exponent);
      continue;
    }
    set(&expected, i, scale * factor);
    if (get(&expected, i) != scale * factor)
      set(&expected, i, NAN);
  }
  expect_same_values("out_scales", &args->out_scales, &expected);
}

static void check_convert(const fm_tensor *x, const fm_tensor *scales, bool saturate,
                          layout arrangement) {
  fm_convert_fp8_args args = convert_fp8_args(x, scales);
  args.saturate = saturate;
  const fm_tensor expected = tensor_copy(&args.out);
  const bool to_fnuz = x->dtype == FM_E4M3 || x->dtype == FM_E5M2;
  const double factor = is_present(scales) && to_fnuz ? 2 : 1;
  const double largest = minifloat_decode(expected.dtype, minifloat_encode(expected.dtype, 1e9));
  for (int64_t i = 0; i < element_count(x); i++) {
    const double value = get(x, i) / factor;
    set(&expected, i, isinf(value) || (fabs(value) > largest && !saturate) ? NAN : value);
  }
  describe_case("%s ndim=%d under %s, saturate=%d, %s", fm_dtype_name(x->dtype), x->ndim,
                fm_dtype_name(scales->dtype), saturate, layout_name(arrangement));
  FOR_EACH_BACKEND(element_count(x))
    if (run(&convert_fp8_op, &args, arrangement)) {
      expect_same_bits("out", &args.out, &expected);
      if (is_present(scales))
        expect_scales(&args, factor);
    }
}

static fm_tensor every_code(fm_dtype dtype) {
  const fm_tensor x = TENSOR(dtype, 256);
  for (int code = 0; code < 256; code++)
    ((uint8_t *)x.data)[code] = (uint8_t)code;
  return x;
}

TEST(convert_fp8_of_every_code, QUICK) {
  const fm_tensor scales = every_code(FM_U8);
  for (int i = 0; i < 4 * COUNT(fp8_types); i++) {
    const fm_tensor x = every_code(fp8_types[i / 4]);
    check_convert(&x, i & 1 ? &scales : &no_scales, i & 2, DENSE);
  }
}

/* Every 16-bit code, which as the upper half of an f32 reaches both ends of its range too. */
TEST(convert_fp8_scales_of_every_exponent, 0) {
  for (int i = 0; i < 6; i++) {
    const fm_tensor x = TENSOR(i % 2 ? FM_E4M3 : FM_E4M3_FNUZ, 0);
    const fm_tensor scales = TENSOR(scale_types[i / 2], 65536);
    fill_random_bytes(&scales);
    const int64_t halves = (int64_t)fm_dtype_size(scales.dtype) / 2;
    for (int64_t code = 0; code < 65536; code++)
      memcpy((char *)scales.data + 2 * (halves * code + halves - 1), &code, 2);
    check_convert(&x, &scales, false, DENSE);
  }
}

TEST(convert_fp8_in_every_shape_and_layout, 0) {
  const int64_t shapes[][4] = {{70001, 1, 2, 1}, {3, 129, 2, 48}, {2, 3, 5, 77}, {2, 0, 5, 0}};
  for (int i = 0; i < 40; i++) {
    const int64_t *shape = shapes[i < 4 ? 0 : 1 + i % 3];
    const fm_tensor x = tensor_new(fp8_types[i / 4 % 4], 1 + i % 4, shape);
    const fm_tensor scales = tensor_new(scale_types[i % 4], i / 8, shapes[2]);
    fill_random_bytes(&x);
    fill_random_bytes(&scales);
    check_convert(&x, i % 7 ? &scales : &no_scales, i % 2,
                  scales.ndim ? (layout)(i % (REVERSED + 1)) : DENSE);
  }
}
