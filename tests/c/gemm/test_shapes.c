/* Every format, size, grouping and layout against the oracle. */
#include "fixture.h"

static const gemm_options dense = {0};
static const gemm_options tiled = {.tiled = true};
static const gemm_options scales_by_column = {.call = {.layout = TRANSPOSED, .only = "a.scales"}};

TEST(gemm_of_checkpoint_formats_in_brief, QUICK) {
  const operand_kind weights[] = {FP8_WEIGHTS, MXFP4};
  for (int i = 0; i < COUNT(weights); i++) {
    const operand_kind a = FP8_ACTIVATIONS, b = weights[i];
    check_gemm_case((gemm_case){a, b, 3, 72, 1024, .exact = true}, dense);
    check_gemm_case((gemm_case){a, b, 132, 136, 256, .exact = true}, scales_by_column);
    check_gemm_case((gemm_case){a, b, 20, 64, 256, .by = BY_COUNTS, .groups = 2, .sizes = {17, 2}},
                    tiled);
    check_gemm_case((gemm_case){a, b, 40, 64, 128, .by = i ? BY_IDS : BY_ENDS, .groups = 3,
                                .sizes = {9, 0, 22}},
                    dense);
  }
}

TEST(gemm_of_other_formats_in_brief, QUICK) {
  check_gemm_case((gemm_case){UNSCALED(FM_BF16), INT4_WEIGHTS, 19, 35, 200, .bias = FM_BF16},
                  dense);
  check_gemm_case((gemm_case){MXFP4, MXFP4, 70, 21, 70, FM_F32, .accumulate = true}, tiled);
}

/* The pairs that models use, as {a, b}. */
static const operand_kind checkpoint_pairs[][2] = {
    {{FM_E4M3, FM_F32, 1, 128}, {FM_E4M3, FM_F32, 128, 128}},
    {{FM_E4M3, FM_F32, 1, 128}, {FM_U8, FM_U8, 1, 32}},
    {{FM_E4M3, FM_U8, 1, 128}, {FM_E4M3, FM_U8, 128, 128}},
    {{FM_BF16, FM_DTYPE_NONE, 0, 0}, {FM_U8, FM_U8, 1, 32}},
    {{FM_E4M3, FM_U8, 1, 32}, {FM_E4M3, FM_U8, 32, 32}},
    {{FM_E4M3, FM_U8, 1, 128}, {FM_U8, FM_U8, 1, 32}},
    {{FM_BF16, FM_DTYPE_NONE, 0, 0}, {FM_U8, FM_E4M3, 1, 16}},
    {{FM_BF16, FM_DTYPE_NONE, 0, 0}, {FM_I32, FM_BF16, 1, 128}},
    {{FM_F16, FM_DTYPE_NONE, 0, 0}, {FM_I32, FM_F16, 1, 32}},
    {{FM_E4M3, FM_U8, 1, 32}, {FM_E4M3, FM_U8, 1, 32}},
    {{FM_E4M3, FM_U8, 1, 32}, {FM_U8, FM_U8, 1, 32}},
    {{FM_E5M2, FM_F32, 1, 128}, {FM_E4M3, FM_F32, 128, 128}},
    {{FM_U8, FM_U8, 1, 32}, {FM_U8, FM_U8, 1, 32}},
    {{FM_U8, FM_E4M3, 1, 16}, {FM_U8, FM_E4M3, 1, 16}},
    {{FM_BF16, FM_F32, 1, 128}, {FM_U8, FM_U8, 1, 32}},
    {{FM_BF16, FM_F16, 1, 0}, {FM_U8, FM_E4M3, 1, 16}},
    {{FM_F16, FM_F32, 0, 256}, {FM_I32, FM_F32, 1, 256}},
    {{FM_F16, FM_DTYPE_NONE, 0, 0}, {FM_I32, FM_F16, 1, 128}},
    {{FM_E4M3, FM_F16, 2, 64}, {FM_E4M3, FM_BF16, 64, 32}},
};

/* Varies what a tuned kernel is likely to have a branch for. */
static void check_variant(gemm_case c, int pair, int variant) {
  const gemm_options options[] = {dense, scales_by_column, tiled};
  c.a = checkpoint_pairs[pair][0];
  c.b = checkpoint_pairs[pair][1];
  c.exact = variant % 2 == 0;
  c.out = variant % 4 == 3 ? FM_F32 : FM_BF16;
  c.bias = variant % 5 == 4 ? FM_BF16 : FM_DTYPE_NONE;
  c.accumulate = variant % 7 == 3;
  check_gemm_case(c, options[variant % 3]);
}

TEST(gemm_of_checkpoint_formats_with_few_rows, 0) {
  const int64_t shapes[][3] = {{1, 128, 256},  {1, 200, 4224}, {2, 64, 2176},  {4, 136, 1152},
                               {8, 264, 512},  {13, 72, 1280}, {32, 128, 896}, {33, 136, 384},
                               {64, 192, 640}, {100, 72, 512}};
  for (int i = 0; i < COUNT(shapes); i++)
    for (int pair = 0; pair < COUNT(checkpoint_pairs); pair++)
      if (pair < 2 || pair == 2 + i % 5 || pair == 7 + i % 5)
        check_variant((gemm_case){.m = shapes[i][0], .n = shapes[i][1], .k = shapes[i][2]}, pair,
                      i + pair * 3);
}

