/* Asymmetric int4 in the product and in dequantization. */
#include "fixture.h"

#include "core/examples.h"

static fm_tensor zero_points_for(const fm_operand *x) {
  fm_tensor like = x->scales;
  like.shape[like.ndim - 2] = (like.shape[like.ndim - 2] + 7) / 8;
  const fm_tensor zero_points = tensor_new(FM_I32, like.ndim, like.shape);
  for (size_t i = 0; i < byte_count(&zero_points); i++)
    ((uint8_t *)zero_points.data)[i] = (uint8_t)random_between(0, 255);
  return zero_points;
}

static void check_case(gemm_case c, layout arrangement, bool tiled) {
  const scope begun = scope_begin();
  c.out = FM_F32;
  fm_gemm_args args = gemm_inputs(c);
  args.b_zero_points = zero_points_for(&args.b);
  const call_options how = {.layout = arrangement, .only = tiled ? "b_zero_points" : NULL};
  check_gemm(&args, (gemm_options){.call = how, .tiled = tiled, .exact = c.exact});
  scope_end(begun);
}

TEST(zero_points_under_each_kind_of_activations, QUICK) {
  const operand_kind kinds[] = {UNSCALED(FM_BF16), UNSCALED(FM_F16), FP8_ACTIVATIONS, NVFP4};
  for (int i = 0; i < COUNT(kinds); i++)
    for (int m = 3; m <= 13; m += 10)
      check_case((gemm_case){kinds[i], INT4_WEIGHTS, m, 70, 304, .exact = true}, DENSE, i % 2);
}

TEST(zero_points_in_any_blocks_and_layout, 0) {
  const int depths[] = {0, 8, 40, 96, 264, 1040, 4400}, blocks[] = {32, 96, 0, 128, 512};
  for (int i = 0; i < 4 * COUNT(depths); i++) {
    const operand_kind b = {FM_I32, FM_F32, 1, blocks[i % COUNT(blocks)]};
    const int k = depths[i / 4];
    check_case(
        (gemm_case){UNSCALED(FM_BF16), b, i % 2 ? 10 : 1, k > 1000 ? 11 : 131, k, .exact = false},
        (layout)(i % 7 % (REVERSED + 1)), i / 2 % 2);
  }
}

TEST(zero_points_in_groups, 0) {
  for (grouping by = BY_IDS; by <= BY_COUNTS; by++)
    check_case((gemm_case){UNSCALED(FM_BF16), INT4_WEIGHTS, 20, 70, 256, .by = by, .groups = 3,
                           .random_groups = true, .exact = true},
               TRANSPOSED, by % 2);
}

WRAP_ENTRY_POINTS(fm_dequantize)
static const operation dequantize_int4_op = {
    ENTRY_POINTS(fm_dequantize),
    .fields = {FIELD(fm_dequantize_args, x.values, DENSE_ROWS | ONLY_I32),
               FIELD(fm_dequantize_args, x.scales, 0),
               FIELD(fm_dequantize_args, x_zero_points, ONLY_I32),
               FIELD(fm_dequantize_args, out, OUTPUT | DENSE_ROWS)},
};

TEST(zero_points_dequantize_with_one_rounding, QUICK) {
  const fm_dtype dtypes[] = {FM_F32, FM_BF16, FM_F16};
  for (int i = 0; i < 6; i++) {
    fm_dequantize_args args = {sizeof args,
                               .x = random_operand(INT4_WEIGHTS, i % 2 ? 3 : -1, 13, 264, false)};
    fm_tensor like = args.x.values;
    like.shape[like.ndim - 1] *= 8;
    args.out = tensor_new(dtypes[i % 3], like.ndim, like.shape);
    args.x_zero_points = zero_points_for(&args.x);
    const double *elements = elements_of(&args.x, &args.x_global_scale, &args.x_zero_points);
    const fm_tensor expected = tensor_copy(&args.out);
    for (int64_t j = 0; j < element_count(&expected); j++)
      set(&expected, j, elements[j]);
    describe_case("case %d", i);
    FOR_EACH_BACKEND(0)
      if (run(&dequantize_int4_op, &args, (layout)(i % (REVERSED + 1))))
        expect_same_values("out", &args.out, &expected);
  }
}

TEST(zero_points_are_refused_unless_they_fit, CPU_ONLY) {
  typedef fm_gemm_args type;
  type args = gemm_inputs((gemm_case){UNSCALED(FM_BF16), INT4_WEIGHTS, 4, 20, 256, .out = FM_BF16});
  args.b_zero_points = zero_points_for(&args.b);
  FOR_EACH_BACKEND(0) {
    const call *prepared = prepare_example(&gemm_op, &args, (call_options){.layout = PADDED});
    EXPECT_REFUSAL_WITH(type, b_zero_points.shape[0], 2, FM_INVALID_ARGUMENT, "b_zero_points");
    EXPECT_REFUSAL_WITH(type, b_zero_points.shape[1], 1, FM_INVALID_ARGUMENT, "b_zero_points");
    EXPECT_REFUSAL_WITH(type, b_zero_points.dtype, FM_F32, FM_INVALID_ARGUMENT, "b_zero_points");
  }
}
