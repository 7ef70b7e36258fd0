/* NVFP4 in the product, in packing and in dequantization. */
#include "fixture.h"

#include "core/examples.h"

/* Absent, then one for all, for each matrix if there are several, and for each row. */
static fm_tensor global_scale_for(const fm_operand *x, int kind) {
  const int dims = min(kind - 1, x->values.ndim - 1);
  if (kind == 0 || x->scales.dtype != FM_E4M3)
    return (fm_tensor){0};
  const fm_tensor scale = dims ? tensor_new(FM_F32, dims, x->values.shape) : TENSOR(FM_BF16, 1);
  for (int64_t i = 0; i < element_count(&scale); i++)
    set(&scale, i, ldexp(1, (int)random_between(-2, 2)));
  return scale;
}

static void check_case(gemm_case c, int global_kind, gemm_options options) {
  const scope begun = scope_begin();
  c.out = FM_F32;
  options.exact = c.exact;
  fm_gemm_args args = gemm_inputs(c);
  args.a_global_scale = global_scale_for(&args.a, global_kind);
  args.b_global_scale = global_scale_for(&args.b, global_kind);
  check_gemm(&args, options);
  scope_end(begun);
}

TEST(nvfp4_under_each_kind_of_activations, QUICK) {
  const operand_kind kinds[] = {UNSCALED(FM_BF16), UNSCALED(FM_F16), FP8_ACTIVATIONS, NVFP4, MXFP4};
  for (int i = 0; i < COUNT(kinds); i++)
    for (int m = 3; m <= 13; m += 10)
      check_case((gemm_case){kinds[i], NVFP4, m, 70, 304, .exact = true}, (i + m) % 4,
                 (gemm_options){.tiled = i % 2});
  check_case((gemm_case){NVFP4, FP8_WEIGHTS, 40, 9, 256, .exact = true}, 2, (gemm_options){0});
}

TEST(nvfp4_at_any_depth_in_every_layout, 0) {
  const int depths[] = {0, 2, 16, 18, 48, 62, 256, 270, 1040, 4400};
  for (int i = 0; i < COUNT(depths); i++)
    for (int m = 1; m <= 10; m += 9)
      for (int tiled = 0; tiled <= 1; tiled++)
        check_case((gemm_case){i % 3 ? UNSCALED(FM_BF16) : NVFP4, NVFP4, m,
                               depths[i] > 1000 ? 5 : 131, depths[i], .exact = i % 2},
                   (i + tiled) % 3,
                   (gemm_options){.call = {.layout = (layout)((i + m) % (REVERSED + 1)),
                                           .only = tiled ? "a.values" : NULL},
                                  .tiled = tiled});
}

TEST(nvfp4_in_groups, 0) {
  for (grouping by = BY_IDS; by <= BY_COUNTS; by++)
    for (int kind = 0; kind < 4; kind++)
      check_case((gemm_case){kind == 3 ? NVFP4 : UNSCALED(FM_BF16), NVFP4, 20, 70, 96,
                             .bias = FM_F32, .by = by, .groups = 3, .random_groups = true,
                             .exact = true},
                 kind, (gemm_options){.tiled = (by + kind) % 2});
}

/* Row n has the scale with code n, among them 0, the subnormal and negative ones, and NaN. */
static fm_operand under_every_scale(void) {
  const fm_operand x = random_operand(NVFP4, -1, 256, 16, true);
  for (int code = 0; code < 256; code++)
    ((uint8_t *)x.scales.data)[code] = (uint8_t)code;
  return x;
}

TEST(nvfp4_values_are_exact_under_every_scale, 0) {
  for (int m = 1; m <= 9; m += 8) {
    fm_gemm_args args = gemm_inputs((gemm_case){UNSCALED(m > 1 ? FM_BF16 : FM_F16), NVFP4, m, 256,
                                                16, .out = FM_F32, .exact = true});
    args.b = under_every_scale();
    check_gemm(&args, (gemm_options){.exact = true});
  }
}

