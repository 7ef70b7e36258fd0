/* fm_mhc_pre, fm_mhc_mix and fm_mhc_project. */
#include "fixture.h"

#include "core/examples.h"

/* Of a GPU's two bf16 for each element, with room for the gates' scales. */
#define TOLERANCE 4e-5

static fm_tensor mixed(const fm_mhc_mix_args *args) {
  const fm_tensor out = tensor_copy(&args->out);
  const int64_t sources = args->streams.shape[1], dim = args->streams.shape[2];
  const int64_t targets = element_count(&out) / max(out.shape[0] * dim, 1);
  for (int64_t at = 0; at < element_count(&out); at++) {
    const int64_t d = at % dim, j = at / dim % targets, t = at / dim / targets;
    float sum =
        (float)get_or(&args->post, t * targets + j, 0) * (float)get_or(&args->x, t * dim + d, 0);
    for (int64_t i = t * sources; i < (t + 1) * sources; i++)
      sum = fmaf((float)get(&args->comb, i * targets + j), (float)get(&args->streams, i * dim + d),
                 sum);
    set(&out, at, sum);
  }
  return out;
}

TEST(mhc_mix_of_every_shape, QUICK) {
  const int64_t dims[] = {1, 8, 75, 1048};
  for (int i = 0; i < 32; i++) {
    const int64_t sources = 1 + i % 4, targets = 1 + i / 4 % 4, dim = dims[(i + i / 4) % 4];
    fm_mhc_mix_args args = mhc_mix_args(i < 16 ? FM_BF16 : layer_dtypes[i / 2 % 4], i == 15 ? 0 : 9,
                                        sources, targets, dim);
    if (i % 3 == 0)
      args.x = args.post = (fm_tensor){0};
    describe_case("%s, S = %" PRId64 ", J = %" PRId64 ", D = %" PRId64,
                  fm_dtype_name(args.out.dtype), sources, targets, dim);
    const fm_tensor expected = mixed(&args);
    FOR_EACH_BACKEND(element_count(&expected))
      if (run_once(&mhc_mix_op, &args, (call_options){.layout = i % 5})) {
        expect_same_values("out", &args.out, &expected);
        if (sources == targets && expected.shape[0])
          expect_same_in_place(&mhc_mix_op, &args, DENSE, (const char *[]){"streams", "out", NULL});
      }
  }
}

/* A GPU has kernels of its own for four streams of bf16, by the number of tokens. */
TEST(mhc_mix_of_the_models_streams, QUICK) {
  const int64_t tokens[] = {1, 5, 140};
  for (int i = 0; i < 2 * COUNT(tokens); i++) {
    fm_mhc_mix_args args = mhc_mix_args(FM_BF16, tokens[i / 2], 4, i % 2 ? 1 : 4, 1032);
    if (i % 2)
      args.x = args.post = (fm_tensor){0};
    describe_case("T = %" PRId64 ", J = %" PRId64, tokens[i / 2], args.out.shape[1]);
    const fm_tensor expected = mixed(&args);
    FOR_EACH_BACKEND(element_count(&expected))
      if (run_once(&mhc_mix_op, &args, (call_options){0})) {
        expect_same_values("out", &args.out, &expected);
        if (i == 2)
          expect_same_in_place(&mhc_mix_op, &args, DENSE, (const char *[]){"streams", "out", NULL});
      }
  }
}

static void divide_by_sums(double *comb, int64_t s, bool of_columns, double epsilon) {
  double sums[4] = {0};
  for (int64_t i = 0; i < s * s; i++)
    sums[of_columns ? i % s : i / s] += comb[i];
  for (int64_t i = 0; i < s * s; i++)
    comb[i] /= sums[of_columns ? i % s : i / s] + epsilon;
}

typedef struct gates {
  double *pre, *post, *comb;
} gates;

