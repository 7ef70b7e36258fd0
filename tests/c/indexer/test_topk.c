#include "fixture.h"

static void check_ragged(indexer_shape shape, topk_case options) {
  const scope begun = scope_begin();
  indexer_inputs in = normal_inputs(shape);
  add_ragged_ranges(&in);
  check_topk(&in, options);
  scope_end(begun);
}

static void check_causal(indexer_shape shape, int topk) {
  const scope begun = scope_begin();
  indexer_inputs in = normal_inputs(shape);
  add_causal_ranges(&in);
  check_topk(&in, (topk_case){.topk = topk, .note = "causal"});
  scope_end(begun);
}

/* Query 0 sees every key, and the others nearly all. */
static void check_distribution(indexer_shape shape, int topk, const distribution *scores) {
  const scope begun = scope_begin();
  indexer_inputs in = steered_inputs(shape, scores);
  for (int64_t t = 1; t < shape.queries; t++)
    set_range(&in, t, random_between(0, 300), shape.keys - random_between(0, 300));
  check_topk(&in, (topk_case){.topk = topk, .note = scores->name});
  scope_end(begun);
}

static void check_every_distribution(indexer_shape shape, int topk) {
  for (const distribution *scores = distributions; scores->name; scores++)
    check_distribution(shape, topk, scores);
}

TEST(topk_of_a_small_case, QUICK) {
  check_ragged((indexer_shape){FM_E4M3, 1, 300, 64, 128}, (topk_case){.topk = 16});
  check_ragged((indexer_shape){FM_BF16, 11, 1000, 32, 64}, (topk_case){.topk = 100});
  check_distribution((indexer_shape){FM_E4M3, 4, 9000, 2, 32}, 64, named("rising"));
}

TEST(topk_with_every_option, 0) {
  check_ragged((indexer_shape){FM_E4M3, 12, 900, 2, 32},
               (topk_case){.topk = 200, .every_option = true});
  check_ragged((indexer_shape){FM_BF16, 7, 20000, 4, 32},
               (topk_case){.topk = 2048, .every_option = true});
}

TEST(topk_for_every_k, 0) {
  const int sizes[] = {0, 1, 2, 31, 33, 512, 1000, 1024, 2048, 5000, 20000, 23999, 24000, 30000};
  for (int i = 0; i < COUNT(sizes); i++)
    check_ragged((indexer_shape){FM_E4M3, 6, 24000, 1, 32}, (topk_case){.topk = sizes[i]});
}

TEST(topk_at_every_shape, 0) {
  const int head_counts[] = {1, 7, 16, 32, 33, 64, 96, 128, 130};
  const int dims[] = {32, 64, 128, 50};
  for (int h = 0; h < COUNT(head_counts); h++)
    for (int d = 0; d < COUNT(dims); d++)
      for (int fp8 = 0; fp8 < 2; fp8++)
        check_ragged((indexer_shape){fp8 ? FM_E4M3 : FM_BF16, (int)random_between(1, 18), 290,
                                     head_counts[h], dims[d]},
                     (topk_case){.topk = 40});
}

TEST(topk_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    check_ragged((indexer_shape){FM_E4M3, 13, 700, 5, 64},
                 (topk_case){.topk = 101, .layout = arrangement});
}

TEST(topk_without_optional_tensors, 0) {
  indexer_inputs in = normal_inputs((indexer_shape){FM_BF16, 5, 5000, 2, 32});
  in.k_scale = (fm_tensor){0};
  check_topk(&in, (topk_case){.topk = 512});
}

TEST(topk_of_ranges_about_as_long_as_k, 0) {
  indexer_inputs in = normal_inputs((indexer_shape){FM_E4M3, 9, 1200, 2, 32});
  for (int64_t t = 0; t < 9; t++)
    set_range(&in, t, 77 * t, 77 * t + 508 + t);
  check_topk(&in, (topk_case){.topk = 512, .every_option = true});
}

TEST(topk_of_nothing_is_padding, QUICK) {
  check_ragged((indexer_shape){FM_E4M3, 3, 0, 64, 128}, (topk_case){.topk = 5});
  check_ragged((indexer_shape){FM_E4M3, 0, 9, 64, 128}, (topk_case){.topk = 5});
  indexer_inputs in = normal_inputs((indexer_shape){FM_E4M3, 32, 8, 64, 128});
  fill(&in.k, NAN);
  for (int64_t t = 0; t < 32; t++)
    set_range(&in, t, t / 4, t / 4);
  check_topk(&in, (topk_case){.topk = 512, .note = "every range empty"});
}

