#include "fixture.h"

#include <string.h>

static const fm_dtype dtypes[] = {FM_E4M3, FM_BF16};
static const int head_counts[] = {1, 7, 16, 32, 33, 64, 96, 128, 130};
static const int dims[] = {32, 64, 128, 1, 17, 100, 200};

/* Calls `check` with every type, head count and width, and varying numbers of queries and keys. */
static void sweep_shapes(void (*check)(indexer_shape)) {
  for (int i = 0; i < COUNT(dtypes); i++)
    for (int h = 0; h < COUNT(head_counts); h++)
      for (int d = 0; d < COUNT(dims); d++) {
        const scope begun = scope_begin();
        const int queries = (int)random_between(1, 19);
        const int keys = (int)random_between(1, head_counts[h] * dims[d] > 4096 ? 300 : 700);
        check((indexer_shape){dtypes[i], queries, keys, head_counts[h], dims[d]});
        scope_end(begun);
      }
}

static void check_normal(indexer_shape shape) {
  indexer_inputs in = normal_inputs(shape);
  add_ragged_ranges(&in);
  check_scores(&in, DENSE);
}

static void check_integers(indexer_shape shape) {
  indexer_inputs in = integer_inputs(shape);
  add_ragged_ranges(&in);
  check_exact_scores(&in, DENSE);
}

TEST(scores_of_a_small_case, QUICK) {
  for (int i = 0; i < COUNT(dtypes); i++) {
    check_integers((indexer_shape){dtypes[i], 1, 64, 64, 128});
    check_integers((indexer_shape){dtypes[i], 11, 1400, 32, 64});
    check_normal((indexer_shape){dtypes[i], 11, 300, 64, 128});
  }
}

TEST(scores_are_accurate_at_every_shape, 0) { sweep_shapes(check_normal); }
TEST(scores_are_exact_on_integers_at_every_shape, 0) { sweep_shapes(check_integers); }

TEST(scores_at_the_limits_of_heads_and_width, 0) {
  for (int i = 0; i < COUNT(dtypes); i++) {
    check_integers((indexer_shape){dtypes[i], 2, 70, 4096, 32});
    check_integers((indexer_shape){dtypes[i], 2, 70, 3, 4096});
  }
}

/* The portable back end takes a single query by another kernel. */
TEST(scores_of_a_query_are_the_same_alone, 0) {
  for (int i = 0; i < 2 * COUNT(dtypes); i++) {
    const indexer_inputs all =
        normal_inputs((indexer_shape){dtypes[i / 2], 11, 300, 32 << i % 2, 128});
    const int64_t last = 10;
    const indexer_inputs alone = take_queries(&all, &last, 1);
    const fm_indexer_scores_args of_all = scores_args(&all), of_one = scores_args(&alone);
    FOR_EACH_BACKEND(indexer_work(&all))
      if (run(&indexer_scores_op, &of_all, DENSE) && run(&indexer_scores_op, &of_one, DENSE))
        EXPECT(memcmp((float *)of_all.scores.data + last * 300, of_one.scores.data,
                      byte_count(&of_one.scores)) == 0);
  }
}

TEST(scores_around_tile_edges, 0) {
  const int sizes[] = {0, 1, 15, 63, 64, 65, 127, 128, 129, 255, 256, 257, 1023, 1024, 1025, 2049};
  for (int i = 0; i < COUNT(sizes); i++) {
    check_integers((indexer_shape){FM_E4M3, 5, sizes[i], 16, 64});
    check_integers((indexer_shape){FM_BF16, sizes[i], 70, 2, 32});
  }
}

TEST(scores_of_many_queries_and_keys, GPU_ONLY) {
  check_normal((indexer_shape){FM_E4M3, 150, 5000, 64, 128});
  check_integers((indexer_shape){FM_BF16, 150, 5000, 32, 128});
  check_integers((indexer_shape){FM_E4M3, 2500, 2500, 8, 32});
  check_integers((indexer_shape){FM_E4M3, 3, 300000, 16, 32});
  check_integers((indexer_shape){FM_E4M3, 70000, 40, 2, 32});
}

TEST(scores_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    for (int i = 0; i < COUNT(dtypes); i++)
      for (int d = 2; d < 5; d += 2) {
        indexer_inputs in = integer_inputs((indexer_shape){dtypes[i], 13, 301, 20, dims[d]});
        in.q_scale = TENSOR(FM_F32, 13, 20);
        fill_integers(&in.q_scale, -1, 2);
        add_ragged_ranges(&in);
        check_exact_scores(&in, arrangement);
      }
}

TEST(scores_of_broadcast_inputs, 0) {
  indexer_inputs in = integer_inputs((indexer_shape){FM_E4M3, 9, 300, 8, 64});
  for (int64_t t = 0; t < 9; t++)
    set_range(&in, t, 3, 290);
  fill(&in.k_scale, 2);
  in.q = tensor_take_rows(&in.q, (int64_t[9]){0}, 9);
  check_exact_scores(&in, BROADCAST);
  fill_integers(&in.q, -2, 2);
  fill(&in.weights, 3);
  check_exact_scores(&in, BROADCAST);
}

