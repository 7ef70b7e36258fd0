/* Scales, logits, sinks and device values that are hard to get right. */
#include "fixture.h"

/* A prefill, or a decode that is long enough to be split. */
static dense_case two_sequences(dense_types types, int page_size, bool decode) {
  return (dense_case){
      types,
      BY_TABLE,
      .page_size = page_size,
      .kv_heads = 2,
      .group = 2,
      .sequences = 2,
      .of = {decode ? (dense_extent){1, 2500} : (dense_extent){70, 300}, {decode ? 1 : 20, 20}},
      .causal = true};
}

/* Sets each scale of k (0) or v (1) to its power of ten from `least` to `most`, or now and then to
 * zero. */
static void spread_scales(const dense_args *args, int which, double least, double most) {
  for (int64_t i = which; i < element_count(&args->kv_scales); i += 2) {
    const double factor = pow(10, least + (most - least) * uniform_from(random_bits()));
    set(&args->kv_scales, i, random_between(0, 9) ? get(&args->kv_scales, i) * factor : 0);
  }
}

TEST(dense_page_scales_may_differ_by_orders_of_magnitude, 0) {
  const int page_sizes[] = {1, 16, 128, 5, 64};
  for (int i = 0; i < 10; i++) {
    const dense_args args = dense_inputs(
        two_sequences((dense_types)(FP8_TO_BF16 + i % 4), page_sizes[i % 5], i % 3 == 2));
    spread_scales(&args, 0, -3, 0.2);
    spread_scales(&args, 1, -3, 3);
    check_dense(&args, DENSE);
  }
}

TEST(dense_scales_may_be_tiny_huge_or_zero, 0) {
  const double factors[] = {1e-15, 1e15, 0};
  for (int i = 0; i < 2 * COUNT(factors); i++) {
    const double factor = factors[i / 2];
    dense_args args = dense_inputs(two_sequences(i % 2 ? BF16_OVER_FP8 : FP8_TO_BF16, 16, i == 1));
    for (int64_t j = 0; j < element_count(&args.kv_scales); j++)
      if (factor != 0 || j % 2 == i % 2)
        set(&args.kv_scales, j, get(&args.kv_scales, j) * factor);
    args.scale = factor != 0 ? 0.1 / factor : 0;
    check_dense(&args, DENSE);
  }
  const dense_args args = dense_inputs(two_sequences(FP8_TO_F16, 16, false));
  fill(&args.q_scale, 0);
  check_dense(&args, DENSE);
}

TEST(dense_value_scales_may_be_further_apart_than_f16_reaches, 0) {
  for (int i = 0; i < 2; i++) {
    const dense_args args = dense_inputs(two_sequences(i ? BF16_OVER_FP8 : FP8_TO_BF16, 16, false));
    spread_scales(&args, 1, i ? -25 : -16, i ? 20 : -14);
    check_dense(&args, DENSE);
  }
}

/* Only a scale for each row brings both the outlier and the elements that count into f16. */
TEST(dense_keeps_the_small_elements_of_a_query_with_an_outlier, 0) {
  for (int i = 0; i < 2; i++) {
    dense_case shape = two_sequences(BF16_OVER_FP8, 16, false);
    shape.unscaled = i;
    shape.causal = !i;
    const dense_args args = dense_inputs(shape);
    const int64_t dim = args.q.shape[args.q.ndim - 1];
    for (int64_t j = 0; j < element_count(&args.k); j += dim)
      set(&args.k, j, 0);
    for (int64_t j = 0; j < element_count(&args.q); j += 3 * dim)
      set(&args.q, j, 0x1p26);
    check_dense(&args, DENSE);
  }
}

/* Dot products that every accumulator holds exactly. */
static dense_args with_whole_dots(dense_case shape) {
  shape.unscaled = true;
  const dense_args args = dense_inputs(shape);
  fill_integers(&args.q, -1, 1);
  fill_integers(&args.k, -2, 2);
  return args;
}