TEST(topk_of_empty_ranges_reads_no_key, CPU_ONLY) {
  indexer_inputs in = normal_inputs((indexer_shape){FM_E4M3, 32, 8, 64, 128});
  for (int64_t t = 0; t < 32; t++)
    set_range(&in, t, t / 4, t / 4);
  const fm_indexer_topk_args args = topk_args(&in, 512, false);
  const fm_tensor padding = tensor_copy(&args.indices);
  fill(&padding, -1);
  FOR_EACH_BACKEND(0) {
    const call *prepared = call_prepare(&indexer_topk_op, &args, (call_options){0});
    fm_indexer_topk_args *placed = prepared->args;
    placed->k.data = placed->k_scale.data = unreadable_page();
    EXPECT_OK(call_launch(prepared));
    call_collect(prepared, &args);
    expect_same_bits("indices", &args.indices, &padding);
  }
}

TEST(topk_ignores_better_keys_outside_the_range, 0) {
  indexer_inputs in = integer_inputs((indexer_shape){FM_E4M3, 9, 6000, 3, 32});
  for (int64_t t = 0; t < 9; t++)
    set_range(&in, t, 70 + t, 5401 - t);
  for (int64_t s = 0; s < 6000; s++)
    if (s < 70 || s > 5400)
      set(&in.k_scale, s, s % 2 ? NAN : 1e30);
  check_topk(&in, (topk_case){.topk = 300});
}

TEST(topk_of_every_distribution, 0) {
  check_every_distribution((indexer_shape){FM_BF16, 4, 2000, 1, 32}, 100);
  check_every_distribution((indexer_shape){FM_E4M3, 4, 32768, 1, 32}, 2048);
}

/* The portable back end has a kernel of its own for these, whose lists fill at different times. */
TEST(topk_of_long_rows_under_many_heads, 0) {
  check_distribution((indexer_shape){FM_E4M3, 9, 24000, 20, 32}, 100, named("rising"));
  check_distribution((indexer_shape){FM_BF16, 9, 24000, 20, 32}, 100, named("mostly NaN"));
  check_ragged((indexer_shape){FM_E4M3, 13, 24000, 50, 32}, (topk_case){.topk = 700});
}

/* Fewer numbers than k, so that NaN is selected. */
TEST(topk_ranks_nan_last, 0) {
  check_distribution((indexer_shape){FM_BF16, 4, 4096, 2, 32}, 512, named("mostly NaN"));
  check_distribution((indexer_shape){FM_BF16, 4, 4096, 2, 32}, 512, named("NaN and infinities"));
}

/* The same scores in each case, so the comparison with a sort pins the same bytes. */
TEST(topk_of_tied_zeros_does_not_depend_on_the_batch, 0) {
  check_distribution((indexer_shape){FM_E4M3, 1, 8192, 1, 32}, 2048, named("mostly zero"));
  check_distribution((indexer_shape){FM_E4M3, 65, 8192, 1, 32}, 2048, named("mostly zero"));
  indexer_inputs in =
      steered_inputs((indexer_shape){FM_E4M3, 2, 200000, 1, 32}, named("mostly zero"));
  set_range(&in, 0, 0, 8192);
  check_topk(&in, (topk_case){.topk = 2048, .note = "beside a far longer row"});
}

TEST(topk_of_tied_zeros_repeats, 0) {
  const indexer_inputs in =
      steered_inputs((indexer_shape){FM_E4M3, 1, 8192, 1, 32}, named("mostly zero"));
  const fm_indexer_topk_args args = topk_args(&in, 2048, false);
  FOR_EACH_BACKEND(0) {
    run(&indexer_topk_op, &args, DENSE);
    const void *first = with_own_outputs(&indexer_topk_op, &args);
    for (int replay = 0; replay < 12; replay++)
      if (run(&indexer_topk_op, &args, DENSE))
        expect_same_outputs(&indexer_topk_op, &args, first, "a later run against the first");
  }
}

