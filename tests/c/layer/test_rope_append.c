/* fm_rope_and_append, against the calls that it stands for. */
#include "fixture.h"

#include "core/examples.h"

static fm_rope_args rope_of(const fm_rope_and_append_args *args, const fm_tensor *x,
                            bool normalize) {
  return (fm_rope_args){.struct_size = sizeof(fm_rope_args),
                        .x = *x,
                        .cos = args->cos,
                        .sin = args->sin,
                        .positions = args->positions,
                        .out = tensor_copy(x),
                        .flags = FM_ROPE_INTERLEAVED | FM_ROPE_TRAILING |
                                 (normalize ? FM_ROPE_NORMALIZE : 0),
                        .epsilon = args->epsilon};
}

static void check_against_parts(const fm_rope_and_append_args *args, layout arrangement) {
  const fm_rope_args queries = rope_of(args, &args->q, args->normalize);
  const fm_rope_args rows = rope_of(args, &args->kv, false);
  const fm_kv_append_args append = {.struct_size = sizeof append,
                                    .x = rows.out,
                                    .slots = args->slots,
                                    .cache = tensor_copy(&args->cache),
                                    .format = args->format,
                                    .scale = args->scale};
  describe_case("%s to %s, D = %" PRId64 ", %s", fm_dtype_name(args->q.dtype),
                encoding_name(&args->cache, args->format), args->kv.shape[1],
                layout_name(arrangement));
  FOR_EACH_BACKEND(element_count(&args->q))
    if (run(&rope_append_op, args, arrangement) && run(&rope_op, &queries, DENSE) &&
        run(&rope_op, &rows, DENSE) && run(&e4m3_append_op, &append, DENSE)) {
      expect_same_values("out", &args->out, &queries.out);
      expect_same_values("cache", &args->cache, &append.cache);
      expect_same_in_place(&rope_append_op, args, DENSE, (const char *[]){"q", "out", NULL});
    }
}

TEST(rope_append_to_every_format, QUICK) {
  for (int i = 0; i < KV_FORMATS; i++) {
    fm_rope_and_append_args args =
        rope_append_args(kv_formats[i], layer_dtypes[i % 4], 9, 3, i < 2 ? 2 : 64);
    args.kv_weight = (fm_tensor){0};
    args.normalize = i % 3;
    check_against_parts(&args, i % 2 ? (layout)(i % 5) : DENSE);
  }
}

TEST(rope_append_of_any_size, 0) {
  const int shapes[][4] = {
      {0, 2, 64, 16}, {5, 1, 2, 2}, {70, 1, 26, 10}, {3, 2, 1024, 1024}, {40, 70, 512, 64}};
  for (int i = 0; i < COUNT(shapes); i++) {
    const int *shape = shapes[i];
    fm_rope_and_append_args args =
        rope_append_args((kv_shape){ROWS_BF16, shape[2], 3}, FM_BF16, shape[0], shape[1], shape[3]);
    args.kv_weight = (fm_tensor){0};
    args.normalize = i % 2 == 0;
    if (i == 2)
      args.positions = (fm_tensor){0};
    check_against_parts(&args, DENSE);
  }
}

TEST(rope_append_normalizes_kv_before_it_rounds, QUICK) {
  const int dims[] = {512, 26, 1024, 200};
  for (int i = 0; i < COUNT(dims); i++) {
    const int64_t dim = dims[i], tokens = 9;
    fm_rope_and_append_args args =
        rope_append_args((kv_shape){ROWS_BF16, dims[i], 0}, layer_dtypes[i], tokens, 1, 16);
    args.epsilon = 0.25;
    const fm_tensor normalized = tensor_as(&args.kv, FM_F32);
    for (int64_t first = 0; first < tokens * dim; first += dim) {
      double squares = 0;
      for (int64_t d = 0; d < dim; d++)
        squares += get(&args.kv, first + d) * get(&args.kv, first + d);
      for (int64_t d = 0; d < dim; d++)
        set(&normalized, first + d,
            get(&args.kv, first + d) * get(&args.kv_weight, d) /
                sqrt(squares / (double)dim + args.epsilon));
    }
    const fm_rope_args rows = rope_of(&args, &normalized, false);
    describe_case("%s, D = %" PRId64, fm_dtype_name(args.q.dtype), dim);
    FOR_EACH_BACKEND(element_count(&args.q))
      if (run(&rope_append_op, &args, (layout)i) && run(&rope_op, &rows, DENSE))
        for (int64_t at = 0; at < tokens * dim; at++) {
          const int64_t slot = (int64_t)get(&args.slots, at / dim);
          const double want = get(&rows.out, at),
                       got = slot < 0 ? want : get(&args.cache, slot * dim + at % dim);
          EXPECT(isnan(want) ? isnan(got) : fabs(got - want) <= 0x1.2p-8 * fabs(want) + 1e-5);
        }
  }
}

static void check_limits(const operation *op, const void *args) {
  typedef fm_rope_and_append_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  const type *placed = prepared->args;
  EXPECT_REFUSAL_WITH(type, q.shape[1], 0, FM_INVALID_ARGUMENT, "q");
  EXPECT_REFUSAL_WITH(type, kv.shape[1], 70, FM_INVALID_ARGUMENT, "kv");
  EXPECT_REFUSAL_WITH(type, kv.dtype, FM_F16, FM_INVALID_ARGUMENT, "kv");
  EXPECT_REFUSAL_WITH(type, out.dtype, FM_E4M3, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, kv.data, placed->out.data, FM_INVALID_ARGUMENT, "overlaps");
  EXPECT_REFUSAL_WITH(type, epsilon, -1, FM_INVALID_ARGUMENT, "epsilon");
  ((type *)prepared->args)->out.shape[2] = 71;
  EXPECT_REFUSAL_WITH(type, q.shape[2], 71, FM_INVALID_ARGUMENT, "even");
}

TEST(refuses_rope_append_past_its_limits, 0) { check_example(&rope_append_op, check_limits); }
