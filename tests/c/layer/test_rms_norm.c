/* fm_rms_norm. */
#include "fixture.h"

#include "core/examples.h"
#include "tensor/basic/fixture.h"

static void check_norm(const fm_rms_norm_args *args, layout arrangement) {
  const int64_t dim = args->x.shape[args->x.ndim - 1], count = element_count(&args->x);
  const fm_tensor sum = tensor_copy(&args->x);
  for (int64_t i = 0; is_present(&args->residual) && i < count; i++)
    set(&sum, i, (float)(get(&args->x, i) + get(&args->residual, i)));
  const double *s = as_doubles(&sum);
  double *expected = as_doubles(&sum);
  for (int64_t first = 0; first < count; first += dim) {
    const double squares = dot(s + first, s + first, dim);
    const double root = sqrt(squares / (double)dim + (args->epsilon ? args->epsilon : 1e-6));
    for (int64_t d = 0; d < dim; d++)
      expected[first + d] =
          squares < 0x1p128 ? s[first + d] / root * get_or(&args->weight, d, 1) : NAN;
  }
  FOR_EACH_BACKEND(count)
    if (run(&rms_norm_op, args, arrangement)) {
      expect_close_elements("out", &args->out, expected, rounding_error(args->x.dtype) + 2e-6);
      if (is_present(&args->residual))
        expect_same_values("residual_out", &args->residual_out, &sum);
    }
}

TEST(rms_norm_of_rows_of_every_length, QUICK) {
  const int64_t dims[] = {1, 7, 8, 128, 509, 512, 520, 1024, 1536, 2056, 5120, 8192, 8200, 16395};
  for (int i = 0; i < COUNT(dims) * 2; i++) {
    const int64_t shape[] = {dims[i / 2] > 2000 ? 2 : 7, dims[i / 2]};
    fm_rms_norm_args args = rms_norm_args(layer_dtypes[i % 4], 2, shape);
    if (i % 3 == 0)
      args.residual = args.residual_out = (fm_tensor){0};
    if (i % 5 == 0)
      args.weight = i % 2 ? (fm_tensor){0} : tensor_as(&args.weight, FM_F32);
    args.epsilon = i % 7 ? 0 : 0.25;
    describe_case("%s, D = %" PRId64, fm_dtype_name(args.x.dtype), shape[1]);
    check_norm(&args, DENSE);
  }
}

TEST(rms_norm_in_every_layout, QUICK) {
  const int64_t shape[] = {2, 3, 5, 40};
  for (int ndim = 1; ndim <= 4; ndim++)
    for (layout arrangement = DENSE; arrangement <= REVERSED; arrangement++) {
      describe_case("%d dimensions, %s", ndim, layout_name(arrangement));
      const fm_rms_norm_args args = rms_norm_args(FM_BF16, ndim, shape + 4 - ndim);
      check_norm(&args, arrangement);
    }
  describe_case("no rows");
  const fm_rms_norm_args none = rms_norm_args(FM_BF16, 3, (int64_t[]){2, 0, 8});
  check_norm(&none, DENSE);
}

/* A sum that overflows must not give zeros, and a bad row must leave its neighbours alone. */
static fm_rms_norm_args extreme_rows(fm_dtype dtype, int64_t dim) {
  const fm_rms_norm_args args = rms_norm_args(dtype, 2, (int64_t[]){7, dim});
  set_row(&args.x, 0, 0);
  set_row(&args.residual, 0, 0);
  set(&args.x, 2 * dim - 1, NAN);
  set(&args.x, 3 * dim, -INFINITY);
  set_row(&args.x, 5, 1e20);
  return args;
}

TEST(rms_norm_of_extreme_rows, QUICK) {
  for (int i = 1; i < COUNT(layer_dtypes); i++) {
    const fm_rms_norm_args args = extreme_rows(layer_dtypes[i], 72);
    describe_case("%s", fm_dtype_name(args.x.dtype));
    check_norm(&args, DENSE);
  }
}

TEST(rms_norm_of_the_longest_row, 0) {
  fm_rms_norm_args args = rms_norm_args(FM_F32, 1, (int64_t[]){1 << 18});
  args.residual = args.residual_out = args.weight = (fm_tensor){0};
  fill_uniform(&args.x, 1, 1.01);
  check_norm(&args, DENSE);
}

