#include "fixture.h"

#include "core/examples.h"

static fm_tensor exact_sum(const fm_add_args *args) {
  const fm_tensor sum = tensor_copy(&args->out);
  for (int64_t i = 0; i < element_count(&sum); i++)
    set(&sum, i, get(&args->a, i) + get(&args->b, i));
  return sum;
}

static void check_add(const fm_add_args *args, call_options options) {
  const fm_tensor expected = exact_sum(args);
  describe_case("%s, %" PRId64 " elements in %d dimensions, %s %s", fm_dtype_name(args->a.dtype),
                element_count(&args->a), args->a.ndim, options.only ? options.only : "all",
                layout_name(options.layout));
  FOR_EACH_BACKEND(0)
    if (run_once(&add_op, args, options))
      expect_same_values("out", &args->out, &expected);
}

TEST(add_flat_and_strided, QUICK) {
  const fm_add_args args = add_args(FM_BF16, 2, (int64_t[]){7, 301});
  check_add(&args, (call_options){0});
  check_add(&args, (call_options){.layout = TRANSPOSED, .only = "b"});
}

TEST(add_at_any_size, 0) {
  const int64_t shapes[][5] = {{1, 0},       {1, 1},          {1, 7},          {1, 70001},
                               {2, 0, 5},    {2, 9, 1},       {2, 1, 33},      {3, 3, 0, 2},
                               {3, 4, 1, 5}, {4, 1, 1, 1, 1}, {4, 2, 3, 5, 64}};
  for (int i = 0; i < COUNT(shapes); i++)
    for (int type = 0; type < SAME_PAIRS; type++) {
      const fm_add_args args = add_args(dtype_pairs[type].from, (int)shapes[i][0], shapes[i] + 1);
      check_add(&args, (call_options){.shifted = true});
    }
}

TEST(add_in_every_layout, 0) {
  const char *const tensors[] = {NULL, "a", "b", "out"};
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    for (int i = 0; i < COUNT(tensors); i++) {
      const fm_dtype dtype = dtype_pairs[(arrangement + i) % SAME_PAIRS].from;
      const fm_add_args args = add_args(dtype, 4, (int64_t[]){3, 2, 5, 19});
      check_add(&args, (call_options){.layout = arrangement, .only = tensors[i]});
    }
  const fm_add_args long_rows = add_args(FM_F32, 2, (int64_t[]){3, 30011});
  check_add(&long_rows, (call_options){.layout = REVERSED, .only = "a"});
}

/* b repeats along each subset of three dimensions. */
TEST(add_broadcasts_by_zero_strides, 0) {
  const int64_t shape[] = {3, 4, 37}, strides[] = {4 * 37, 37, 1};
  for (int repeated = 1; repeated < 8; repeated++) {
    const fm_add_args args = add_args(dtype_pairs[repeated % SAME_PAIRS].from, 3, shape);
    fm_add_args expanded = args;
    expanded.b = tensor_copy(&args.b);
    for (int64_t i = 0; i < element_count(&args.b); i++) {
      int64_t source = 0;
      for (int d = 0; d < 3; d++)
        source += repeated >> d & 1 ? 0 : i / strides[d] % shape[d] * strides[d];
      set(&expanded.b, i, get(&args.b, source));
    }
    const fm_tensor expected = exact_sum(&expanded);
    describe_case("dimensions %#x", repeated);
    FOR_EACH_BACKEND(0) {
      const call *prepared = call_prepare(&add_op, &args, (call_options){0});
      if (!prepared)
        continue;
      fm_tensor *b = &((fm_add_args *)prepared->args)->b;
      b->flags = FM_TENSOR_EXACT_STRIDES;
      for (int d = 0; d < 3; d++)
        b->strides[d] = repeated >> d & 1 ? 0 : strides[d];
      EXPECT_OK(call_launch(prepared));
      call_collect(prepared, &args);
      expect_same_bits("out", &args.out, &expected);
    }
  }
}

/* Every 16-bit code, or upper half of one, against a neighbour of either sign: ties, overflow,
 * cancellation, subnormals, infinities and NaN. */
TEST(add_rounds_as_ieee_does, 0) {
  for (int type = 0; type < SAME_PAIRS; type++) {
    const fm_add_args args = add_args(dtype_pairs[type].from, 1, (int64_t[]){1 << 16});
    const int64_t halves = (int64_t)fm_dtype_size(args.a.dtype) / 2;
    for (int64_t code = 0; code < 1 << 16; code++) {
      const int64_t other = code + random_between(-3, 3) * (1 << random_between(0, 10));
      ((uint16_t *)args.a.data)[(code + 1) * halves - 1] = (uint16_t)code;
      ((uint16_t *)args.b.data)[(code + 1) * halves - 1] =
          (uint16_t)(other ^ random_between(0, 1) << 15);
    }
    check_add(&args, (call_options){0});
  }
}

static void check_limits(const operation *op, const void *args) {
  typedef fm_add_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, a.ndim, 5, FM_UNSUPPORTED, "a");
  EXPECT_REFUSAL_WITH(type, a.ndim, 0, FM_INVALID_ARGUMENT, "a");
  EXPECT_REFUSAL_WITH(type, a.shape[0], INT64_MAX, FM_UNSUPPORTED, "a");
  EXPECT_REFUSAL_WITH(type, b.ndim, 2, FM_INVALID_ARGUMENT, "b");
  EXPECT_REFUSAL_WITH(type, b.shape[2], 1, FM_INVALID_ARGUMENT, "b");
  EXPECT_REFUSAL_WITH(type, b.dtype, FM_F16, FM_INVALID_ARGUMENT, "b");
  EXPECT_REFUSAL_WITH(type, out.dtype, FM_F32, FM_INVALID_ARGUMENT, "out");
}

TEST(add_refuses_calls_past_its_limits, 0) { check_example(&add_op, check_limits); }
