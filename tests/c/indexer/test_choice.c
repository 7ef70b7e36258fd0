/* A top-k that also chooses blocks, against the plain one, and fm_topk_blocks of the scores. */
#include "fixture.h"

#include "paged/fixture.h"

#include <fulmen/topk.h>

static void expect_blocks(const fm_tensor *got, fm_topk_blocks_args of_scores) {
  of_scores.struct_size = sizeof of_scores;
  of_scores.indices = tensor_copy(got);
  fill(&of_scores.indices, -2);
  fm_context context = {.struct_size = sizeof context, .backend = FM_BACKEND_REFERENCE};
  EXPECT_OK(fm_topk_blocks_workspace(&of_scores, &context, &context.workspace_bytes));
  context.workspace = scope_alloc(context.workspace_bytes);
  EXPECT_OK(fm_topk_blocks(&of_scores, &context));
  expect_same_bits("blocks", got, &of_scores.indices);
}

static void check_flat(const indexer_inputs *in, int topk, int count, int size,
                       layout arrangement) {
  const fm_indexer_scores_args scores = scores_args(in);
  fm_indexer_topk_args plain = topk_args(in, topk, true), args = topk_args(in, topk, true);
  args.blocks = TENSOR(FM_I32, in->q.shape[0], count);
  args.candidate_size = size;
  describe_inputs(in, layout_name(arrangement));
  FOR_EACH_BACKEND(5 * indexer_work(in))
    for (int option = 0; option < 2; option++) {
      plain.sorted = args.sorted = plain.relative = args.relative = option;
      if (!run(&choosing_topk_op, &args, arrangement) ||
          !run(&indexer_topk_op, &plain, arrangement) ||
          !run(&indexer_scores_op, &scores, arrangement))
        continue;
      expect_same_bits("indices", &args.indices, &plain.indices);
      expect_same_values("values", &args.values, &plain.values);
      expect_blocks(&args.blocks, (fm_topk_blocks_args){.x = scores.scores,
                                                        .starts = args.starts,
                                                        .ends = args.ends,
                                                        .block_size = size});
    }
}

static void check_paged(const paged_inputs *in, int topk, int count, layout arrangement) {
  const fm_paged_indexer_scores_args scores = paged_scores_args(in);
  fm_paged_indexer_topk_args plain = paged_topk_args(in, topk, true),
                             args = paged_topk_args(in, topk, true);
  args.blocks = TENSOR(FM_I32, query_count(in), count);
  describe_paged(in, layout_name(arrangement));
  FOR_EACH_BACKEND(5 * paged_work(in))
    for (int option = 0; option < 2; option++) {
      plain.sorted = args.sorted = option;
      plain.slots = args.slots = !option;
      if (!run(&paged_choosing_topk_op, &args, arrangement) ||
          !run(&paged_topk_op, &plain, arrangement) || !run(&paged_scores_op, &scores, arrangement))
        continue;
      expect_same_bits("indices", &args.indices, &plain.indices);
      expect_same_values("values", &args.values, &plain.values);
      expect_blocks(&args.blocks, (fm_topk_blocks_args){.x = scores.scores, .ends = args.lengths});
    }
}

TEST(choosing_blocks_of_flat_keys, QUICK) {
  for (layout arrangement = DENSE; arrangement <= REVERSED; arrangement++) {
    indexer_inputs in =
        normal_inputs((indexer_shape){FM_E4M3, 9, 300, 4, arrangement % 4 == 0 ? 128 : 64});
    add_ragged_ranges(&in);
    check_flat(&in, 40, 11, arrangement % 2 ? 5 : 8, arrangement);
  }
}

/* Lists long enough to reach the masked keys, which tie with real scores of -inf. */
TEST(choosing_blocks_in_pages, QUICK) {
  for (int i = 0; i < PAIRINGS; i++) {
    paged_inputs in = paged_normal((paged_shape){pairings[i], 3, 3, 4, 128, 16, 200});
    if (i % 2)
      scramble_sequences(&in);
    else
      set_ragged_lengths(&in);
    invalidate_pages(&in);
    for (int64_t t = 0; t < query_count(&in); t += 2)
      set(&in.weights, 4 * t, -INFINITY);
    check_paged(&in, i < 3 ? 130 : 20, 9, (layout)i);
  }
}

/* Hopper's scorer finds the maxima: of whole stages, of ranges that start anywhere, in several
 * passes, and beside lists when the scores do not fit. */
TEST(choosing_blocks_as_the_keys_are_scored, GPU_ONLY) {
  indexer_inputs flat = normal_inputs((indexer_shape){FM_E4M3, 70, 30000, 32, 128});
  check_flat(&flat, 512, 2048, 8, DENSE);
  add_ragged_ranges(&flat);
  for (int64_t t = 0; t < 50; t++)
    set(&flat.starts, t, (double)(t < 30 ? 1003 : 8 * t + 5));
  check_flat(&flat, 512, 2048, 8, DENSE);
  for (int i = 0; i < 2; i++) {
    const scope begun = scope_begin();
    const int keys = i ? 150000 : 1 << 20;
    paged_inputs in = paged_normal((paged_shape){pairings[0], 2, i ? 200 : 131, 3, 128, 16, keys});
    fill_integers(&in.lengths, i ? 149000 : 0, i ? keys : 40000);
    set(&in.lengths, 7, 100);
    in.columns = i ? keys : 40000;
    invalidate_pages(&in);
    check_paged(&in, 512, 2048, DENSE);
    scope_end(begun);
  }
}

/* A wide table leaves room for the scores of 48 queries. */
TEST(choosing_blocks_in_several_passes, 0) {
  const int shapes[][2] = {{2, 50}, {11, 5}};
  for (int i = 0; i < COUNT(shapes); i++) {
    paged_inputs in =
        paged_normal((paged_shape){pairings[0], shapes[i][0], shapes[i][1], 2, 128, 64, 256});
    const fm_tensor narrow = in.block_table;
    in.block_table = TENSOR(FM_I32, shapes[i][0], 1 << 14);
    for (int64_t at = 0; at < element_count(&narrow); at++)
      set(&in.block_table, (at / narrow.shape[1] << 14) + at % narrow.shape[1], get(&narrow, at));
    check_paged(&in, 20, 9, DENSE);
  }
}