static gates true_gates(const fm_mhc_pre_args *args) {
  const int64_t tokens = args->streams.shape[0], s = args->streams.shape[1], k = args->fn.shape[1];
  const double *streams = as_doubles(&args->streams), *fn = as_doubles(&args->fn);
  const double epsilon = args->epsilon ? args->epsilon : 1e-6;
  const size_t bytes = (size_t)(tokens * s) * sizeof(double);
  const gates all = {scope_alloc(bytes), scope_alloc(bytes), scope_alloc(bytes * (size_t)s)};
  for (int64_t t = 0; t < tokens; t++) {
    const double *x = streams + t * k, squares = dot(x, x, k);
    const double norm =
        sqrt(squares / (double)k + (args->norm_epsilon ? args->norm_epsilon : 1e-6));
    double *comb = all.comb + t * s * s;
    for (int64_t n = 0; n < args->fn.shape[0]; n++) {
      const double m = squares < 0x1p128 ? dot(x, fn + n * k, k) / norm : NAN;
      const double power = exp(m * get(&args->scale, min(n / s, 2)) + get(&args->base, n));
      if (n < s)
        all.pre[t * s + n] = power / (1 + power) + epsilon;
      else if (n < 2 * s)
        all.post[t * s + n - s] = 2 * power / (1 + power);
      else
        comb[n - 2 * s] = power;
    }
    divide_by_sums(comb, s, false, 0);
    for (int64_t i = 0; i < s * s; i++)
      comb[i] += epsilon;
    for (int64_t step = 1; step < 2 * (args->iterations ? args->iterations : 20); step++)
      divide_by_sums(comb, s, step % 2, epsilon);
  }
  return all;
}

static void check_pre(const fm_mhc_pre_args *args, layout arrangement) {
  const gates expected = true_gates(args);
  FOR_EACH_BACKEND(args->streams.shape[0] * element_count(&args->fn))
    if (run(&mhc_pre_op, args, arrangement)) {
      expect_close_elements("pre", &args->pre, expected.pre, TOLERANCE);
      expect_close_elements("post", &args->post, expected.post, TOLERANCE);
      expect_close_elements("comb", &args->comb, expected.comb, TOLERANCE);
      const fm_tensor out = mixed(&(fm_mhc_mix_args){
          .streams = args->streams,
          .comb = is_present(&args->previous_pre) ? args->previous_pre : args->pre,
          .out = args->out});
      expect_same_values("out", &args->out, &out);
    }
}

TEST(mhc_pre_of_every_shape, QUICK) {
  const int64_t shapes[][3] = {{1, 4, 1088}, {19, 4, 72}, {131, 4, 16}, {5, 4, 67}, {5, 3, 136},
                               {6, 2, 200},  {3, 1, 328}, {2, 4, 1},    {0, 4, 8}};
  for (int i = 0; i < COUNT(shapes) * 3; i++) {
    const int64_t *shape = shapes[i / 3];
    const fm_dtype dtype = i % 3 < 2 ? FM_BF16 : i % 2 ? FM_F16 : FM_F32;
    fm_mhc_pre_args args = mhc_pre_args(dtype, shape[0], shape[1], shape[2]);
    if (i % 2)
      args.previous_pre = (fm_tensor){0};
    if (i % 4 == 1) {
      args.iterations = 1 + i % 3;
      args.epsilon = 0.01;
      args.norm_epsilon = 0.5;
      args.scale = tensor_as(&args.scale, FM_BF16);
      args.base = tensor_as(&args.base, FM_F16);
    }
    describe_case("%s [%" PRId64 ", %" PRId64 ", %" PRId64 "], case %d", fm_dtype_name(dtype),
                  shape[0], shape[1], shape[2], i);
    check_pre(&args, i % 3 ? i % 5 : DENSE);
  }
}

TEST(mhc_pre_of_a_head, QUICK) {
  fm_mhc_pre_args args = mhc_pre_args(FM_BF16, 5, 4, 72);
  args.previous_pre = args.post = args.comb = (fm_tensor){0};
  args.fn.shape[0] = args.base.shape[0] = 4;
  args.scale.shape[0] = 1;
  check_pre(&args, DENSE);
}

TEST(mhc_pre_of_extreme_tokens, QUICK) {
  fm_mhc_pre_args args = mhc_pre_args(FM_BF16, 7, 4, 72);
  set_row(&args.streams, 0, 0);
  set(&args.streams, 2 * 4 * 72 - 1, NAN);
  set(&args.streams, 3 * 4 * 72, INFINITY);
  set_row(&args.streams, 5, 1e20);
  check_pre(&args, DENSE);
  describe_case("logits whose exponentials overflow fp32");
  for (int64_t n = 0; n < args.base.shape[0]; n++)
    set(&args.base, n, n % 5 == 3 ? 200 : -200);
  check_pre(&args, DENSE);
}