TEST(gemm_of_checkpoint_formats_with_many_rows, 0) {
  const int64_t shapes[][3] = {{256, 256, 128}, {300, 264, 272}, {129, 72, 896}};
  for (int i = 0; i < COUNT(shapes); i++)
    for (int pair = 0; pair < 2; pair++)
      check_variant((gemm_case){.m = shapes[i][0], .n = shapes[i][1], .k = shapes[i][2]}, pair,
                    i + pair * 3);
}

static const gemm_case grouped_cases[] = {
    {.m = 512, .by = BY_IDS, .groups = 4, .sizes = {130, 0, 128, 5}, .alignment = 128},
    {.m = 200, .by = BY_IDS, .groups = 5, .sizes = {1, 70, 3, 0, 90}},
    {.m = 384, .by = BY_ENDS, .groups = 3, .sizes = {128, 0, 128}},
    {.m = 340, .by = BY_ENDS, .groups = 6, .sizes = {0, 61, 2, 259, 0, 9}},
    {.m = 24, .by = BY_ENDS, .groups = 8, .sizes = {1, 3, 0, 8, 2, 4, 1, 5}},
    {.m = 32, .by = BY_COUNTS, .groups = 5, .sizes = {32, 0, 1, 17, 4}},
    {.m = 160, .by = BY_COUNTS, .groups = 3, .sizes = {129, 160, 30}},
};

TEST(gemm_of_checkpoint_formats_by_expert, 0) {
  for (int i = 0; i < COUNT(grouped_cases); i++)
    for (int pair = 0; pair < 2; pair++) {
      gemm_case c = grouped_cases[i];
      c.n = c.m > 100 ? 72 : 136;
      c.k = c.m > 100 ? 256 : 640;
      check_variant(c, pair, i + pair * 3);
    }
}

/* More tiles than a GPU has processors, and more steps than a pipeline has stages. */
TEST(gemm_of_checkpoint_formats_at_scale, GPU_ONLY) {
  const int64_t shapes[][3] = {{2100, 2304, 256}, {520, 776, 2304}, {1, 2112, 7168},
                               {64, 2112, 3072},  {48, 18000, 256}, {128, 520, 4096}};
  for (int pair = 0; pair < 2; pair++) {
    for (int i = 0; i < COUNT(shapes); i++)
      check_variant((gemm_case){.m = shapes[i][0], .n = shapes[i][1], .k = shapes[i][2]}, pair,
                    i + pair * 3);
    for (int i = 0; i < COUNT(grouped_cases); i++) {
      gemm_case c = grouped_cases[i];
      c.n = 520;
      c.k = 1152;
      check_variant(c, pair, i + pair * 3 + 1);
    }
    for (grouping by = BY_IDS; by <= BY_COUNTS; by++)
      check_variant((gemm_case){.m = by == BY_COUNTS ? 40 : 3000,
                                .n = 768,
                                .k = 256,
                                .by = by,
                                .groups = 37,
                                .random_groups = true},
                    pair, (int)by + pair);
  }
}

/* A shape for each of Hopper's tilings, and for its splits of K. */
TEST(gemm_of_other_checkpoint_formats_at_scale, GPU_ONLY) {
  const int64_t shapes[][3] = {{2100, 2304, 160}, {520, 776, 1184}, {1, 520, 3072},
                               {64, 1032, 2048},  {12, 70000, 128}, {30, 70000, 128},
                               {128, 520, 4096}};
  for (int pair = 3; pair < COUNT(checkpoint_pairs); pair++) {
    for (int i = 0; i < COUNT(shapes); i++)
      check_variant((gemm_case){.m = shapes[i][0], .n = shapes[i][1], .k = shapes[i][2]}, pair,
                    i + pair);
    gemm_case c = grouped_cases[pair % COUNT(grouped_cases)];
    c.n = 520;
    c.k = 1152;
    check_variant(c, pair, pair);
  }
}

TEST(gemm_of_a_few_rows_in_every_format, GPU_ONLY) {
  const int64_t shapes[][3] = {{1, 1, 32},      {3, 1541, 1056}, {8, 9000, 288}, {9, 72, 7168},
                               {17, 2112, 512}, {24, 300, 2880}, {32, 4100, 96}};
  for (int pair = 0; pair < COUNT(checkpoint_pairs); pair++)
    for (int i = 0; i < COUNT(shapes); i++)
      check_variant((gemm_case){.m = shapes[i][0], .n = shapes[i][1], .k = shapes[i][2]}, pair,
                    i + pair);
}