TEST(rms_norm_quantizes_its_rounded_result, QUICK) {
  const int64_t dims[] = {24, 128, 200, 203, 1160, 1163, 8456};
  for (int i = 0; i < COUNT(dims) * 2; i++) {
    const fm_rms_norm_args plain = extreme_rows(layer_dtypes[i % 4], dims[i / 2]);
    set(&plain.weight, 3, INFINITY);
    fm_rms_norm_args args = plain;
    args.block_size = 32 << i % 3;
    args.power_of_two = i % 5 == 1;
    quantize_output(&args.out, &args.scales, i % 5 ? FM_F32 : FM_U8, args.block_size);
    describe_case("%s, D = %" PRId64, fm_dtype_name(args.x.dtype), dims[i / 2]);
    FOR_EACH_BACKEND(element_count(&args.x))
      if (run_once(&rms_norm_op, &plain, (call_options){0}) &&
          run_once(&rms_norm_op, &args, (call_options){.layout = i % 5}))
        expect_quantized(&plain.out, &args.out, &args.scales, args.block_size, args.power_of_two);
  }
}

TEST(rms_norm_gives_the_same_bits_alone_and_in_place, QUICK) {
  const int64_t dims[] = {264, 264, 8456, 2051, 2568};
  for (int i = 0; i < COUNT(dims); i++) {
    fm_rms_norm_args args = rms_norm_args(layer_dtypes[i % 4], 2, (int64_t[]){6, dims[i]});
    describe_case("%s, D = %" PRId64, fm_dtype_name(args.x.dtype), dims[i]);
    FOR_EACH_BACKEND(element_count(&args.x))
      if (run_once(&rms_norm_op, &args, (call_options){0})) {
        expect_same_alone(&rms_norm_op, &args, 6, 5);
        expect_same_in_place(&rms_norm_op, &args, PADDED,
                             (const char *[]){"x", "out", "residual", "residual_out", NULL});
        expect_same_in_place(&rms_norm_op, &args, DENSE,
                             (const char *[]){"x", "residual_out", "residual", "out", NULL});
      }
  }
}

/* A GPU has other kernels for more rows than it has SMs. */
TEST(rms_norm_of_many_long_rows, 0) {
  for (int i = 0; i < 2; i++) {
    fm_rms_norm_args plain = rms_norm_args(FM_BF16, 2, (int64_t[]){300, 2312});
    if (i)
      plain.residual = plain.residual_out = (fm_tensor){0};
    fm_rms_norm_args args = plain;
    quantize_output(&args.out, &args.scales, FM_F32, 128);
    FOR_EACH_BACKEND(10 * element_count(&args.x))
      if (run_once(&rms_norm_op, &plain, (call_options){0}) &&
          run_once(&rms_norm_op, &args, (call_options){0})) {
        expect_same_alone(&rms_norm_op, &plain, 300, 299);
        expect_quantized(&plain.out, &args.out, &args.scales, 128, false);
      }
  }
}

static void check_limits(const operation *op, const void *args) {
  typedef fm_rms_norm_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  const type *placed = prepared->args;
  EXPECT_REFUSAL_WITH(type, x.ndim, 5, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[0], 1 << 29, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[2], 0, FM_INVALID_ARGUMENT, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[2], (1 << 18) + 1, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, residual.dtype, FM_F16, FM_INVALID_ARGUMENT, "residual");
  EXPECT_REFUSAL_WITH(type, out.dtype, FM_BF16, FM_INVALID_ARGUMENT, "scales");
  EXPECT_REFUSAL_WITH(type, out.data, placed->x.data, FM_INVALID_ARGUMENT, "overlaps");
  EXPECT_REFUSAL_WITH(type, epsilon, -1e-6, FM_INVALID_ARGUMENT, "epsilon");
  EXPECT_REFUSAL_WITH(type, epsilon, NAN, FM_INVALID_ARGUMENT, "epsilon");
  EXPECT_REFUSAL_WITH(type, block_size, 96, FM_UNSUPPORTED, "block_size");
  EXPECT_REFUSAL_WITH(type, block_size, 64, FM_INVALID_ARGUMENT, "scales");
  fm_tensor transposed = placed->x;
  transposed.strides[0] = placed->x.shape[2];
  transposed.strides[1] = placed->x.shape[2] * placed->x.shape[0];
  transposed.strides[2] = 1;
  EXPECT_REFUSAL_WITH(type, residual_out, transposed, FM_INVALID_ARGUMENT, "overlaps");
}

TEST(refuses_rms_norm_past_its_limits, 0) { check_example(&rms_norm_op, check_limits); }