/* With two SMs a GPU gives each CTA a group of parts, but only in the batch. */
TEST(mhc_pre_gives_a_token_the_same_bits_alone, 0) {
  const fm_mhc_pre_args args = mhc_pre_args(FM_BF16, 133, 4, 584);
  const gates expected = true_gates(&args);
  FOR_EACH_BACKEND(133 * element_count(&args.fn)) {
    call *prepared = call_prepare(&mhc_pre_op, &args, (call_options){0});
    if (!prepared)
      continue;
    prepared->context.max_sms = 2;
    EXPECT_OK(call_launch(prepared));
    call_collect(prepared, &args);
    expect_close_elements("comb", &args.comb, expected.comb, TOLERANCE);
    expect_same_alone(&mhc_pre_op, &args, 133, 46);
    expect_same_alone(&mhc_pre_op, &args, 133, 132);
  }
}

static void check_project(const fm_mhc_project_args *args, layout arrangement) {
  const int64_t tokens = args->x.shape[0], k = args->x.shape[1], n = args->fn.shape[0];
  const double *x = as_doubles(&args->x), *fn = as_doubles(&args->fn);
  const truth products = truth_for(&args->out);
  double *squares = as_doubles(&args->squares);
  for (int64_t t = 0; t < tokens; t++) {
    squares[t] = dot(x + t * k, x + t * k, k);
    products.typical[t] = sqrt(squares[t]);
    for (int64_t column = 0; column < n; column++)
      products.values[t * n + column] = dot(x + t * k, fn + column * k, k);
  }
  FOR_EACH_BACKEND(tokens * n * k)
    if (run(&mhc_project_op, args, arrangement)) {
      expect_close_rows("out", &args->out, products, TOLERANCE / 2);
      expect_close_elements("squares", &args->squares, squares, 2e-6);
    }
}

TEST(mhc_project_of_every_shape, QUICK) {
  const int64_t shapes[][3] = {{1, 32, 2312}, {35, 24, 264}, {130, 1, 8}, {3, 17, 61}};
  for (int i = 0; i < COUNT(shapes) * 4; i++) {
    const int64_t *shape = shapes[i / 4];
    const fm_mhc_project_args args =
        mhc_project_args(layer_dtypes[i % 4], shape[0], shape[1], shape[2]);
    describe_case("%s, N = %" PRId64, fm_dtype_name(args.x.dtype), shape[1]);
    check_project(&args, i % 4 ? i % 5 : DENSE);
  }
}

TEST(mhc_project_keeps_a_long_sum_accurate, 0) {
  const fm_mhc_project_args args = mhc_project_args(FM_BF16, 1, 2, 1 << 15);
  fill_uniform(&args.x, 1, 2);
  fill_uniform(&args.fn, 1, 2);
  check_project(&args, DENSE);
}

static void check_pre_limits(const operation *op, const void *args) {
  typedef fm_mhc_pre_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, streams.shape[1], 5, FM_UNSUPPORTED, "streams");
  EXPECT_REFUSAL_WITH(type, streams.shape[2], (1 << 18) + 1, FM_UNSUPPORTED, "streams");
  EXPECT_REFUSAL_WITH(type, fn.dtype, FM_BF16, FM_INVALID_ARGUMENT, "fn");
  EXPECT_REFUSAL_WITH(type, fn.shape[1], 72, FM_INVALID_ARGUMENT, "fn");
  EXPECT_REFUSAL_WITH(type, epsilon, -1, FM_INVALID_ARGUMENT, "epsilon");
  EXPECT_REFUSAL_WITH(type, norm_epsilon, NAN, FM_INVALID_ARGUMENT, "norm_epsilon");
  EXPECT_REFUSAL_WITH(type, iterations, -1, FM_INVALID_ARGUMENT, "iterations");
  EXPECT_REFUSAL_WITH(type, iterations, 1001, FM_UNSUPPORTED, "iterations");
}

static void check_mix_limits(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(fm_mhc_mix_args, comb.shape[2], 5, FM_UNSUPPORTED, "comb");
  EXPECT_REFUSAL_WITH(fm_mhc_mix_args, x.dtype, FM_F16, FM_INVALID_ARGUMENT, "x");
}

static void check_project_limits(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(fm_mhc_project_args, fn.shape[0], 33, FM_UNSUPPORTED, "fn");
  EXPECT_REFUSAL_WITH(fm_mhc_project_args, x.shape[1], (1 << 20) + 1, FM_UNSUPPORTED, "x");
}

TEST(refuses_mhc_past_its_limits, 0) {
  check_example(&mhc_pre_op, check_pre_limits);
  check_example(&mhc_mix_op, check_mix_limits);
  check_example(&mhc_project_op, check_project_limits);
}