TEST(dense_maximum_may_rise_eightfold_with_each_tile, 0) {
  for (int i = 0; i < 4; i++) {
    const dense_args args = with_whole_dots(
        (dense_case){i < 3 ? FP8_TO_BF16 : ALL_F16, IN_ORDER, .page_size = 64, .kv_heads = 1,
                     .group = 2, .sequences = 1, .of = {{i ? 70 : 1, 1024}}, .causal = true});
    for (int64_t row = 0; row < element_count(&args.lse); row++)
      set(&args.q, row * 128, row % 2 ? -24 : 24); /* 24 / sqrt(128) is about log(8) */
    for (int s = 0; s < 1024; s++)
      set(&args.k, (int64_t)s * 128, s >> (i == 2 ? 7 : 6));
    check_dense(&args, DENSE);
  }
}

TEST(dense_takes_extreme_logits, 0) {
  const double scales[] = {0x1p-100, 8, 0x1p80};
  for (int i = 0; i < 3 * COUNT(scales); i++) {
    dense_args args =
        with_whole_dots(two_sequences((dense_types)(i % DENSE_TYPES), 16, i % 3 == 1));
    args.scale = scales[i / 3];
    args.soft_cap = i % 3 == 2 ? 2 : 0;
    check_dense(&args, DENSE);
  }
}

TEST(dense_soft_cap_may_dwarf_the_logits, 0) {
  for (int decode = 0; decode < 2; decode++) {
    dense_case shape = two_sequences(ALL_BF16, 16, decode);
    shape.soft_cap = 1e6;
    check_dense_case(shape, DENSE);
  }
}

TEST(dense_takes_extreme_sinks, 0) {
  const double sinks[] = {-INFINITY, INFINITY, -3e38, 200};
  for (int decode = 0; decode < 2; decode++) {
    dense_case shape = two_sequences(ALL_BF16, 16, decode);
    shape.of[1].keys = 0;
    shape.sink = true;
    const dense_args args = dense_inputs(shape);
    for (int h = 0; h < COUNT(sinks); h++)
      set(&args.sink, h, sinks[h]);
    check_dense(&args, DENSE);
  }
}

static void mask_page(const dense_args *args, int64_t entry) {
  const fm_tensor *numbers =
      is_present(&args->block_table) ? &args->block_table : &args->page_indices;
  const double outside[] = {-1, (double)args->k.shape[0], INT32_MAX, INT32_MIN};
  set(numbers, entry, outside[entry % COUNT(outside)]);
}

TEST(dense_masks_pages_out_of_range, 0) {
  const int page_sizes[] = {16, 1, 128, 7, 64, 4};
  for (int i = 0; i < COUNT(page_sizes); i++) {
    dense_case shape = two_sequences((dense_types)i, page_sizes[i], i % 3 == 1);
    shape.paging = i % 2 ? BY_LISTS : BY_TABLE;
    const dense_args args = dense_inputs(shape);
    const int64_t entries = element_count(&args.block_table) + element_count(&args.page_indices);
    for (int64_t entry = 0; entry < entries; entry++)
      if (entry == 1 || random_between(0, 3) == 0)
        mask_page(&args, entry);
    check_dense(&args, DENSE);
  }
}

/* The first sequence has one key, after whole tiles and splits without any; the second has none. */
TEST(dense_finds_one_key_after_masked_ones, 0) {
  const int masked[] = {64, 64, 2048, 2048};
  for (int i = 0; i < COUNT(masked); i++) {
    const int keys = masked[i] + 1;
    const dense_args args = dense_inputs((dense_case){
        i % 2 ? FP8_TO_BF16 : ALL_BF16, BY_TABLE, .page_size = i % 2 ? 1 : 16, .kv_heads = 1,
        .group = 8, .sequences = 2, .of = {{2, keys}, {1, keys}}, .sink = i > 0});
    for (int64_t entry = 0; entry < element_count(&args.block_table); entry++)
      if (entry != args.block_table.shape[1] - 1)
        mask_page(&args, entry);
    check_dense(&args, DENSE);
  }
}

