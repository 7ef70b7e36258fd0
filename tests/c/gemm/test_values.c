/* Extreme and invalid values, and what the bits of a result may depend on. */
#include "fixture.h"

#include <string.h>

static const gemm_options exactly = {.exact = true};

/* Row counts on both sides of where kernels change their method. */
static const int64_t row_counts[] = {1, 20, 140};

TEST(gemm_of_one_row_with_a_block_of_zeros, 0) {
  for (int i = 0; i < 4; i++) {
    const fm_dtype scales = i % 2 ? FM_U8 : FM_F32;
    const fm_gemm_args args = gemm_inputs((gemm_case){
        {FM_E4M3, scales, 1, 128}, {FM_E4M3, scales, 128, 128}, 1, 128, 256, .out = FM_BF16});
    if (i >= 2) {
      memset(args.a.values.data, 0, 128);
      set(&args.a.scales, 0, 0);
    }
    check_gemm(&args, (gemm_options){0});
  }
}

/* An identity picks out each code. NaN and the infinities have a row of their own. */
TEST(gemm_decodes_every_code, 0) {
  const fm_dtype formats[] = {FM_E4M3, FM_E5M2};
  for (int i = 0; i < 8; i++) {
    const bool in_b = i / 2 % 2;
    const int64_t picks = i / 4 ? 32 : 1;
    const operand_kind codes = UNSCALED(formats[i % 2]), ones = UNSCALED(FM_E4M3);
    const fm_gemm_args args =
        gemm_inputs(in_b ? (gemm_case){ones, codes, picks, 256, 32, .out = FM_F32}
                         : (gemm_case){codes, ones, 256, picks, 32, .out = FM_F32});
    const fm_tensor *coded = in_b ? &args.b.values : &args.a.values;
    const fm_tensor *picking = in_b ? &args.a.values : &args.b.values;
    fill(coded, 0);
    for (int code = 0; code < 256; code++)
      ((uint8_t *)coded->data)[code * 32 + code * 7 % 32] = (uint8_t)code;
    for (int64_t at = 0; at < picks * 32; at++)
      set(picking, at, picks == 1 || at % 33 == 0);
    check_gemm(&args, exactly);
  }
}

static void set_power(const fm_tensor *scales, int64_t index, int exponent) {
  set(scales, index, scales->dtype == FM_U8 ? exponent + 127 : ldexp(1, exponent));
}

/* Gives each 128 elements of K one exponent in a and the opposite in b. */
static void oppose_scales(const fm_operand *x, int sign) {
  const int exponents[] = {-127, 127, 0, -126, 100, -60};
  const int64_t blocks = x->scales.shape[1];
  for (int64_t i = 0; i < element_count(&x->scales); i++)
    set_power(&x->scales, i, sign * exponents[i % blocks * x->block_k / 128]);
}

TEST(gemm_keeps_every_exponent, 0) {
  const operand_kind pairs[][2] = {{{FM_E4M3, FM_U8, 1, 128}, {FM_E4M3, FM_U8, 128, 128}},
                                   {FP8_ACTIVATIONS, FP8_WEIGHTS},
                                   {FP8_ACTIVATIONS, MXFP4},
                                   {MXFP4, MXFP4},
                                   {{FM_BF16, FM_U8, 1, 128}, MXFP4},
                                   {{FM_E4M3, FM_U8, 1, 32}, {FM_E4M3, FM_U8, 32, 32}}};
  for (int i = 0; i < COUNT(pairs) * COUNT(row_counts); i++) {
    const operand_kind *pair = pairs[i / COUNT(row_counts)];
    const fm_gemm_args args = gemm_inputs(
        (gemm_case){pair[0], pair[1], row_counts[i % COUNT(row_counts)], 24, 768, .exact = true});
    oppose_scales(&args.a, 1);
    oppose_scales(&args.b, -1);
    for (int64_t k = 0; pair[0].values == FM_E4M3 && k < 768; k++)
      set(&args.a.values, k, get(&args.a.values, k) * 128);
    check_gemm(&args, exactly);
  }
}

/* Without scales, the values of a make up for those of b. */
TEST(gemm_keeps_every_exponent_under_bf16, 0) {
  const int exponents[] = {-127, 127, 126, 3, 4, -126};
  for (int i = 0; i < COUNT(row_counts); i++) {
    const fm_gemm_args args =
        gemm_inputs((gemm_case){UNSCALED(FM_BF16), MXFP4, row_counts[i], 24, 768, .exact = true});
    for (int64_t at = 0; at < element_count(&args.b.scales); at++)
      set_power(&args.b.scales, at, exponents[at % 24 / 4]);
    for (int64_t at = 0; at < element_count(&args.a.values); at++) {
      const int64_t block = at % 768 / 128;
      const double value = block == (at / 768 + 1) % 6 ? get(&args.a.values, at) : 0;
      set(&args.a.values, at, ldexp(value, -exponents[block] * 3 / 4));
    }
    check_gemm(&args, exactly);
  }
}

