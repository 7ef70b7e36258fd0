#include "fixture.h"

#include "attention/sparse/fixture.h"
#include "core/examples.h"

typedef fm_sparse_attention_backward_args type;

static void check(train_shape shape, int value_dim, layout arrangement) {
  const scope begun = scope_begin();
  const type args = attention_backward_args(shape, value_dim);
  check_attention_backward(&args, arrangement);
  scope_end(begun);
}

TEST(train_attention_of_a_small_case, QUICK) {
  check((train_shape){6, 300, 64, 576, 200}, 512, DENSE);
  check((train_shape){2, 5000, 16, 512, 900}, 512, DENSE);
}

TEST(train_attention_at_every_head_count, 0) {
  const int counts[] = {0, 1, 17, 63, 65, 130};
  for (int i = 0; i < COUNT(counts); i++)
    check((train_shape){3, 100, counts[i], i % 2 ? 512 : 576, 70}, 512, DENSE);
}

TEST(train_attention_at_every_length, 0) {
  const int lengths[] = {0, 1, 63, 64, 65, 129, 385, 4200};
  for (int i = 0; i < COUNT(lengths); i++)
    check((train_shape){3, 700, 2, 576, lengths[i]}, 512, DENSE);
  check((train_shape){0, 20, 2, 576, 9}, 512, DENSE);
}

TEST(train_attention_at_every_width, 0) {
  const int widths[][2] = {{1, 1}, {7, 3}, {33, 33}, {64, 1}, {192, 128}, {250, 249}, {1024, 1024}};
  for (int i = 0; i < COUNT(widths); i++)
    check((train_shape){6, 90, 5, widths[i][0], 75}, widths[i][1], DENSE);
}

/* Many bands of keys, and more rows of terms than one launch has room for. */
TEST(train_attention_in_large_cases, GPU_ONLY) {
  check((train_shape){3, 40000, 2, 576, 3000}, 512, DENSE);
  check((train_shape){150, 300, 1, 576, 2100}, 512, DENSE);
}

/* DENSE puts a guard page or the edge of an allocation just before grad_kv. */
TEST(train_attention_never_touches_row_minus_one, QUICK) {
  type args = attention_backward_args((train_shape){4, 64, 8, 576, 100}, 512);
  for (int64_t i = 0; i < element_count(&args.indices); i++)
    set(&args.indices, i, i % 100 < 7 * (i / 100) ? (double)(i % 64) : -1);
  args.lengths = args.sink = args.grad_sink = args.grad_lse = (fm_tensor){0};
  args.grad_kv = TENSOR(FM_F32, 64, 576);
  poison_unnamed_slots(
      &(fm_sparse_attention_args){.q = args.q, .kv = args.kv, .indices = args.indices});
  run_forward(&args);
  set_row(&args.q, 0, NAN);
  set_row(&args.grad_out, 0, NAN);
  check_attention_backward(&args, DENSE);
  check_attention_backward(&args, UNALIGNED);
}

TEST(train_attention_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    check((train_shape){6, 80, 5, 576, 70}, 512, arrangement);
}

static void check_limits(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, q.shape[2], 1025, FM_UNSUPPORTED, "q");
  EXPECT_REFUSAL_WITH(type, grad_out.shape[2], 8, FM_INVALID_ARGUMENT, "grad_out");
  EXPECT_REFUSAL_WITH(type, scale, INFINITY, FM_INVALID_ARGUMENT, "scale");
}

TEST(train_attention_refuses_past_its_limits, 0) {
  check_example(&attention_backward_op, check_limits);
}