/* check_dense puts NaN in the last three slots, in page 0, and in the unused pages' scales. */
TEST(dense_ignores_what_lies_past_13_keys_in_pages_of_4, 0) {
  for (dense_types types = ALL_BF16; types < DENSE_TYPES; types++)
    check_dense_case((dense_case){types, BY_TABLE, .page_size = 4, .kv_heads = 2, .group = 4,
                                  .sequences = 1, .of = {{types % 2 ? 13 : 1, 13}}, .room = 200},
                     DENSE);
}

static void set_all(const fm_tensor *vector, const double *values) {
  for (int64_t i = 0; i < element_count(vector); i++)
    set(vector, i, values[i]);
}

TEST(dense_clamps_offsets_and_lengths, 0) {
  for (dense_paging paging = BY_TABLE; paging < PAGINGS; paging++) {
    const dense_args args = dense_inputs((dense_case){
        paging % 2 ? BF16_OVER_FP8 : ALL_BF16, paging, .page_size = 16, .kv_heads = 1, .group = 3,
        .sequences = 4, .of = {{3, 40}, {3, 40}, {3, 40}, {3, 40}}, .causal = true});
    set_all(&args.q_offsets, (double[]){INT32_MIN, 2, 5, 9, INT32_MAX});
    set_all(&args.kv_lengths, (double[]){INT32_MAX, -1, 49, INT32_MIN});
    set_all(&args.page_indptr, (double[]){-3, 4, 2, 7, INT32_MAX});
    set_all(&args.last_page_lengths, (double[]){17, 5, -2, INT32_MAX});
    set_all(&args.kv_offsets, (double[]){INT32_MIN, 50, 30, 99, INT32_MAX});
    check_dense(&args, DENSE);
  }
}

TEST(dense_gives_no_queries_to_an_offset_that_falls, 0) {
  for (int queries = 1; queries <= 60; queries += 59) {
    const dense_extent each = {queries, 700};
    const dense_args args =
        dense_inputs((dense_case){ALL_BF16, BY_TABLE, .page_size = 16, .kv_heads = 1, .group = 4,
                                  .sequences = 5, .of = {each, each, each, each, each}});
    set_all(&args.q_offsets, (double[]){0, 2 * queries, 1, 4 * queries, 0, 2});
    check_dense(&args, DENSE);
  }
}

TEST(dense_halves_merge_into_the_whole, 0) {
  enum { HEADS = 4, WIDTH = 128 };
  const dense_args whole =
      dense_inputs((dense_case){F16_OVER_FP8, BY_OFFSETS, .page_size = 16, .kv_heads = 1,
                                .group = HEADS, .sequences = 1, .of = {{1, 1000}}, .even = true});
  const dense_truth expected = dense_oracle(&whole);
  dense_args halves = whole;
  halves.q = tensor_take_rows(&whole.q, (int64_t[]){0, 0}, 2);
  halves.out = TENSOR(FM_F16, 2, HEADS, WIDTH);
  halves.lse = TENSOR(FM_F32, 2, HEADS);
  halves.kv_offsets = TENSOR(FM_I32, 3);
  set_all(&halves.kv_offsets,
          (double[]){get(&whole.kv_offsets, 0), 137, get(&whole.kv_offsets, 1)});
  FOR_EACH_BACKEND(0) {
    if (!run(&dense_op, &halves, DENSE))
      continue;
    for (int64_t h = 0; h < HEADS; h++) {
      const double first = exp(get(&halves.lse, h)), second = exp(get(&halves.lse, HEADS + h));
      set(&whole.lse, h, log(first + second));
      for (int64_t i = h * WIDTH; i < (h + 1) * WIDTH; i++)
        set(&whole.out, i,
            (first * get(&halves.out, i) + second * get(&halves.out, (int64_t)HEADS * WIDTH + i)) /
                (first + second));
    }
    expect_dense_outputs(&whole, expected);
  }
}
