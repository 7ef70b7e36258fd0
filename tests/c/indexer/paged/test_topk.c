#include "fixture.h"

#include "core/examples.h"
#include "harness/gpu.h"
#include "topk/distributions.h"

static void check_ragged(paged_shape shape, topk_case options) {
  const scope begun = scope_begin();
  const paged_inputs in = make_ragged(paged_normal(shape));
  check_paged_topk(&in, options);
  scope_end(begun);
}

TEST(paged_topk_of_a_small_case, QUICK) {
  for (int i = 0; i < PAIRINGS; i++)
    check_ragged((paged_shape){pairings[i], 2, 2, 32, 128, 64, 400}, (topk_case){.topk = 50});
  check_ragged((paged_shape){{FP8, FP8}, 1, 1, 2, 128, 64, 9000}, (topk_case){.topk = 512});
}

TEST(paged_topk_with_every_option, 0) {
  check_ragged((paged_shape){{FP8, FP8}, 7, 2, 2, 128, 3, 300},
               (topk_case){.topk = 70, .every_option = true});
  check_ragged((paged_shape){{FP4, FP4}, 2, 2, 2, 128, 100, 3000},
               (topk_case){.topk = 2048, .every_option = true});
}

TEST(paged_topk_for_every_k, 0) {
  const int sizes[] = {0, 1, 2, 33, 512, 1000, 1024, 2048, 2559, 2560, 9000};
  const paged_inputs in =
      make_ragged(paged_normal((paged_shape){{FP8, FP8}, 1, 2, 1, 128, 64, 2560}));
  for (int i = 0; i < COUNT(sizes); i++)
    check_paged_topk(&in, (topk_case){.topk = sizes[i]});
}

TEST(paged_topk_at_every_shape, 0) {
  const int head_counts[] = {1, 16, 32, 33, 64, 128, 130};
  const int page_sizes[] = {1, 3, 4, 16, 64, 100, 256};
  const int dims[] = {128, 32, 128, 64, 128, 160};
  for (int i = 0; i < PAIRINGS; i++)
    for (int h = 0; h < COUNT(head_counts); h++)
      check_ragged((paged_shape){pairings[i], 2, 1 + (i + h) % 3, head_counts[h], dims[(i + h) % 6],
                                 page_sizes[(2 * i + h) % 7], 200},
                   (topk_case){.topk = 40});
}

TEST(paged_topk_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    check_ragged((paged_shape){pairings[arrangement], 3, 2, 5, 128, 16, 300},
                 (topk_case){.topk = 101, .layout = arrangement});
}

TEST(paged_topk_of_lengths_about_k, 0) {
  const paged_inputs in = paged_normal((paged_shape){{FP8, FP8}, 1, 8, 2, 128, 64, 700});
  set_sequence_length(&in, 0, 516);
  poison_unused(&in);
  check_paged_topk(&in, (topk_case){.topk = 512, .every_option = true});
}

/* With k past the number of keys that exist, a masked one would have room. */
TEST(paged_topk_never_selects_a_masked_key, QUICK) {
  for (int i = 0; i < PAIRINGS; i++) {
    paged_inputs in = paged_normal((paged_shape){pairings[i], 3, 3, 2, 128, i % 2 ? 3 : 64, 600});
    scramble_sequences(&in);
    invalidate_pages(&in);
    poison_unused(&in);
    check_paged_topk(&in, (topk_case){.topk = i % 2 ? 64 : 500});
  }
}

/* Scores that equal the keys' scales, and twice their negatives for every fourth query. */
static paged_inputs steered(paged_shape shape, double (*score)(int64_t position, int64_t keys)) {
  paged_inputs in = paged_integers(shape);
  in.q = vectors_new(FP8, query_count(&in), shape.heads, shape.dim);
  in.q.scales = (fm_tensor){0};
  for (int64_t t = 0; t < query_count(&in); t++) {
    set(&in.q.elements, t * shape.heads * shape.dim, 1);
    set(&in.weights, t * shape.heads, t % 4 == 3 ? -2 : 1);
  }
  for (int64_t t = 0; t < query_count(&in); t += shape.next_n)
    for (int64_t s = 0; s < in.columns; s++) {
      const int64_t slot = slot_in(paged_map(&in), t, s);
      set(&in.keys.elements, slot * shape.dim, 1);
      set(&in.keys.scales, slot, score(s, in.columns));
    }
  return in;
}

