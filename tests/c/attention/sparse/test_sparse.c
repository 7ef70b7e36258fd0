#include "fixture.h"

static void check_plain(sparse_shape shape) {
  const scope begun = scope_begin();
  const fm_sparse_attention_args args = sparse_args(shape);
  check_attention(&args, DENSE);
  scope_end(begun);
}

/* With invalid indices, lengths and a sink. */
static void check_masked(sparse_shape shape, layout arrangement) {
  const scope begun = scope_begin();
  fm_sparse_attention_args args = sparse_args(shape);
  add_masks_and_sink(&args);
  check_attention(&args, arrangement);
  scope_end(begun);
}

TEST(attention_of_a_small_case, QUICK) {
  check_plain((sparse_shape){1, 100, 64, 576, 512, 64});
  check_plain((sparse_shape){2, 300, 128, 512, 512, 256});
  check_masked((sparse_shape){6, 300, 16, 576, 512, 330}, DENSE);
}

TEST(attention_at_every_head_count, 0) {
  const int head_counts[] = {0, 1, 7, 16, 17, 32, 63, 64, 65, 128, 130, 200};
  for (int i = 0; i < COUNT(head_counts); i++)
    for (int dim = 512; dim <= 576; dim += 64)
      check_masked((sparse_shape){3, 200, head_counts[i], dim, 512, 140}, DENSE);
  check_plain((sparse_shape){1, 20, 4096, 512, 512, 9});
}

TEST(attention_at_every_list_length, 0) {
  const int lengths[] = {0, 1, 2, 31, 63, 64, 65, 127, 128, 129, 192, 193, 257, 2048, 5000};
  for (int i = 0; i < COUNT(lengths); i++)
    for (int dim = 512; dim <= 576; dim += 64)
      check_plain((sparse_shape){2, 700, 5, dim, 512, lengths[i]});
}

TEST(attention_at_every_width, 0) {
  const int widths[][2] = {{1, 1},     {7, 3},     {32, 32},   {33, 33},    {64, 1},
                           {128, 128}, {192, 128}, {250, 249}, {512, 256},  {576, 576},
                           {576, 511}, {640, 512}, {1023, 77}, {1024, 1024}};
  for (int i = 0; i < COUNT(widths); i++)
    check_masked((sparse_shape){7, 90, 19, widths[i][0], widths[i][1], 75}, DENSE);
}

TEST(attention_at_the_size_of_a_model, 0) {
  check_plain((sparse_shape){1, 4000, 128, 576, 512, 2048});
}

TEST(attention_of_many_queries, GPU_ONLY) {
  check_masked((sparse_shape){150, 2000, 128, 576, 512, 200}, DENSE);
  check_masked((sparse_shape){300, 2000, 33, 512, 512, 330}, DENSE);
  check_masked((sparse_shape){24, 32768, 64, 576, 512, 2048}, DENSE);
  check_masked((sparse_shape){70000, 50, 1, 16, 16, 5}, DENSE);
}

TEST(attention_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++) {
    check_masked((sparse_shape){7, 90, 5, 576, 512, 70}, arrangement);
    check_masked((sparse_shape){7, 90, 5, 45, 21, 70}, arrangement);
  }
}

TEST(attention_of_broadcast_inputs, 0) {
  fm_sparse_attention_args args = sparse_args((sparse_shape){5, 90, 4, 512, 512, 70});
  args.indices = tensor_take_rows(&args.indices, (int64_t[5]){0}, 5);
  add_lengths(&args);
  add_sink(&args);
  fill(&args.lengths, 66);
  fill(&args.sink, 4);
  check_attention(&args, BROADCAST);
}

TEST(attention_without_lse, 0) {
  fm_sparse_attention_args args = sparse_args((sparse_shape){3, 90, 5, 576, 512, 70});
  args.lse = (fm_tensor){0};
  add_sink(&args);
  check_attention(&args, DENSE);
}

TEST(attention_to_nothing_is_zero, QUICK) {
  check_masked((sparse_shape){3, 0, 5, 576, 512, 70}, DENSE);
  check_masked((sparse_shape){3, 9, 5, 576, 512, 0}, DENSE);
  check_masked((sparse_shape){0, 9, 5, 576, 512, 70}, DENSE);
}

/* Query t's only valid index is at place 64 t; the last query has none. */
TEST(attention_skips_whole_tiles_of_invalid_indices, 0) {
  fm_sparse_attention_args args = sparse_args((sparse_shape){6, 9, 2, 576, 512, 257});
  fill(&args.indices, -1);
  for (int64_t t = 0; t < 5; t++)
    set(&args.indices, t * 257 + t * 64, (double)t + 1);
  check_attention(&args, DENSE);
  add_sink(&args);
  check_attention(&args, DENSE);
}

TEST(attention_counts_duplicates, 0) { check_plain((sparse_shape){3, 2, 5, 576, 512, 130}); }