/* Hopper multiplies only as many rows of a tile as its group has. */
TEST(gemm_of_groups_of_every_height, GPU_ONLY) {
  for (int pair = 0; pair < 8; pair++)
    for (grouping by = BY_ENDS; by <= BY_COUNTS; by++) {
      fm_gemm_args args = gemm_inputs((gemm_case){
          checkpoint_pairs[pair][0], checkpoint_pairs[pair][1], by == BY_ENDS ? 1250 : 200, 2056,
          160, by == BY_ENDS ? FM_F32 : FM_BF16, .by = by, .groups = 8,
          .sizes = {50, 96, 120, 129, 160, 170, 191, 200}, .exact = true});
      args.expected_rows = 180;
      check_gemm(&args, (gemm_options){.exact = true, .tiled = by == BY_COUNTS});
    }
}

/* Hopper gives these a tile for each CTA, of many widths, and splits K for some. */
TEST(gemm_of_decode_batches, GPU_ONLY) {
  const int64_t shapes[][3] = {{31, 2048, 512},   {20, 6152, 384},   {76, 7168, 2048},
                               {87, 1528, 2080},  {153, 2624, 1536}, {175, 1024, 2048},
                               {203, 7176, 256},  {289, 2624, 1664}, {375, 1536, 2048},
                               {1069, 2048, 384}, {277, 12288, 256}, {93, 520, 6144}};
  for (int i = 0; i < 2 * COUNT(shapes); i++) {
    const int64_t *shape = shapes[i / 2];
    check_gemm_case(
        (gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, shape[0], shape[1], shape[2], .exact = true},
        i % 2   ? tiled
        : i % 4 ? scales_by_column
                : dense);
  }
}

TEST(gemm_of_every_pair_of_formats, 0) {
  const fm_dtype formats[] = {FM_E4M3, FM_E5M2, FM_BF16, FM_U8, FM_I32};
  for (int i = 0; i < 4 * 5 * 4; i++) {
    gemm_case c = {
        random_kind(false), random_kind(true), i / 20 == 3 ? 23 : 1 + i / 20, 19, 328, FM_F32,
        .exact = true};
    c.a.values = formats[i % 4];
    c.b.values = formats[i / 4 % 5];
    check_gemm_case(c, i % 3 ? dense : tiled);
  }
}

static int64_t random_size(int64_t most) {
  return random_between(1, random_between(0, 1) ? most : most / 12);
}

static int64_t depth_step(gemm_case c) {
  if (c.b.values == FM_I32)
    return 8;
  return c.a.values == FM_U8 || c.b.values == FM_U8 ? 2 : 1;
}

TEST(gemm_of_random_calls, 0) {
  const fm_dtype biases[] = {FM_DTYPE_NONE, FM_F32, FM_BF16};
  for (int i = 0; i < 160; i++) {
    gemm_case c = {.by = (grouping)(i % 4), .random_groups = true, .exact = i % 3 != 0};
    c.a = random_kind(false);
    c.b = random_kind(true);
    c.groups = random_between(1, 4);
    c.m = random_size(c.by == BY_COUNTS ? 40 : 140);
    c.n = random_size(140);
    c.k = random_size(600 / depth_step(c)) * depth_step(c);
    c.out = random_between(0, 1) ? FM_F32 : FM_BF16;
    c.bias = biases[random_between(0, 2)];
    c.accumulate = random_between(0, 2) == 0;
    gemm_options options = {.tiled = random_between(0, 3) == 0};
    if (!options.tiled || c.by != UNGROUPED) /* only whole matrices of tiles may lie apart */
      options.call.layout = (layout)random_between(DENSE, REVERSED);
    options.call.threads = (int32_t)random_between(1, 3);
    options.call.shifted = i % 8 < 4;
    check_gemm_case(c, options);
  }
}

TEST(gemm_of_empty_sizes, 0) {
  const int64_t sizes[][4] = {
      {0, 8, 128, 2}, {8, 0, 128, 2}, {3, 70, 0, 2}, {70, 9, 0, 2}, {8, 8, 128, 0}};
  for (int i = 0; i < COUNT(sizes); i++)
    for (grouping by = UNGROUPED; by <= BY_COUNTS; by++)
      check_gemm_case((gemm_case){FP8_ACTIVATIONS, i % 2 ? MXFP4 : FP8_WEIGHTS, sizes[i][0],
                                  sizes[i][1], sizes[i][2], .bias = FM_F32, .by = by,
                                  .groups = sizes[i][3], .sizes = {2, 1}, .accumulate = by % 2,
                                  .exact = true},
                      by / 2 ? tiled : dense);
}

TEST(gemm_of_many_groups, 0) {
  for (grouping by = BY_IDS; by <= BY_COUNTS; by++)
    check_gemm_case((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, by == BY_COUNTS ? 2 : 900, 8, 128,
                                .by = by, .groups = 1100, .random_groups = true, .exact = true},
                    dense);
}

TEST(gemm_is_right_whatever_rows_are_expected, 0) {
  const int64_t guesses[] = {1, 40, INT64_MAX};
  for (grouping by = BY_IDS; by <= BY_COUNTS; by++) {
    fm_gemm_args args =
        gemm_inputs((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 150, 40, 256, .by = by, .groups = 2,
                                .sizes = {3, 140}, .exact = true});
    for (int i = 0; i < COUNT(guesses); i++) {
      args.expected_rows = guesses[i];
      check_gemm(&args, (gemm_options){.exact = true});
    }
  }
}
