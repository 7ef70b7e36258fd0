#include "fixture.h"

#include "core/examples.h"

static void softmax_of(const fm_softmax_args *args, int64_t row, double *x) {
  const int64_t width = args->x.shape[1];
  const int64_t length = clamp((int64_t)get_or(&args->lengths, row, (double)width), 0, width);
  double largest = -INFINITY, total = 0;
  bool spoiled = false;
  for (int64_t i = 0; i < length; i++) {
    spoiled |= isnan(x[i]) || x[i] == INFINITY;
    largest = fmax(largest, x[i]);
  }
  for (int64_t i = 0; i < length; i++)
    total += exp(x[i] - largest);
  const double shift = log(total);
  for (int64_t i = 0; i < width; i++) {
    if (i < length && spoiled)
      x[i] = NAN;
    else
      x[i] = i < length && x[i] > -INFINITY ? x[i] - largest - shift : -INFINITY;
    if (!args->log)
      x[i] = exp(x[i]);
  }
}

/* Each element by itself, so that a small probability cannot hide behind a large one. */
static void expect_softmax(const fm_softmax_args *args, const double *expected) {
  const double tolerance = rounding_error(args->out.dtype) + 3e-6;
  if (args->log) {
    expect_close_elements("out", &args->out, expected, tolerance);
    return;
  }
  const double underflow = args->out.dtype == FM_F16 ? 0x1p-25 : 0x1p-100;
  for (int64_t i = 0; i < element_count(&args->out); i++) {
    const double got = get(&args->out, i);
    const double allowed = expected[i] ? tolerance * expected[i] + underflow : 0;
    if (isnan(expected[i]) ? !isnan(got) : !(fabs(got - expected[i]) <= allowed)) {
      fail("out[%" PRId64 "][%" PRId64 "]: got %.9g, expected %.9g", i / args->x.shape[1],
           i % args->x.shape[1], got, expected[i]);
      return;
    }
  }
}

static void check_softmax(const fm_softmax_args *args, layout arrangement) {
  const scope begun = scope_begin();
  const int64_t rows = args->x.shape[0], width = args->x.shape[1];
  double *expected = as_doubles(&args->x);
  for (int64_t row = 0; row < rows; row++)
    softmax_of(args, row, expected + row * width);
  describe_case("%s to %s R=%" PRId64 " N=%" PRId64 " lengths=%d log=%d %s",
                fm_dtype_name(args->x.dtype), fm_dtype_name(args->out.dtype), rows, width,
                is_present(&args->lengths), (int)args->log, layout_name(arrangement));
  FOR_EACH_BACKEND(rows * width * 20)
    if (run_once(&softmax_op, args, (call_options){.layout = arrangement, .shifted = true}))
      expect_softmax(args, expected);
  scope_end(begun);
}

/* Consecutive variants go through the dtypes, both forms, and lengths. */
static void check_shape(int variant, int64_t rows, int64_t width, layout arrangement) {
  fm_softmax_args args = softmax_args(dtype_pairs[variant % ALL_PAIRS], rows, width);
  args.log = variant % 2;
  if (variant % 3 == 2)
    add_softmax_lengths(&args);
  check_softmax(&args, arrangement);
}

TEST(softmax_of_short_medium_and_long_rows, QUICK) {
  check_shape(2, 37, 50, DENSE);
  check_shape(1, 2, 2100, DENSE);
  check_shape(0, 1, 33000, DENSE);
}

TEST(softmax_at_any_width, 0) {
  const int widths[] = {1,    2,    3,    5,    16,   17,   32,    33,    257,   513,
                        1024, 1025, 4095, 4096, 4097, 9000, 32768, 32769, 50257, 65536};
  for (int i = 0; i < COUNT(widths); i++)
    for (int variant = 2 * i; variant < 2 * i + 2; variant++)
      check_shape(variant, widths[i] < 1000 ? 131 : 2, widths[i], i % 3 ? DENSE : PADDED);
  check_shape(0, 0, 8, DENSE);
  check_shape(2, 3, 0, DENSE);
}

TEST(softmax_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    for (int i = 0; i < ALL_PAIRS; i++)
      check_shape(3 * i + 2, 9, 203, arrangement);
}

/* A GPU's blocks take several chunks each, and the maximum keeps rising. */
TEST(softmax_of_millions_of_rising_logits, 0) {
  const int64_t width = (1 << 21) + 20001;
  const fm_softmax_args args = softmax_args(dtype_pairs[0], 1, width);
  for (int64_t i = 0; i < width; i++)
    set(&args.x, i, 12.0 * (double)i / (double)width);
  check_softmax(&args, DENSE);
}

/* Each row has one value throughout, then another near its end, then padding. */
TEST(softmax_of_masked_extreme_and_spoiled_rows, 0) {
  const double huge = 0x1.fffffep127;
  const double rows[][2] = {
      {-INFINITY, -INFINITY}, {-INFINITY, 3}, {-INFINITY, -huge}, {2, -INFINITY}, {-huge, -huge},
      {huge, huge},           {0, huge},      {-1e4, 1e4},        {1, NAN},       {-INFINITY, NAN},
      {1, INFINITY},          {NAN, NAN}};
  const int64_t widths[] = {11, 1500, 33001};
  for (int i = 0; i < 2 * COUNT(widths); i++) {
    const int64_t width = widths[i / 2];
    fm_softmax_args args = softmax_args(dtype_pairs[0], COUNT(rows), width);
    args.log = i % 2;
    args.lengths = TENSOR(FM_I32, COUNT(rows));
    fill(&args.lengths, (double)width - 2);
    for (int row = 0; row < COUNT(rows); row++) {
      set_row(&args.x, row, rows[row][0]);
      set(&args.x, row * width + width - 3, rows[row][1]);
    }
    check_softmax(&args, DENSE);
  }
}

TEST(softmax_gives_a_row_the_same_bits_in_any_call, 0) {
  const int64_t widths[] = {100, 3000, 70000}, last = 4;
  for (int i = 0; i < COUNT(widths); i++) {
    const fm_softmax_args batch = softmax_args(dtype_pairs[3], last + 1, widths[i]);
    fm_softmax_args alone = softmax_args(dtype_pairs[3], 1, widths[i]);
    alone.x = tensor_take_rows(&batch.x, &last, 1);
    describe_case("N=%" PRId64, widths[i]);
    FOR_EACH_BACKEND(0)
      if (run_once(&softmax_op, &batch, (call_options){.threads = 1}) &&
          run_once(&softmax_op, &alone, (call_options){.layout = UNALIGNED, .threads = 3})) {
        const fm_tensor in_batch = tensor_take_rows(&batch.out, &last, 1);
        expect_same_bits("out", &alone.out, &in_batch);
      }
  }
}

static void check_limits(const operation *op, const void *args) {
  typedef fm_softmax_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, x.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[1], (1 << 30) + 1, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.dtype, FM_E4M3, FM_INVALID_ARGUMENT, "x");
  EXPECT_REFUSAL_WITH(type, out.dtype, FM_F16, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, out.shape[1], 8, FM_INVALID_ARGUMENT, "out");
}

TEST(softmax_refuses_calls_past_its_limits, 0) { check_example(&softmax_op, check_limits); }
