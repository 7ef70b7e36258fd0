/* A top-k among candidate blocks, against a stable sort of the same back end's scores. */
#include "fixture.h"

#include "core/examples.h"
#include "paged/fixture.h"

typedef struct blocks_case {
  int topk, count, size;
  layout layout;
} blocks_case;

static void check_flat(const indexer_inputs *in, blocks_case of) {
  const scope begun = scope_begin();
  const int64_t queries = in->q.shape[0], keys = in->k.shape[0], size = of.size ? of.size : 8;
  fm_indexer_topk_args args = topk_args(in, of.topk, true);
  args.candidates = mixed_candidates(queries, of.count, keys / size);
  args.candidate_size = of.size;
  const selection best =
      sample_rows(among_candidates(map_of(in), &args.candidates, size), queries, keys, of.topk);
  const indexer_inputs sample = take_queries(in, best.rows, best.count);
  const fm_indexer_scores_args scores = scores_args(&sample);
  describe_inputs(in, layout_name(of.layout));
  FOR_EACH_BACKEND(3 * indexer_work(in) + (double)(queries * keys * of.count)) {
    if (run(&indexer_scores_op, &scores, DENSE))
      select_by_sorting(&best, &scores.scores);
    for (int options = 0; options <= 2; options++) {
      args.sorted = options == 1;
      args.relative = options > 0;
      describe_variant("k=%d n=%d size=%d options=%d", of.topk, of.count, of.size, options);
      if (run(&candidate_topk_op, &args, of.layout))
        expect_selection((topk_result){args.indices, args.values, args.sorted,
                                       options ? FROM_START : AS_POSITIONS},
                         &best);
    }
  }
  scope_end(begun);
}

static void check_paged(const paged_inputs *in, blocks_case of) {
  const scope begun = scope_begin();
  fm_paged_indexer_topk_args args = paged_topk_args(in, of.topk, true);
  args.candidates = mixed_candidates(query_count(in), of.count, table_keys(in) / of.size);
  args.candidate_size = of.size;
  const key_map map = among_candidates(paged_map(in), &args.candidates, of.size);
  const selection best = sample_rows(map, query_count(in), table_keys(in), of.topk);
  const paged_inputs sample = take_paged_queries(in, best.rows, best.count);
  const fm_paged_indexer_scores_args scores = paged_scores_args(&sample);
  describe_paged(in, layout_name(of.layout));
  FOR_EACH_BACKEND(3 * paged_work(in)) {
    if (run(&paged_scores_op, &scores, DENSE))
      select_by_sorting(&best, &scores.scores);
    for (int options = 0; options <= 2; options++) {
      args.sorted = !options;
      args.slots = options == 1;
      describe_variant("k=%d n=%d size=%d options=%d", of.topk, of.count, of.size, options);
      if (run(&paged_candidate_topk_op, &args, of.layout))
        expect_selection((topk_result){args.indices, args.values, !options,
                                       args.slots ? AS_SLOTS : AS_POSITIONS},
                         &best);
    }
  }
  scope_end(begun);
}

TEST(candidates_in_a_small_case, QUICK) {
  for (int i = 0; i < PAIRINGS; i++) {
    const paged_inputs in =
        make_ragged(paged_normal((paged_shape){pairings[i], 1, 3, 32, 128, 64, 300}));
    check_paged(&in, (blocks_case){50, 25, 8, DENSE});
  }
  indexer_inputs in = normal_inputs((indexer_shape){FM_E4M3, 6, 500, 4, 32});
  add_ragged_ranges(&in);
  check_flat(&in, (blocks_case){60, 33, 0, DENSE});
}