/* Query 3 doubles these, so that they overflow. */
static double huge_or_nan(int64_t s, int64_t keys) {
  return s % 9 == 0 ? (double)(keys - s) : s % 3 ? 3e38 : NAN;
}

TEST(paged_topk_selects_real_minus_infinity_and_nan, 0) {
  const int sizes[] = {100, 300, 650, 1000};
  const paged_inputs in = steered((paged_shape){{FP8, FP8}, 1, 4, 1, 128, 16, 1000}, huge_or_nan);
  invalidate_pages(&in);
  check_exact_paged_scores(&in, DENSE);
  for (int i = 0; i < COUNT(sizes); i++)
    check_paged_topk(&in, (topk_case){.topk = sizes[i]});
}

static void check_every_distribution(paged_shape shape, int topk) {
  for (const distribution *scores = distributions; scores->name; scores++) {
    const scope begun = scope_begin();
    const paged_inputs in = steered(shape, scores->score);
    check_paged_topk(&in, (topk_case){.topk = topk, .note = scores->name});
    scope_end(begun);
  }
}

TEST(paged_topk_of_every_distribution, 0) {
  check_every_distribution((paged_shape){{FP8, FP8}, 1, 4, 1, 32, 64, 2000}, 200);
}

TEST(paged_topk_of_every_distribution_in_long_rows, GPU_ONLY) {
  check_every_distribution((paged_shape){{FP8, FP8}, 1, 4, 1, 128, 64, 32768}, 2048);
  check_every_distribution((paged_shape){{FP8, FP8}, 1, 4, 1, 128, 64, 40000}, 2048);
}

TEST(paged_topk_of_empty_sequences_reads_no_key, 0) {
  const paged_inputs in = paged_normal((paged_shape){{FP4, FP4}, 32, 1, 64, 128, 1, 1});
  fill(&in.lengths, 0);
  poison_unused(&in);
  check_paged_topk(&in, (topk_case){.topk = 512});
  const fm_paged_indexer_topk_args args = paged_topk_args(&in, 512, false);
  FOR_EACH_BACKEND(0) {
    const call *prepared = prepare_example(&paged_topk_op, &args, (call_options){0});
    fm_paged_indexer_topk_args *placed = prepared->args;
    if (!backend_is_gpu())
      placed->cache.data = placed->block_table.data = unreadable_page();
    EXPECT_OK(call_launch(prepared));
    expect_plain_result(prepared, &args, "with unreadable pages");
  }
}

/* Threads split the long sequences, and take the short ones whole. */
TEST(paged_topk_of_ragged_lengths_on_any_number_of_threads, CPU_ONLY) {
  const int lengths[] = {40, 4000, 0, 700, 9, 2500, 300};
  const paged_inputs in =
      paged_normal((paged_shape){{FP4, FP4}, COUNT(lengths), 5, 1, 32, 16, 4000});
  for (int b = 0; b < COUNT(lengths); b++)
    set_sequence_length(&in, b, lengths[b]);
  check_paged_topk(&in, (topk_case){.topk = 300});
  const fm_paged_indexer_topk_args args = paged_topk_args(&in, 300, true);
  FOR_EACH_BACKEND(paged_work(&in) * 9)
    for (int threads = 1; threads <= 27; threads *= 3) {
      const call *prepared =
          prepare_example(&paged_topk_op, &args, (call_options){.threads = threads});
      describe_variant("%d threads", threads);
      EXPECT_OK(call_launch(prepared));
      expect_plain_result(prepared, &args, "against the default thread count");
    }
}

TEST(paged_topk_of_a_long_sequence, 0) {
  check_ragged((paged_shape){{FP4, FP4}, 1, 1, 1, 32, 256, 200000}, (topk_case){.topk = 2048});
}

TEST(paged_topk_for_every_next_n, GPU_ONLY) {
  const int sizes[] = {512, 1000, 1024, 2048};
  for (int next_n = 1; next_n <= 8; next_n++)
    check_ragged(
        (paged_shape){pairings[next_n % PAIRINGS], 3, next_n, next_n % 3 ? 64 : 32, 128, 64, 9000},
        (topk_case){.topk = sizes[next_n % 4]});
}

