/* Sparse attention on e4m3 q and kv. */
#include "fixture.h"

typedef fm_sparse_attention_args type;

/* Each size of head tile at each D. */
TEST(attention_in_e4m3_of_a_small_case, QUICK) {
  for (int heads = 16; heads <= 64; heads *= 2) {
    check_masked_caches((cached_shape){e4m3_caches[0], 2, heads, {450}}, DENSE);
    check_masked_caches((cached_shape){e4m3_caches[3], 2, heads - 3, {30, 200}}, DENSE);
  }
}

TEST(attention_in_e4m3_of_more_queries_than_blocks, QUICK | GPU_ONLY) {
  for (int i = 0; i < 2; i++) {
    type args = masked_cached_args((cached_shape){e4m3_caches[i], 300, 33 - 20 * i, {130}});
    set_lengths(&args, MOSTLY_FEW);
    check_attention(&args, DENSE);
  }
}

TEST(attention_in_e4m3_at_every_head_count, 0) {
  const int head_counts[] = {0, 1, 8, 17, 33, 63, 65, 128, 130};
  for (int i = 0; i < COUNT(head_counts); i++)
    check_masked_caches((cached_shape){e4m3_caches[i % E4M3_CACHES], 6, head_counts[i], {140, 40}},
                        DENSE);
}

TEST(attention_in_e4m3_at_every_list_length, 0) {
  const int lengths[] = {0, 1, 2, 63, 64, 65, 128, 193, 2048, 5000};
  for (int i = 0; i < COUNT(lengths); i++) {
    const type args =
        cached_args((cached_shape){e4m3_caches[i % 2], 2, 5 + i % 3 * 16, {lengths[i]}}, 700);
    check_attention(&args, DENSE);
  }
}

TEST(attention_in_e4m3_at_every_width, 0) {
  const int widths[][2] = {{1, 1}, {7, 3}, {33, 33}, {192, 128}, {576, 576}, {1023, 1023}};
  for (int i = 0; i < COUNT(widths); i++) {
    const sparse_caches caches = {widths[i][0], 2, {{ROWS_E4M3, 4}, {ROWS_E4M3, 0}}};
    type args = masked_cached_args((cached_shape){caches, 6, 19, {75, 20}});
    args.out = TENSOR(FM_BF16, 6, 19, widths[i][1]);
    check_attention(&args, DENSE);
  }
}

TEST(attention_in_e4m3_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    check_masked_caches((cached_shape){e4m3_caches[2], 7, 5, {100, 67}}, arrangement);
}

TEST(attention_in_e4m3_of_ragged_batches, GPU_ONLY) {
  const int shapes[][2] = {{3, 128}, {70, 65}, {140, 16}, {400, 32}, {1100, 8}, {1100, 33}};
  for (int i = 0; i < COUNT(shapes); i++) {
    const scope begun = scope_begin();
    type args = masked_cached_args(
        (cached_shape){e4m3_caches[i % E4M3_CACHES], shapes[i][0], shapes[i][1], {650, 128}});
    set_lengths(&args, RAGGED);
    check_attention(&args, DENSE);
    scope_end(begun);
  }
}

/* NaN fills the slots that no list names. Then query 0 names one, and only its results are NaN. */
TEST(attention_in_e4m3_sees_nan_only_in_named_rows, 0) {
  for (int i = 0; i < E4M3_CACHES; i++) {
    const type args = masked_cached_args((cached_shape){e4m3_caches[i], 6, 4 + 12 * i, {21, 13}});
    poison_unnamed_slots(&args);
    check_attention(&args, DENSE);
    fill(&args.indices, 0);
    set(&args.indices, 20, 1);
    const fm_tensor row = row_at(&args.kv, args.format, 0).tail;
    fill_normal(&row);
    poison_slot(&args.kv, args.format, 1);
    set_row(&args.indices, 1, -1);
    check_attention(&args, DENSE);
  }
}

/* Query t's only valid index is at place 64 t; the last query has none. */
TEST(attention_in_e4m3_skips_whole_tiles_of_invalid_indices, 0) {
  type args = cached_args((cached_shape){e4m3_caches[0], 6, 2, {257}}, 9);
  fill(&args.indices, -1);
  for (int64_t t = 0; t < 5; t++)
    set(&args.indices, t * 257 + t * 64, (double)t + 1);
  check_attention(&args, DENSE);
}