TEST(candidates_of_any_number_and_size, 0) {
  const int cases[][3] = {{10, 0, 8},   {0, 5, 8},    {7, 1, 1},     {40, 600, 1},
                          {700, 50, 7}, {30, 3, 200}, {30, 2, 65536}};
  for (int i = 0; i < COUNT(cases); i++) {
    indexer_inputs in = normal_inputs((indexer_shape){i % 2 ? FM_BF16 : FM_E4M3, 12, 777, 2, 20});
    add_ragged_ranges(&in);
    if (i % 3 == 0)
      in.k_scale = (fm_tensor){0};
    else if (i % 3 == 1)
      in.k_scale = tensor_as(&in.k_scale, FM_BF16);
    check_flat(&in,
               (blocks_case){cases[i][0], cases[i][1], cases[i][2], (layout)(i % (REVERSED + 1))});
  }
}

/* Of more than 48 queries, Hopper scores the union of up to four neighbours' blocks, if their keys
 * start together. In a prefill, those that list all their blocks go to another kernel. */
TEST(candidates_of_neighbouring_queries, 0) {
  const int cases[][4] = {{32, 2, 25, 64}, {5, 13, 4, 8}, {40, 1, 49, 16}, {3, 17, 3, 64},
                          {32, 2, 3, 64},  {64, 3, 2, 8}, {100, 3, 2, 8}}; /* H, B, n, page_size */
  for (int i = 0; i < COUNT(cases); i++) {
    const int *c = cases[i];
    paged_inputs paged = paged_normal((paged_shape){pairings[0], c[1], c[2], c[0], 128, c[3], 200});
    if (i % 3)
      scramble_sequences(&paged);
    if (i % 3 == 2 || i == 1)
      invalidate_pages(&paged);
    poison_unused(&paged);
    check_paged(&paged,
                (blocks_case){i % 4 == 1 ? 400 : 50, i ? 20 : 32, 8, i == 3 ? PADDED : DENSE});
    indexer_inputs flat = normal_inputs((indexer_shape){FM_E4M3, c[1] * c[2], 203, c[0], 128});
    if (i > 0)
      add_ragged_ranges(&flat);
    if (i % 3 == 2)
      flat.k_scale = (fm_tensor){0};
    check_flat(&flat, (blocks_case){40, i ? 20 : 33, 8, i % 3 == 1 ? REVERSED : DENSE});
  }
}

/* Flat FP4 keys have the scores of a sequence whose pages are in order. */
static void check_flat_fp4(paged_inputs in, layout arrangement) {
  for (int64_t page = 0; page < in.block_table.shape[1]; page++)
    set(&in.block_table, page, (double)page);
  fill_integers(&in.lengths, 0, table_keys(&in));
  const int64_t queries = query_count(&in);
  const fm_indexer_topk_args args = {.struct_size = sizeof args,
                                     .q = in.q.elements,
                                     .k = in.keys.elements,
                                     .weights = in.weights,
                                     .q_scale = in.q.scales,
                                     .k_scale = in.keys.scales,
                                     .ends = in.lengths,
                                     .indices = TENSOR(FM_I32, queries, 30),
                                     .values = TENSOR(FM_F32, queries, 30),
                                     .candidates =
                                         mixed_candidates(queries, 20, table_keys(&in) / 8)};
  const key_map map = among_candidates(paged_map(&in), &args.candidates, 8);
  const selection best = sample_rows(map, queries, table_keys(&in), 30);
  const paged_inputs sample = take_paged_queries(&in, best.rows, best.count);
  const fm_paged_indexer_scores_args scores = paged_scores_args(&sample);
  describe_paged(&in, "as flat keys");
  FOR_EACH_BACKEND(2 * paged_work(&in)) {
    if (run(&paged_scores_op, &scores, DENSE))
      select_by_sorting(&best, &scores.scores);
    if (run(&candidate_topk_op, &args, arrangement))
      expect_selection((topk_result){args.indices, args.values, false, AS_POSITIONS}, &best);
  }
}

TEST(candidates_in_fp4, QUICK) {
  const int heads[] = {32, 40, 70};
  for (int i = 0; i < FORMAT_COUNT; i++) {
    const pairing formats = {(format)i, FP4};
    paged_inputs in = paged_normal((paged_shape){formats, 2, 3, heads[i], 128, i ? 8 : 64, 200});
    if (i == 1) {
      scramble_sequences(&in);
      invalidate_pages(&in);
    }
    poison_unused(&in);
    check_paged(&in, (blocks_case){50, 25, 8, DENSE});
    check_flat_fp4(paged_normal((paged_shape){formats, 1, 5, heads[i], i == 2 ? 96 : 128, 16, 200}),
                   i == 1 ? REVERSED : DENSE);
  }
}

