#include "fixture.h"

#include "core/examples.h"

static void check(train_shape shape, range_pattern ranges, layout arrangement) {
  const scope begun = scope_begin();
  const fm_indexer_backward_args args = backward_args(shape, ranges);
  check_backward(&args, arrangement);
  if (shape.listed != NO_LIST)
    check_selected(&args, arrangement);
  scope_end(begun);
}

static void check_both(int queries, int keys, int heads, int dim, layout arrangement) {
  check((train_shape){queries, keys, heads, dim, NO_LIST}, ANY_RANGES, arrangement);
  check((train_shape){queries, keys, heads, dim, keys * 3 / 4}, ANY_RANGES, arrangement);
}

TEST(train_indexer_of_a_small_case, QUICK) {
  check((train_shape){20, 700, 64, 128, NO_LIST}, NO_RANGES, DENSE);
  check_both(7, 200, 32, 128, DENSE);
}

TEST(train_indexer_at_every_head_count, 0) {
  const int counts[] = {1, 7, 17, 63, 65, 130};
  for (int i = 0; i < COUNT(counts); i++)
    check_both(6, 140, counts[i], 128, DENSE);
  check_both(2, 9, 4096, 3, DENSE);
}

TEST(train_indexer_at_every_width, 0) {
  const int widths[] = {1, 3, 16, 33, 64, 65, 250};
  for (int i = 0; i < COUNT(widths); i++)
    check_both(6, 70, 5, widths[i], DENSE);
  check_both(2, 9, 2, 4096, DENSE);
}

TEST(train_indexer_at_every_length, 0) {
  const int lengths[] = {0, 1, 63, 64, 65, 191, 192, 193, 385, 4096, 4097, 11000};
  for (int i = 0; i < COUNT(lengths); i++)
    check_both(6, lengths[i], 2, 128, DENSE);
  check_both(0, 70, 4, 128, DENSE);
  check((train_shape){3, 0, 4, 16, 5}, NO_RANGES, DENSE);
  check((train_shape){3, 5, 4, 16, 0}, NO_RANGES, DENSE);
}

TEST(train_indexer_with_many_queries, 0) {
  check((train_shape){700, 700, 2, 128, NO_LIST}, CAUSAL, DENSE);
  check((train_shape){33000, 9, 1, 4, 3}, ANY_RANGES, DENSE);
}

/* More than one step of every loop, and more than one chunk. */
TEST(train_indexer_in_large_cases, GPU_ONLY) {
  check((train_shape){40000, 70, 1, 128, NO_LIST}, ANY_RANGES, DENSE);
  check((train_shape){20, 110000, 1, 128, NO_LIST}, ANY_RANGES, DENSE);
  check((train_shape){150, 500, 1, 128, 4200}, ANY_RANGES, DENSE);
}

TEST(train_indexer_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    check_both(6, 80, 5, 128, arrangement);
}

static fm_tensor converted(const fm_tensor *tensor, fm_dtype dtype) {
  const fm_tensor result = tensor_new(dtype, tensor->ndim, tensor->shape);
  for (int64_t i = 0; i < element_count(tensor); i++)
    set(&result, i, get(tensor, i));
  return result;
}

TEST(train_indexer_in_every_dtype, 0) {
  for (int i = 0; i < 4; i++) {
    fm_indexer_backward_args args =
        backward_args((train_shape){6, 90, 9, 128, i / 2 ? 50 : NO_LIST}, ANY_RANGES);
    args.weights = converted(&args.weights, i % 2 ? FM_F16 : FM_BF16);
    args.grad_weights = tensor_copy(&args.weights);
    args.grad_scores = converted(&args.grad_scores, FM_BF16);
    args.grad_q = converted(&args.grad_q, FM_F32);
    args.grad_k = converted(&args.grad_k, FM_F32);
    check_backward(&args, i % 2 ? UNALIGNED : DENSE);
  }
}

TEST(train_indexer_ignores_what_no_query_has, QUICK) {
  for (int listed = 0; listed < 2; listed++) {
    const fm_indexer_backward_args args =
        backward_args((train_shape){9, 300, 8, 128, listed ? 90 : NO_LIST}, ANY_RANGES);
    for (int t = 0; t < 9; t++) {
      set(&args.starts, t, t % 2 ? 10 + t : 170);
      set(&args.ends, t, t == 4 ? 170 : t % 2 ? 150 : 290 - t);
    }
    set_row(&args.q, 4, NAN);
    set_row(&args.weights, 4, NAN);
    const int unused[] = {0, 10, 150, 169, 290, 299};
    for (int i = 0; i < COUNT(unused); i++)
      set_row(&args.k, unused[i], i % 2 ? NAN : INFINITY);
    const int64_t columns = args.grad_scores.shape[1];
    for (int64_t i = 0; i < 9 * columns; i++)
      if (key_in(&args, i / columns, i % columns) < 0)
        set(&args.grad_scores, i, NAN);
    check_backward(&args, DENSE);
    if (listed)
      check_selected(&args, DENSE);
  }
}

TEST(train_indexer_keeps_a_nan_to_its_query_and_keys, 0) {
  const fm_indexer_backward_args args =
      backward_args((train_shape){8, 200, 4, 128, NO_LIST}, ANY_RANGES);
  set(&args.starts, 5, 70);
  set(&args.ends, 5, 90);
  set_row(&args.q, 5, NAN);
  FOR_EACH_BACKEND(0) {
    if (!run_once(&indexer_backward_op, &args, (call_options){0}))
      continue;
    for (int64_t t = 0; t < 8; t++)
      EXPECT(!isnan(get(&args.grad_weights, t * 4)) == (t != 5));
    for (int64_t s = 0; s < 200; s++)
      EXPECT((s >= 70 && s < 90) || isfinite(get(&args.grad_k, s * 128)));
  }
}

TEST(train_indexer_accumulates, 0) {
  fm_indexer_backward_args args = backward_args((train_shape){8, 200, 4, 128, NO_LIST}, ANY_RANGES);
  args.grad_k = converted(&args.grad_k, FM_F32);
  FOR_EACH_BACKEND(0) {
    if (!run(&indexer_backward_op, &args, DENSE))
      continue;
    double *twice = as_doubles(&args.grad_k);
    for (int64_t i = 0; i < element_count(&args.grad_k); i++)
      twice[i] *= 2;
    const call *prepared = call_prepare(&indexer_backward_op, &args, (call_options){0});
    EXPECT_OK(call_launch(prepared));
    ((fm_indexer_backward_args *)prepared->args)->accumulate = 1;
    EXPECT_OK(call_launch(prepared));
    call_collect(prepared, &args);
    expect_close_elements("grad_k", &args.grad_k, twice, 1e-5);
  }
}

static void check_limits(const operation *op, const void *args) {
  typedef fm_indexer_backward_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, q.shape[1], 4097, FM_UNSUPPORTED, "q");
  EXPECT_REFUSAL_WITH(type, q.shape[2], 0, FM_INVALID_ARGUMENT, "q");
  EXPECT_REFUSAL_WITH(type, q.dtype, FM_E4M3, FM_INVALID_ARGUMENT, "q");
  EXPECT_REFUSAL_WITH(type, grad_scores.shape[1], 3, FM_INVALID_ARGUMENT, "grad_scores");
  EXPECT_REFUSAL_WITH(type, accumulate, 1, FM_INVALID_ARGUMENT, "grad_k");
}

TEST(train_indexer_refuses_past_its_limits, 0) {
  check_example(&indexer_backward_op, check_limits);
}