TEST(attention_in_e4m3_with_extreme_sinks, 0) {
  const double sinks[] = {-INFINITY, -3e38, -100, 0, 30, 100, 3e38, INFINITY};
  const type args = masked_cached_args((cached_shape){e4m3_caches[1], 6, COUNT(sinks), {70}});
  for (int h = 0; h < COUNT(sinks); h++)
    set(&args.sink, h, sinks[h]);
  check_attention(&args, DENSE);
}

/* Integers keep the dot products exact, which large scales would otherwise magnify errors in. */
TEST(attention_in_e4m3_with_any_scales, 0) {
  const double scales[][2] = {{-1, 1},  {0.5, -3},  {0, 1},     {1, 0},       {1e-30, 1e-10},
                              {1e4, 1}, {1e9, 1e9}, {-1e30, 1}, {1e-20, 1e20}};
  type args = masked_cached_args((cached_shape){e4m3_caches[0], 7, 3, {140}});
  fill_integers(&args.q, -2, 2);
  fill_integers(&args.kv, -2, 2);
  for (int i = 0; i < COUNT(scales); i++) {
    set_scales(&args, scales[i][0], scales[i][1]);
    check_attention(&args, DENSE);
  }
  args.q_scale = (fm_tensor){0};
  args.kv_scale = TENSOR(FM_BF16, 1);
  fill(&args.kv_scale, 0.3);
  check_attention(&args, DENSE);
  args.kv_scale = (fm_tensor){0};
  check_attention(&args, DENSE);
}

/* With q = 0 and one entry, the output is that row. */
TEST(attention_in_e4m3_reads_every_code, 0) {
  type args = cached_args((cached_shape){e4m3_caches[0], 1, 1, {1}}, 1);
  fill(&args.q, 0);
  set_scales(&args, 1, 1);
  for (int64_t d = 0; d < 576; d++)
    ((uint8_t *)args.kv.data)[d] = (uint8_t)(d % 254 + (d % 254 >= 0x7f));
  describe_attention(&args, DENSE);
  FOR_EACH_BACKEND(0)
    for (args.fp8_probabilities = 0; args.fp8_probabilities < 2; args.fp8_probabilities++)
      if (run(&sparse_e4m3_op, &args, DENSE))
        expect_close_elements("out", &args.out, as_doubles(&args.kv), 0);
}

/* The logit of entry j is level(j) times 1, -1, 0 and 1/8 for the heads in turn. */
static type leveled_args(int heads, int entries, double (*level)(int64_t j)) {
  enum { SLOTS = 640 };
  const double slopes[] = {1, -1, 0, 0.125};
  type args = cached_args((cached_shape){e4m3_caches[0], 1, heads, {entries}}, SLOTS);
  args.scale = 1;
  set_scales(&args, 1, 1);
  fill(&args.q, 0);
  for (int64_t head = 0; head < heads; head++)
    set(&args.q, head * 576 + 575, slopes[head % COUNT(slopes)]);
  for (int64_t j = 0; j < entries; j++) {
    const int64_t slot = j < SLOTS ? j : random_between(1, SLOTS - 1);
    set(&args.indices, j, (double)slot);
    set(&args.kv, slot * 576 + 575, level(slot));
  }
  return args;
}

static double staircase(int64_t j) { return floor((double)j / 64); }

/* The rise over 64 entries: from less than a lazy kernel waits for, by way of a factor of 8, to
 * more than fp32 spans. */
TEST(attention_in_e4m3_with_steep_logits, 0) {
  const double rises[] = {0.3, log(8), 4.8, 5, 12, 30, 400};
  for (int heads = 4; heads <= 36; heads += 16) {
    type args = leveled_args(heads, 640, staircase);
    for (int r = 0; r < COUNT(rises); r++) {
      args.scale = rises[r];
      check_attention(&args, DENSE);
    }
  }
}

static double spike(int64_t j) { return j == 0 ? 13 : 0; }

/* Each probability after the first is too small for e4m3 beside it, but together they are a quarter
 * of the sum. With positive values, their terms do not cancel. */
TEST(attention_in_e4m3_keeps_a_long_tail, 0) {
  const type args = leveled_args(1, 140000, spike);
  for (int64_t i = 0; i < element_count(&args.kv); i++)
    ((uint8_t *)args.kv.data)[i] &= 0x7f;
  check_attention(&args, DENSE);
}

/* A few rows take nearly all the weight, so the errors of their logits do not average out. */
TEST(attention_in_e4m3_with_a_peaked_softmax, 0) {
  for (int i = 0; i < 2; i++) {
    type args = cached_args((cached_shape){e4m3_caches[i], 2, 16 << 2 * i, {256}}, 300);
    args.scale *= 6;
    check_attention(&args, DENSE);
  }
}