/* The blocks of a row of b lie up to 2^80 apart, and each row of a sees only one of them. */
TEST(gemm_keeps_small_blocks_beside_large_ones, 0) {
  for (int i = 0; i < 2 * COUNT(row_counts); i++) {
    const int64_t m = row_counts[i / 2];
    const fm_gemm_args args = gemm_inputs(
        (gemm_case){i % 2 ? UNSCALED(FM_BF16) : FP8_ACTIVATIONS, MXFP4, m, 72, 256, .exact = true});
    fill_integers(&args.b.scales, 127 - 40, 127 + 40);
    for (int64_t at = 0; at < m * 256; at++)
      if (at % 256 / 32 != (at / 256 + 5) % 8)
        set(&args.a.values, at, 0);
    check_gemm(&args, exactly);
  }
}

TEST(gemm_keeps_nan_to_its_rows_and_columns, 0) {
  const operand_kind pairs[][2] = {{FP8_ACTIVATIONS, FP8_WEIGHTS},
                                   {FP8_ACTIVATIONS, MXFP4},
                                   {FP8_ACTIVATIONS, {FM_E5M2, FM_U8, 1, 64}},
                                   {FP8_ACTIVATIONS, {FM_E4M3, FM_U8, 32, 32}},
                                   {UNSCALED(FM_BF16), MXFP4}};
  for (int i = 0; i < COUNT(pairs) * COUNT(row_counts); i++) {
    const operand_kind *pair = pairs[i / COUNT(row_counts)];
    const int64_t m = row_counts[i % COUNT(row_counts)] + 2;
    const fm_gemm_args args =
        gemm_inputs((gemm_case){pair[0], pair[1], m, 136, 256, .exact = true});
    const fm_tensor *scales = &args.b.scales;
    set(&args.a.values, 255, NAN);
    if (is_present(&args.a.scales))
      set(&args.a.scales, (m - 1) * 2, NAN);
    set(scales, element_count(scales) - 2, scales->dtype == FM_U8 ? 255 : NAN);
    if (args.b.values.dtype != FM_U8)
      set(&args.b.values, 3 * 256 + 129, NAN);
    check_gemm(&args, exactly);
  }
}

TEST(gemm_masks_wild_ids_counts_and_ends, 0) {
  const double tables[][4] = {[BY_IDS] = {INT32_MIN, 4, INT32_MAX, 1 << 16},
                              [BY_ENDS] = {INT32_MIN, 3, 10, INT32_MAX},
                              [BY_COUNTS] = {INT32_MAX, INT32_MIN, 10, -1}};
  for (grouping by = BY_IDS; by <= BY_COUNTS; by++) {
    const int64_t whole = by == BY_COUNTS ? 9 : 2;
    const fm_gemm_args args =
        gemm_inputs((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 9, 16, 128, .by = by, .groups = 4,
                                .sizes = {whole, whole, whole, whole + 1}, .exact = true});
    const fm_tensor *given[] = {NULL, &args.row_groups, &args.group_ends, &args.group_counts};
    for (int i = 0; i < 4; i++)
      set(given[by], i, tables[by][i]);
    check_gemm(&args, exactly);
  }
}

TEST(gemm_gives_no_rows_to_an_end_that_falls, 0) {
  for (int64_t m = 10; m <= 300; m += 290) {
    fm_gemm_args args = gemm_inputs(
        (gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, m, 16, 128, .by = BY_ENDS, .groups = 40});
    args.a = random_operand(FP8_ACTIVATIONS, -1, m, 128, true);
    args.b = random_operand(FP8_WEIGHTS, 40, 16, 128, true);
    for (int group = 0; group < 40; group++)
      set(&args.group_ends, group,
          (double)(group % 2 ? group % 3 : random_between(0, m * group / 40)));
    check_gemm(&args, exactly);
  }
}

/* A block's next tile often lies in an earlier window of 32 groups. */
TEST(gemm_finds_the_groups_of_many_tiles, 0) {
  for (int falls = 0; falls < 2; falls++) {
    fm_gemm_args args = gemm_inputs(
        (gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 150, 384, 128, .by = BY_ENDS, .groups = 150});
    args.a = random_operand(FP8_ACTIVATIONS, -1, 150, 128, true);
    args.b = random_operand(FP8_WEIGHTS, 150, 384, 128, true);
    for (int group = 0; group < 150; group++)
      set(&args.group_ends, group, falls && group % 32 == 31 ? 0 : group + 1);
    check_gemm(&args, exactly);
  }
}

TEST(gemm_zeroes_the_rows_that_it_skips_if_asked, QUICK) {
  for (grouping by = BY_IDS; by <= BY_COUNTS; by++) {
    fm_gemm_args args = gemm_inputs((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 70, 293 - by, 128,
                                                by % 2 ? FM_F32 : FM_BF16, .by = by, .groups = 3,
                                                .sizes = {20, 0, 9}, .exact = true});
    args.zero_skipped = 1;
    check_gemm(&args, exactly);
    check_gemm(&args, (gemm_options){.call.layout = UNALIGNED, .exact = true});
  }
}