/* The second has more than 256 MiB of scores. */
TEST(paged_topk_of_large_batches, GPU_ONLY) {
  check_ragged((paged_shape){{FP8, FP8}, 2, 1, 64, 128, 64, 200000}, (topk_case){.topk = 20000});
  check_ragged((paged_shape){{FP8, FP8}, 130, 3, 32, 128, 64, 200000}, (topk_case){.topk = 2048});
  check_ragged((paged_shape){{FP4, FP4}, 2, 1500, 64, 128, 256, 30000}, (topk_case){.topk = 512});
  check_ragged((paged_shape){{FP8, FP8}, 70000, 1, 1, 128, 4, 40}, (topk_case){.topk = 16});
  paged_inputs in = paged_normal((paged_shape){{BF16, BF16}, 20, 200, 4, 128, 16, 20000});
  scramble_sequences(&in);
  invalidate_pages(&in);
  check_paged_topk(&in, (topk_case){.topk = 300});
}

/* The workspace cannot hold these scores, even packed, so only candidates are kept. */
TEST(paged_topk_of_a_prefill_with_more_scores_than_fit, GPU_ONLY) {
  for (int heads = 32; heads <= 64; heads *= 2) {
    const scope begun = scope_begin();
    const paged_inputs in =
        paged_normal((paged_shape){{FP8, FP8}, 3, 700, heads, 128, heads / 2, 50000});
    fill_integers(&in.lengths, 40000, 50000);
    for (int64_t t = 0; t < query_count(&in); t += 97)
      set(&in.lengths, t, (double)random_between(0, 3000));
    invalidate_pages(&in);
    check_paged_topk(&in, (topk_case){.topk = 2048, .every_option = true});
    scope_end(begun);
  }
}

/* The workspace holds no row of this width for each query. */
TEST(paged_topk_of_mostly_short_sequences_in_a_wide_table, GPU_ONLY) {
  const paged_inputs in = paged_normal((paged_shape){{FP8, FP8}, 4, 300, 2, 128, 64, 70000});
  fill_integers(&in.lengths, 0, 3000);
  for (int64_t t = 0; t < query_count(&in); t += 7)
    set(&in.lengths, t, (double)(t % 2 ? 55904 + t % 3 : random_between(0, 70000)));
  invalidate_pages(&in);
  check_paged_topk(&in, (topk_case){.topk = 1024, .every_option = true});
}

/* One graph meets lengths from nothing to the whole table, and its own used workspace. */
TEST(paged_topk_replays_as_the_lengths_change, GPU_ONLY) {
  const paged_inputs in = paged_normal((paged_shape){{FP8, FP8}, 9, 2, 64, 128, 64, 40000});
  const fm_paged_indexer_topk_args args = paged_topk_args(&in, 2048, true);
  const int longest[] = {100, 40000, 0, 2049, 60000, 7000};
  FOR_EACH_BACKEND(0) {
    const call *prepared = prepare_example(&paged_topk_op, &args, (call_options){0});
    gpu_capture_begin(prepared->context.stream);
    EXPECT_OK(call_launch(prepared));
    void *graph = gpu_capture_end(prepared->context.stream);
    for (int i = 0; i < COUNT(longest); i++) {
      fill_integers(&args.lengths, 0, longest[i]);
      call_store(prepared, &args);
      gpu_replay(graph, prepared->context.stream);
      expect_plain_result(prepared, &args, "replayed from a graph");
    }
  }
}

TEST(paged_topk_workspace_is_bounded, GPU_ONLY) {
  FOR_EACH_BACKEND(0)
    for (int64_t queries = 1; queries <= 1 << 30; queries *= 32)
      for (int64_t keys = 64; keys <= 1 << 22; keys *= 16)
        for (int64_t topk = 1; topk <= 1 << 22; topk *= 2048) {
          const fm_paged_indexer_topk_args args = {
              .struct_size = sizeof args,
              .q = {.dtype = FM_E4M3, .ndim = 3, .shape = {queries, 64, 128}},
              .cache = {.dtype = FM_U8, .ndim = 3, .shape = {100000, 64, 132}},
              .weights = {.dtype = FM_F32, .ndim = 2, .shape = {queries, 64}},
              .block_table = {.dtype = FM_I32, .ndim = 2, .shape = {queries, keys / 64}},
              .lengths = {.dtype = FM_I32, .ndim = 1, .shape = {queries}},
              .indices = {.dtype = FM_I32, .ndim = 2, .shape = {queries, topk}}};
          const fm_context context = backend_context();
          size_t bytes = 0;
          describe_variant("T=%" PRId64 " keys=%" PRId64 " k=%" PRId64, queries, keys, topk);
          EXPECT_OK(fm_paged_indexer_topk_workspace(&args, &context, &bytes));
          EXPECT(bytes <= (size_t)256 << 20);
        }
}