TEST(topk_writes_every_one_of_many_distant_rows, 0) {
  indexer_inputs in = normal_inputs((indexer_shape){FM_E4M3, 8193, 12, 1, 32});
  add_ragged_ranges(&in);
  const fm_indexer_topk_args args = topk_args(&in, 8, false);
  check_topk(&in, (topk_case){.topk = 8});
  FOR_EACH_BACKEND(0) {
    const void *distant = with_own_outputs(&indexer_topk_op, &args);
    if (run(&indexer_topk_op, &args, DENSE) &&
        run_with(&indexer_topk_op, distant, (call_options){.layout = FAR, .only = "indices"}))
      expect_same_outputs(&indexer_topk_op, distant, &args, "distant rows against dense ones");
  }
}

TEST(topk_for_one_to_eight_queries, GPU_ONLY) {
  const int sizes[] = {512, 1000, 1024, 2048};
  for (int queries = 1; queries <= 8; queries++)
    check_causal((indexer_shape){FM_E4M3, queries, 20000, 64, 128}, sizes[queries % 4]);
}

TEST(topk_of_packed_requests_of_which_some_need_no_score, 0) {
  indexer_inputs in = normal_inputs((indexer_shape){FM_E4M3, 90, 3000, 2, 32});
  for (int64_t t = 0; t < 90; t++)
    set_range(&in, t, t / 30 * 100, t / 30 * 100 + (t < 30 ? 0 : t < 60 ? 20 : 2000) + t);
  check_topk(&in, (topk_case){.topk = 64, .every_option = true});
}

TEST(topk_of_a_million_keys, GPU_ONLY) {
  check_causal((indexer_shape){FM_E4M3, 3, 1 << 20, 32, 32}, 2048);
  check_distribution((indexer_shape){FM_E4M3, 1, 1 << 20, 1, 32}, 20000, named("rising"));
  check_distribution((indexer_shape){FM_E4M3, 1150, 1 << 20, 64, 32}, 2048, named("rising ties"));
}

TEST(topk_of_every_distribution_in_a_large_batch, GPU_ONLY) {
  check_every_distribution((indexer_shape){FM_E4M3, 1200, 24000, 33, 32}, 512);
  check_every_distribution((indexer_shape){FM_E4M3, 1050, 16000, 32, 32}, 512);
}

TEST(topk_of_large_batches, GPU_ONLY) {
  check_causal((indexer_shape){FM_E4M3, 4200, 20000, 64, 128}, 2048);
  check_ragged((indexer_shape){FM_BF16, 2300, 30000, 32, 64}, (topk_case){.topk = 1000});
  check_ragged((indexer_shape){FM_E4M3, 150, 100000, 128, 32}, (topk_case){.topk = 5000});
  check_ragged((indexer_shape){FM_E4M3, 500, 100000, 8, 32}, (topk_case){.topk = 20000});
  check_ragged((indexer_shape){FM_E4M3, 70000, 300, 2, 32}, (topk_case){.topk = 16});
}

static size_t workspace_for(int64_t queries, int64_t keys, int64_t topk) {
  const fm_indexer_topk_args args = {
      .struct_size = sizeof args,
      .q = {.dtype = FM_E4M3, .ndim = 3, .shape = {queries, 64, 128}},
      .k = {.dtype = FM_E4M3, .ndim = 2, .shape = {keys, 128}},
      .weights = {.dtype = FM_F32, .ndim = 2, .shape = {queries, 64}},
      .indices = {.dtype = FM_I32, .ndim = 2, .shape = {queries, topk}}};
  fm_context context = backend_context();
  context.threads = 64;
  size_t bytes = 0;
  EXPECT_OK(fm_indexer_topk_workspace(&args, &context, &bytes));
  describe_variant("T=%" PRId64 " S=%" PRId64 " k=%" PRId64 ": %zu bytes", queries, keys, topk,
                   bytes);
  return bytes;
}

TEST(topk_workspace_is_bounded, 0) {
  const size_t bound = (size_t)256 << 20;
  FOR_EACH_BACKEND(0) {
    EXPECT(workspace_for(4096, 1 << 20, 2048) <= bound);
    for (int64_t queries = 1; queries <= 1 << 20; queries *= 16) {
      const size_t at_topk = workspace_for(queries, 2048, 2048);
      for (int64_t keys = 4096; keys <= 1 << 30; keys *= 4)
        EXPECT(workspace_for(queries, keys, 2048) <= at_topk);
      for (int64_t topk = 1; backend_is_gpu() && topk <= 1 << 22; topk *= 4)
        EXPECT(workspace_for(queries, 1 << 24, topk) <= bound);
    }
  }
}