TEST(scores_with_each_set_of_optional_tensors, 0) {
  const fm_dtype weight_types[] = {FM_F32, FM_BF16, FM_F16};
  for (int absent = 0; absent < 16; absent++) {
    indexer_inputs in = normal_inputs((indexer_shape){FM_E4M3, 12, 270, 16, 64});
    in.weights = TENSOR(weight_types[absent % 3], 12, 16);
    in.q_scale = TENSOR(FM_F32, 12, 16);
    fill_normal(&in.weights);
    fill_normal(&in.q_scale);
    add_ragged_ranges(&in);
    fm_tensor *optional[] = {&in.q_scale, &in.k_scale, &in.starts, &in.ends};
    for (int i = 0; i < COUNT(optional); i++)
      if (absent >> i & 1)
        *optional[i] = (fm_tensor){0};
    check_scores(&in, DENSE);
  }
}

TEST(scores_keep_what_is_outside_the_range, QUICK) {
  indexer_inputs in = integer_inputs((indexer_shape){FM_E4M3, 21, 777, 8, 32});
  add_ragged_ranges(&in);
  in.keep_outside = 1;
  check_exact_scores(&in, PADDED);
}

/* Query 0 sees the NaN keys; its neighbours, which share its tiles, do not. */
TEST(scores_ignore_nan_outside_the_range, 0) {
  for (int i = 0; i < COUNT(dtypes); i++) {
    indexer_inputs in = integer_inputs((indexer_shape){dtypes[i], 9, 600, 33, 128});
    for (int64_t t = 1; t < 9; t++)
      set_range(&in, t, 69 + t, 402 - t);
    for (int64_t s = 0; s < 600; s++)
      if (s < 70 || s > 400)
        set_row(s % 3 ? &in.k : &in.k_scale, s, NAN);
    check_exact_scores(&in, DENSE);
  }
}

TEST(scores_are_nan_where_an_operand_is, 0) {
  for (int i = 0; i < COUNT(dtypes); i++) {
    indexer_inputs in = integer_inputs((indexer_shape){dtypes[i], 9, 300, 7, 64});
    in.q_scale = TENSOR(FM_F32, 9, 7);
    fill(&in.q_scale, 1);
    set(&in.q, (1 * 7 + 6) * 64 + 63, NAN);
    set(&in.weights, 4 * 7 + 0, NAN);
    set(&in.q_scale, 6 * 7 + 3, NAN);
    set(&in.k, 17 * 64 + 5, NAN);
    set(&in.k_scale, 299, NAN);
    check_exact_scores(&in, DENSE);
  }
}

/* Rewriting max(0, z) as (z + |z|) / 2 across heads would leave noise here. */
TEST(scores_are_zero_where_every_product_is_negative, 0) {
  for (int i = 0; i < COUNT(dtypes); i++) {
    const indexer_inputs in = normal_inputs((indexer_shape){dtypes[i], 4, 300, 64, 128});
    fill_uniform(&in.q, 0.1, 3);
    fill_uniform(&in.k, -3, -0.1);
    fill_normal(&in.k_scale);
    check_exact_scores(&in, DENSE);
  }
}

TEST(scores_decode_every_e4m3_code, 0) {
  const indexer_inputs in = integer_inputs((indexer_shape){FM_E4M3, 256, 256, 1, 32});
  fill(&in.q, 0);
  fill(&in.k, 0);
  for (int64_t code = 0; code < 256; code++)
    ((uint8_t *)in.q.data)[code * 32 + 9] = ((uint8_t *)in.k.data)[code * 32 + 9] = (uint8_t)code;
  check_exact_scores(&in, DENSE);
}

/* So the top-k tests, which sort the back end's own scores, meet the distributions they name. */
TEST(scores_follow_k_scale_exactly, 0) {
  for (const distribution *scores = distributions; scores->name; scores++) {
    const indexer_inputs in = steered_inputs((indexer_shape){FM_E4M3, 4, 4096, 2, 32}, scores);
    if (!scores->has_infinities)
      check_exact_scores(&in, DENSE);
  }
}

TEST(scores_do_not_depend_on_the_batch, 0) {
  const int64_t rows[] = {64, 1, 13, 0, 40};
  for (int i = 0; i < COUNT(dtypes); i++) {
    indexer_inputs in = normal_inputs((indexer_shape){dtypes[i], 65, 600, 32, 128});
    add_ragged_ranges(&in);
    const fm_indexer_scores_args batch = scores_args(&in);
    describe_inputs(&in, NULL);
    FOR_EACH_BACKEND(indexer_work(&in)) {
      run(&indexer_scores_op, &batch, DENSE);
      for (int count = 1; count <= COUNT(rows); count += 2) {
        const indexer_inputs few = take_queries(&in, rows, count);
        const fm_indexer_scores_args alone = scores_args(&few);
        const fm_tensor expected = tensor_take_rows(&batch.scores, rows, count);
        if (run(&indexer_scores_op, &alone, DENSE))
          expect_same_bits("scores of a few queries", &alone.scores, &expected);
      }
    }
  }
}