/* The lists name odd rows, and past their lengths row 0, where kernels point masked loads. */
TEST(attention_ignores_nan_in_unnamed_rows, 0) {
  fm_sparse_attention_args args = sparse_args((sparse_shape){9, 100, 5, 576, 512, 150});
  add_invalid_indices(&args);
  add_lengths(&args);
  for (int64_t i = 0; i < element_count(&args.indices); i++) {
    const int64_t row = named_slot(list_in(&args, 0), i / 150, i % 150);
    if (row >= 0)
      set(&args.indices, i, (double)(row | 1));
    else if ((double)(i % 150) >= get(&args.lengths, i / 150))
      set(&args.indices, i, 0);
  }
  for (int64_t row = 0; row < 100; row += 2)
    set_row(&args.kv, row, row % 4 ? INFINITY : NAN);
  check_attention(&args, DENSE);
}

TEST(attention_with_extreme_sinks, 0) {
  const double sinks[] = {-INFINITY, -3e38, -1e4, -100, 0, 30, 80, 100, 1e4, 3e38, INFINITY};
  fm_sparse_attention_args args = sparse_args((sparse_shape){6, 90, COUNT(sinks), 512, 512, 70});
  add_lengths(&args);
  add_sink(&args);
  for (int h = 0; h < COUNT(sinks); h++)
    set(&args.sink, h, sinks[h]);
  check_attention(&args, DENSE);
}

/* Logits step by `scale` every eight places: up for even heads and down for odd ones. */
TEST(attention_with_rising_and_falling_logits, 0) {
  const double scales[] = {0.01, 0.26, 1, 3, 20};
  fm_sparse_attention_args args = sparse_args((sparse_shape){1, 640, 6, 576, 512, 640});
  fill(&args.q, 0);
  for (int64_t h = 0; h < 6; h++)
    set(&args.q, h * 576 + 575, h % 2 ? -1 : 1);
  for (int64_t j = 0; j < 640; j++) {
    set(&args.indices, j, (double)j);
    set(&args.kv, j * 576 + 575, floor((double)j / 8) + 20);
  }
  for (int i = 0; i < COUNT(scales); i++) {
    args.scale = scales[i];
    check_attention(&args, DENSE);
  }
}

/* Integers keep the dot products exact, which large scales would otherwise magnify errors in. */
TEST(attention_with_negative_and_extreme_scales, 0) {
  const double scales[] = {-0.04, -3, 1e-30, 100, 1e4, 1e9, -1e20, 1e30};
  fm_sparse_attention_args args = sparse_args((sparse_shape){7, 200, 3, 576, 512, 140});
  fill_integers(&args.q, -2, 2);
  fill_integers(&args.kv, -2, 2);
  add_invalid_indices(&args);
  add_lengths(&args);
  for (int i = 0; i < COUNT(scales); i++) {
    args.scale = scales[i];
    check_attention(&args, DENSE);
  }
}

TEST(attention_in_unequal_halves_merges_to_one_pass, 0) {
  const fm_sparse_attention_args whole = sparse_args((sparse_shape){1, 300, 4, 576, 512, 200});
  const fm_sparse_attention_args *parts[2];
  for (int part = 0; part < 2; part++) {
    fm_sparse_attention_args *args = with_own_outputs(&sparse_attention_op, &whole);
    args->indices = tensor_copy(&whole.indices);
    for (int64_t j = part ? 0 : 37; j < (part ? 37 : 200); j++)
      set(&args->indices, j, -1);
    parts[part] = args;
  }
  FOR_EACH_BACKEND(0) {
    run(&sparse_attention_op, &whole, DENSE);
    run(&sparse_attention_op, parts[0], DENSE);
    run(&sparse_attention_op, parts[1], DENSE);
    const truth merged = truth_for(&whole.out);
    for (int64_t i = 0; i < element_count(&whole.out); i++)
      for (int part = 0; part < 2; part++)
        merged.values[i] += get(&parts[part]->out, i) *
                            exp(get(&parts[part]->lse, i / 512) - get(&whole.lse, i / 512));
    expect_close_rows("out", &whole.out, merged, 6e-3); /* both sides are rounded */
  }
}

static fm_tensor normal_f32(const fm_tensor *like) {
  const fm_tensor tensor = tensor_new(FM_F32, like->ndim, like->shape);
  fill_normal(&tensor);
  return tensor;
}

TEST(attention_in_f32, QUICK) {
  const int widths[][2] = {{1, 1}, {33, 17}, {576, 512}, {1024, 1024}};
  for (int i = 0; i < COUNT(widths); i++) {
    fm_sparse_attention_args args =
        sparse_args((sparse_shape){6, 90, 5 + 3 * i, widths[i][0], widths[i][1], 75});
    args.q = normal_f32(&args.q);
    args.kv = normal_f32(&args.kv);
    args.out = normal_f32(&args.out);
    if (i % 2) {
      args.extra_kv = normal_f32(&args.kv);
      args.extra_indices = tensor_copy(&args.indices);
    }
    add_masks_and_sink(&args);
    check_attention(&args, (layout)i);
  }
}