WRAP_ENTRY_POINTS(fm_dequantize)
static const operation dequantize_nvfp4_op = {
    ENTRY_POINTS(fm_dequantize),
    .fields = {FIELD(fm_dequantize_args, x.values, DENSE_ROWS),
               FIELD(fm_dequantize_args, x.scales, 0),
               FIELD(fm_dequantize_args, x_global_scale, DENSE_ROWS),
               FIELD(fm_dequantize_args, out, OUTPUT | DENSE_ROWS)},
};

TEST(nvfp4_dequantizes_with_one_product_in_fp32, QUICK) {
  const fm_dtype dtypes[] = {FM_F32, FM_BF16, FM_F16};
  for (int i = 0; i < 8; i++) {
    fm_dequantize_args args = {
        sizeof args, .x = i ? random_operand(NVFP4, i % 2 ? 3 : -1, 6, i < 5 ? 80 : 38, false)
                            : under_every_scale()};
    fm_tensor like = args.x.values;
    like.shape[like.ndim - 1] *= 2;
    args.out = tensor_new(dtypes[i % 3], like.ndim, like.shape);
    args.x_global_scale = global_scale_for(&args.x, i % 4);
    fill_uniform(&args.x_global_scale, 0.1, 9);
    const double *elements = elements_of(&args.x, &args.x_global_scale, NULL);
    const fm_tensor expected = tensor_copy(&args.out);
    for (int64_t j = 0; j < element_count(&expected); j++)
      set(&expected, j, (float)elements[j]);
    describe_case("case %d", i);
    FOR_EACH_BACKEND(0)
      if (run(&dequantize_nvfp4_op, &args, (layout)(i % (REVERSED + 1))))
        expect_same_values("out", &args.out, &expected);
  }
}

TEST(nvfp4_packs_as_the_header_says, 0) {
  fm_gemm_pack_args args = {sizeof args, .weights = random_operand(NVFP4, 2, 70, 300, false)};
  args.packed = tiled_copy(&args.weights);
  const fm_gemm_pack_args *expected = with_own_outputs(&gemm_pack_op, &args);
  FOR_EACH_BACKEND(0)
    if (run(&gemm_pack_op, &args, DENSE))
      expect_same_outputs(&gemm_pack_op, &args, expected, "against the header");
}

TEST(nvfp4_refuses_what_its_header_rules_out, CPU_ONLY) {
  typedef fm_gemm_args type;
  type args = gemm_inputs((gemm_case){FP8_ACTIVATIONS, NVFP4, 4, 6, 64, .by = BY_IDS, .groups = 3,
                                      .random_groups = true});
  args.b_global_scale = global_scale_for(&args.b, 3);
  FOR_EACH_BACKEND(0) {
    const call *prepared = prepare_example(&gemm_op, &args, (call_options){.layout = PADDED});
    EXPECT_REFUSAL_WITH(type, b.block_k, 32, FM_INVALID_ARGUMENT, "b.scales");
    EXPECT_REFUSAL_WITH(type, b.block_rows, 2, FM_INVALID_ARGUMENT, "b.scales");
    EXPECT_REFUSAL_WITH(type, b.scales.dtype, FM_U8, FM_INVALID_ARGUMENT, "b.block_k");
    EXPECT_REFUSAL_WITH(type, b_global_scale.shape[0], 2, FM_INVALID_ARGUMENT, "b_global_scale");
    EXPECT_REFUSAL_WITH(type, b_global_scale.shape[1], 3, FM_INVALID_ARGUMENT, "b_global_scale");
    EXPECT_REFUSAL_WITH(type, b_global_scale.strides[1], -1, FM_INVALID_ARGUMENT, "b_global_scale");
    EXPECT_REFUSAL_WITH(type, b_global_scale.dtype, FM_I32, FM_INVALID_ARGUMENT, "b_global_scale");
    EXPECT_REFUSAL_WITH(type, a_global_scale, ((type *)prepared->args)->b_global_scale,
                        FM_INVALID_ARGUMENT, "a_global_scale");
  }
}