TEST(gemm_takes_f16_activations, QUICK) {
  const operand_kind weights[] = {UNSCALED(FM_F16), INT4_WEIGHTS, MXFP4, FP8_WEIGHTS};
  for (int i = 0; i < 2 * COUNT(weights); i++)
    for (int64_t m = 3; m <= 150; m += 147)
      check_gemm_case((gemm_case){UNSCALED(FM_F16), weights[i / 2], m, 72, 384,
                                  i % 2 ? FM_F32 : FM_F16, FM_F16, .exact = i % 2 == 0},
                      (gemm_options){0});
}

static void expect_same_row(const fm_gemm_args *args, gemm_options options, int64_t row,
                            const fm_tensor *expected) {
  fm_tensor out = run_gemm(args, options);
  if (!is_present(&out))
    return;
  const int64_t n = out.shape[out.ndim - 1];
  out = (fm_tensor){(float *)out.data + row * n, FM_F32, 1, .shape = {n}};
  expect_same_bits("out", &out, expected);
}

static fm_tensor with_one_group(fm_tensor tensor) {
  tensor_split_rows(&tensor, 1);
  return tensor;
}

/* The last row of a batch, against that row alone in other kinds of call. */
static void check_invariance(operand_kind a, operand_kind b, int64_t m, int64_t n, int64_t k) {
  const int64_t last = m - 1;
  fm_gemm_args batch = gemm_inputs((gemm_case){a, b, m, n, k, .out = FM_F32});
  batch.batch_invariant = 1;
  fm_gemm_args alone = batch;
  alone.a.values = tensor_take_rows(&batch.a.values, &last, 1);
  alone.a.scales = tensor_take_rows(&batch.a.scales, &last, 1);
  alone.out = TENSOR(FM_F32, 1, n);
  fm_gemm_args narrow = alone;
  narrow.b.values.shape[0] = narrow.out.shape[1] = 8;
  narrow.b.scales.shape[0] = b.block_rows == 1 ? 8 : 1;
  fm_gemm_args grouped = batch;
  grouped.b.values = with_one_group(batch.b.values);
  grouped.b.scales = with_one_group(batch.b.scales);
  grouped.group_ends = TENSOR(FM_I32, 1);
  grouped.expected_rows = 2;
  fill(&grouped.group_ends, (double)m);
  describe_case("%s by %s, M=%" PRId64, fm_dtype_name(a.values), fm_dtype_name(b.values), m);
  FOR_EACH_BACKEND(m * n * k * 16) {
    const fm_tensor out = run_gemm(&batch, (gemm_options){0});
    if (!is_present(&out))
      continue;
    const fm_tensor row = tensor_take_rows(&out, &last, 1);
    describe_variant("alone");
    expect_same_row(&alone, (gemm_options){0}, 0, &row);
    describe_variant("alone, with few columns");
    expect_same_row(&narrow, (gemm_options){0}, 0, &row);
    describe_variant("in a group, with tiled weights");
    expect_same_row(&grouped, (gemm_options){.tiled = true}, last, &row);
  }
}

TEST(gemm_can_give_a_row_the_same_bits_in_any_batch, 0) {
  check_invariance(FP8_ACTIVATIONS, FP8_WEIGHTS, 133, 72, 1152);
  check_invariance(FP8_ACTIVATIONS, MXFP4, 71, 72, 1152);
  check_invariance(UNSCALED(FM_BF16), INT4_WEIGHTS, 5, 24, 1000);
}

TEST(gemm_can_give_a_row_the_same_bits_in_a_large_batch, GPU_ONLY) {
  check_invariance(FP8_ACTIVATIONS, FP8_WEIGHTS, 1300, 2048, 2048);
  check_invariance(FP8_ACTIVATIONS, MXFP4, 1300, 2048, 2048);
  check_invariance(UNSCALED(FM_BF16), MXFP4, 700, 2048, 1024);
  check_invariance(UNSCALED(FM_BF16), INT4_WEIGHTS, 700, 2048, 1024);
  check_invariance(MXFP4, MXFP4, 700, 2048, 1024);
}

/* f32 results show a change in the order of a split sum, which bf16 would mostly hide. */
TEST(gemm_gives_the_same_bits_every_time, 0) {
  for (int i = 0; i < 4; i++) {
    const fm_gemm_args args = gemm_inputs((gemm_case){FP8_ACTIVATIONS, i % 2 ? MXFP4 : FP8_WEIGHTS,
                                                      i / 2 ? 9 : 2, 136, 2560, .out = FM_F32});
    FOR_EACH_BACKEND(element_count(&args.out) * 2560 * 16) {
      const fm_tensor first = run_gemm(&args, (gemm_options){.call.threads = 1});
      for (int threads = 2; is_present(&first) && threads <= 4; threads++) {
        const fm_tensor again =
            run_gemm(&args, (gemm_options){.call = {.threads = threads, .shifted = threads % 2}});
        expect_same_bits("out", &again, &first);
      }
    }
  }
}
