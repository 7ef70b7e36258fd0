/* fm_rope. */
#include "fixture.h"

#include "core/examples.h"

static fm_tensor rotated(const fm_rope_args *args) {
  const fm_tensor out = tensor_copy(&args->x);
  const int64_t dim = out.shape[out.ndim - 1], pairs = args->cos.shape[1];
  const int64_t heads = out.ndim == 3 ? out.shape[1] : 1;
  const bool adjacent = args->flags & FM_ROPE_INTERLEAVED;
  for (int64_t vector = 0; vector < out.shape[0] * heads; vector++) {
    const int64_t t = vector / heads, position = (int64_t)get_or(&args->positions, t, (double)t);
    if (position < 0 || position >= args->cos.shape[0]) {
      set_row(&out, t, position < 0 ? 0 : NAN);
      continue;
    }
    const int64_t start = vector * dim + (args->flags & FM_ROPE_TRAILING ? dim - 2 * pairs : 0);
    for (int64_t i = 0; i < pairs; i++) {
      const int64_t first = start + (adjacent ? 2 * i : i), second = first + (adjacent ? 1 : pairs);
      const float a = (float)get(&out, first), b = (float)get(&out, second);
      const float cosine = (float)get(&args->cos, position * pairs + i);
      const float given = (float)get(&args->sin, position * pairs + i);
      const float sine = args->flags & FM_ROPE_INVERSE ? -given : given;
      set(&out, first, fmaf(a, cosine, -(b * sine)));
      set(&out, second, fmaf(b, cosine, a * sine));
    }
  }
  return out;
}

static void check_rope(const fm_rope_args *args, layout arrangement) {
  const fm_tensor expected = rotated(args);
  FOR_EACH_BACKEND(element_count(&expected))
    if (run(&rope_op, args, arrangement)) {
      expect_same_values("out", &args->out, &expected);
      expect_same_in_place(&rope_op, args, arrangement, (const char *[]){"x", "out", NULL});
    }
}

TEST(rope_in_every_pairing_and_place, QUICK) {
  const int64_t shapes[][3] = {{5, 512, 64}, {1, 576, 64}, {3, 48, 48},     {2, 64, 24},
                               {3, 27, 10},  {7, 2, 2},    {1, 1024, 1024}, {2, 136, 80}};
  for (int i = 0; i < COUNT(shapes); i++)
    for (uint32_t flags = 0; flags < 8; flags++) {
      const fm_dtype dtype = flags < 4 ? FM_BF16 : layer_dtypes[(i + flags) % 4];
      const int64_t *shape = shapes[i];
      fm_rope_args args = rope_args(dtype, shape[1] < 100 ? 9 : 4, shape[0], shape[1], shape[2]);
      args.flags = flags ^ (i % 2 ? FM_ROPE_INVERSE : 0);
      args.cos = tensor_as(&args.cos, layer_dtypes[(i + flags / 2) % 4]);
      args.sin = tensor_as(&args.sin, args.cos.dtype);
      describe_case("%s, D = %" PRId64 ", flags %d", fm_dtype_name(dtype), shape[1], args.flags);
      check_rope(&args, DENSE);
    }
}

TEST(rope_in_every_layout, QUICK) {
  for (layout arrangement = DENSE; arrangement <= REVERSED; arrangement++) {
    describe_case("%s", layout_name(arrangement));
    fm_rope_args args = rope_args(FM_BF16, 9, 6, 40, 16);
    args.flags = FM_ROPE_TRAILING;
    check_rope(&args, arrangement);
    args.positions = (fm_tensor){0};
    args.x = TENSOR(FM_BF16, 20, 40);
    args.out = tensor_copy(&args.x);
    fill_normal(&args.x);
    check_rope(&args, arrangement);
  }
  describe_case("several tasks and CTAs");
  const fm_rope_args many = rope_args(FM_BF16, 150, 5, 64, 64);
  check_rope(&many, DENSE);
}

TEST(rope_quantizes_its_rounded_result, QUICK) {
  const int64_t dims[] = {64, 200, 203, 512, 576};
  for (int i = 0; i < COUNT(dims) * 3; i++) {
    fm_rope_args args = rope_args(layer_dtypes[i % 4], 5, 5, dims[i / 3], 64);
    args.flags = i % 8;
    set(&args.x, 0, INFINITY);
    const fm_tensor plain = rotated(&args);
    args.block_size = 32 << i % 3;
    args.power_of_two = i % 5 == 1;
    quantize_output(&args.out, &args.scales, i % 5 ? FM_F32 : FM_U8, args.block_size);
    describe_case("%s, D = %" PRId64, fm_dtype_name(args.x.dtype), dims[i / 3]);
    FOR_EACH_BACKEND(element_count(&plain))
      if (run_once(&rope_op, &args, (call_options){.layout = i % 5}))
        expect_quantized(&plain, &args.out, &args.scales, args.block_size, args.power_of_two);
  }
}

TEST(rope_normalizes_before_it_rounds, QUICK) {
  const int64_t shapes[][4] = {{3, 5, 512, 64}, {2, 3, 1024, 64}, {4, 3, 27, 10},
                               {3, 2, 136, 80}, {3, 9, 64, 64},   {40, 70, 512, 64}};
  for (int i = 0; i < 2 * COUNT(shapes) - 1; i++) {
    const int64_t *shape = shapes[i / 2], dim = shape[2];
    fm_rope_args args =
        rope_args(i % 2 ? layer_dtypes[i / 2 % 4] : FM_BF16, shape[0], shape[1], dim, shape[3]);
    args.flags = FM_ROPE_NORMALIZE | (i * 3 + 1) % 8;
    args.epsilon = 0.25;
    fm_rope_args wide = args;
    wide.x = tensor_as(&args.x, FM_F32);
    for (int64_t first = 0; first < element_count(&wide.x); first += dim) {
      double squares = 0;
      for (int64_t at = first; at < first + dim; at++)
        squares += get(&wide.x, at) * get(&wide.x, at);
      for (int64_t at = first; at < first + dim; at++)
        set(&wide.x, at, get(&wide.x, at) / sqrt(squares / (double)dim + args.epsilon));
    }
    const fm_tensor expected = rotated(&wide);
    const double unit = args.x.dtype == FM_BF16 ? 0x1p-8 : args.x.dtype == FM_F16 ? 0x1p-11 : 0;
    describe_case("%s, D = %" PRId64, fm_dtype_name(args.x.dtype), dim);
    FOR_EACH_BACKEND(element_count(&expected))
      if (run(&rope_op, &args, DENSE)) {
        for (int64_t at = 0; at < element_count(&expected); at++) {
          const double want = get(&expected, at), got = get(&args.out, at);
          EXPECT(isnan(want) ? isnan(got) : fabs(got - want) <= unit * fabs(want) + 1e-5);
        }
        expect_same_in_place(&rope_op, &args, DENSE, (const char *[]){"x", "out", NULL});
      }
  }
}

static void check_limits(const operation *op, const void *args) {
  typedef fm_rope_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, x.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[1], 4097, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[2], 1025, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[2], 30, FM_INVALID_ARGUMENT, "cos");
  EXPECT_REFUSAL_WITH(type, flags, 16, FM_UNSUPPORTED, "flags");
  type *placed = prepared->args;
  placed->positions = (fm_tensor){0};
  placed->sin.shape[0] = 4;
  EXPECT_REFUSAL_WITH(type, cos.shape[0], 4, FM_INVALID_ARGUMENT, "positions");
}

TEST(refuses_rope_past_its_limits, 0) { check_example(&rope_op, check_limits); }
