#include "fixture.h"

#include "core/examples.h"

static void check(train_shape shape, range_pattern ranges, teacher_shape teacher,
                  layout arrangement) {
  const scope begun = scope_begin();
  const fm_indexer_loss_args args = loss_args(shape, ranges, teacher);
  check_mass(&args, arrangement);
  check_loss(&args, arrangement);
  scope_end(begun);
}

TEST(train_loss_of_a_small_case, QUICK) {
  check((train_shape){9, 200, 16, 128, NO_LIST}, CAUSAL, (teacher_shape){64, 0, 576}, DENSE);
  check((train_shape){9, 200, 16, 128, 100}, ANY_RANGES, (teacher_shape){16, 0, 512}, DENSE);
}

TEST(train_loss_with_every_teacher, 0) {
  const teacher_shape teachers[] = {{1, 1, 1},   {9, 3, 64},   {5, 5, 33},
                                    {130, 2, 7}, {2, 0, 1024}, {70, 1, 576}};
  for (int i = 0; i < 2 * COUNT(teachers); i++)
    check((train_shape){6, 150, 3, 20, i % 2 ? 70 : NO_LIST}, ANY_RANGES, teachers[i / 2], DENSE);
}

TEST(train_loss_at_every_length, 0) {
  const int lengths[] = {0, 1, 17, 64, 513, 2000};
  for (int i = 0; i < COUNT(lengths); i++) {
    check((train_shape){6, lengths[i], 3, 16, NO_LIST}, ANY_RANGES, (teacher_shape){2, 0, 8},
          DENSE);
    check((train_shape){6, 300, 3, 16, lengths[i]}, NO_RANGES, (teacher_shape){2, 0, 512}, DENSE);
  }
  check((train_shape){0, 30, 3, 16, NO_LIST}, NO_RANGES, (teacher_shape){2, 0, 8}, DENSE);
}

/* An odd number of queries, several slabs of columns, and both halves of the heads. */
TEST(train_loss_with_the_teachers_of_models, 0) {
  const teacher_shape teachers[] = {{3, 0, 128}, {128, 1, 128}, {64, 0, 576}, {65, 0, 512}};
  for (int i = 0; i < 2 * COUNT(teachers); i++) {
    const int keys = i < 2 ? 8300 : 330;
    check((train_shape){7, keys, 2, 128, i % 2 ? keys - 9 : NO_LIST}, ANY_RANGES, teachers[i / 2],
          DENSE);
  }
}

/* Narrow ranges keep the work small. */
static void check_chunks(int queries, int keys) {
  const fm_indexer_loss_args args =
      loss_args((train_shape){queries, keys, 2, 6, NO_LIST}, ANY_RANGES, (teacher_shape){2, 0, 4});
  for (int t = 0; t < queries; t++) {
    set(&args.starts, t, t);
    set(&args.ends, t, t + 100);
  }
  check_loss(&args, DENSE);
}

TEST(train_loss_in_several_chunks_of_a_cpu, CPU_ONLY) { check_chunks(70, 1 << 15); }
TEST(train_loss_in_several_chunks_of_a_gpu, GPU_ONLY) { check_chunks(530, 1 << 15); }

TEST(train_loss_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++) {
    check((train_shape){6, 80, 5, 128, NO_LIST}, ANY_RANGES, (teacher_shape){4, 2, 24},
          arrangement);
    check((train_shape){6, 80, 5, 40, 30}, ANY_RANGES, (teacher_shape){4, 0, 512}, arrangement);
  }
}

TEST(train_loss_ignores_keys_out_of_range, 0) {
  fm_indexer_loss_args args =
      loss_args((train_shape){5, 100, 3, 128, NO_LIST}, CAUSAL, (teacher_shape){4, 0, 512});
  fill(&args.starts, 3);
  set_row(&args.k, 2, NAN);
  set_row(&args.attention_k, 1, NAN);
  set_row(&args.attention_lse, 3, -INFINITY);
  args.grad_loss = (fm_tensor){0};
  check_mass(&args, DENSE);
  check_loss(&args, DENSE);
}

static void check_limits(const operation *op, const void *args) {
  typedef fm_indexer_loss_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, attention_k.shape[1], 4, FM_INVALID_ARGUMENT, "attention_k");
  EXPECT_REFUSAL_WITH(type, attention_q.shape[2], 1025, FM_UNSUPPORTED, "attention_q");
  EXPECT_REFUSAL_WITH(type, attention_scale, 0, FM_INVALID_ARGUMENT, "attention_scale");
}

TEST(train_loss_refuses_past_its_limits, 0) { check_example(&indexer_loss_op, check_limits); }