/* Hopper's threads hold 2048 candidates at a time. */
TEST(candidates_in_long_lists, 0) {
  const int cases[][3] = {{5, 40000, 5000}, {49, 17000, 2500}};
  for (int i = 0; i < COUNT(cases); i++) {
    const paged_inputs in =
        paged_normal((paged_shape){pairings[0], 1, cases[i][0], 1, 128, 64, cases[i][1]});
    check_paged(&in, (blocks_case){512, cases[i][2], 8, DENSE});
  }
  const indexer_inputs many = normal_inputs((indexer_shape){FM_E4M3, 2000, 30, 1, 128});
  check_flat(&many, (blocks_case){9, 8192, 8, DENSE});
}

/* Hopper's bitmaps hold 2^20 keys at a time, for one query and for neighbours. */
TEST(candidates_in_a_long_context, GPU_ONLY) {
  for (int queries = 1; queries <= 49; queries += 48) {
    const paged_inputs in =
        paged_normal((paged_shape){pairings[0], 1, queries, 1, 128, 64, 1100000});
    check_paged(&in, (blocks_case){512, 2048, 8, DENSE});
  }
}

TEST(candidates_with_many_heads_or_wide_keys, 0) {
  const indexer_inputs heads = normal_inputs((indexer_shape){FM_E4M3, 3, 400, 70, 16});
  check_flat(&heads, (blocks_case){50, 60, 8, DENSE});
  const indexer_inputs wide = normal_inputs((indexer_shape){FM_BF16, 3, 400, 3, 200});
  check_flat(&wide, (blocks_case){50, 60, 8, DENSE});
}

/* Ties and NaN go by position, whatever the order of the blocks. */
TEST(candidates_of_every_distribution, 0) {
  for (const distribution *scores = distributions; scores->name; scores++) {
    const indexer_inputs in = steered_inputs((indexer_shape){FM_BF16, 4, 600, 1, 8}, scores);
    check_flat(&in, (blocks_case){100, 50, 8, DENSE});
  }
}

TEST(candidates_skip_masked_pages_and_sequences, 0) {
  const int page_sizes[] = {1, 3, 8, 20};
  for (int i = 0; i < COUNT(page_sizes); i++) {
    paged_inputs in = paged_normal((paged_shape){pairings[i], 3, 3, 2, 32, page_sizes[i], 300});
    scramble_sequences(&in);
    invalidate_pages(&in);
    poison_unused(&in);
    check_paged(&in, (blocks_case){i % 2 ? 400 : 30, 40, 8 - i % 2, (layout)(PADDED + i)});
  }
}

/* The CPU takes 128 queries with that many candidates in a pass. */
TEST(candidates_at_their_limit_in_several_passes, 0) {
  indexer_inputs in = normal_inputs((indexer_shape){FM_E4M3, 131, 40, 1, 8});
  add_ragged_ranges(&in);
  check_flat(&in, (blocks_case){9, 8192, 2, DENSE});
  const indexer_inputs few = normal_inputs((indexer_shape){FM_E4M3, 3, 9000, 1, 8});
  check_flat(&few, (blocks_case){512, 2048, 3, DENSE});
}

static void check_limits(const operation *op, const void *args) {
  typedef fm_indexer_topk_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, candidates.shape[1], 8193, FM_UNSUPPORTED, "candidates");
  EXPECT_REFUSAL_WITH(type, candidate_size, -1, FM_INVALID_ARGUMENT, "candidate_size");
  EXPECT_REFUSAL_WITH(type, candidate_size, 65537, FM_UNSUPPORTED, "candidate_size");
}

TEST(candidates_are_refused_past_their_limits, 0) {
  check_example(&candidate_topk_op, check_limits);
}
