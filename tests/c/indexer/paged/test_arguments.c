/* The shapes that the paged indexer takes and refuses. */
#include "fixture.h"

#include "core/examples.h"

#include <string.h>

typedef fm_paged_indexer_topk_args type;

static void split_rows(fm_tensor *tensor, int64_t groups) {
  memmove(tensor->shape + 1, tensor->shape, (size_t)tensor->ndim * sizeof(int64_t));
  memmove(tensor->strides + 1, tensor->strides, (size_t)tensor->ndim++ * sizeof(int64_t));
  tensor->shape[1] /= groups;
  tensor->shape[0] = groups;
  tensor->strides[0] *= tensor->shape[1];
}

static void check_split(const operation *op, const void *args, int64_t groups, layout arrangement) {
  const call *prepared = prepare_example(op, args, (call_options){.layout = arrangement});
  call *split = call_variant(prepared);
  FOR_EACH_FIELD(f, op)
    if (is_present(tensor_in(args, f)) && !(f->flags & OWN_ROWS))
      split_rows(tensor_in(split->args, f), groups);
  EXPECT_OK(call_launch(split));
  expect_plain_result(prepared, args, "with rows as [B, next_n]");
}

TEST(paged_rows_may_come_as_b_and_next_n, 0) {
  const layout arrangements[] = {DENSE, PADDED, REVERSED};
  for (int groups = 1; groups <= 3; groups++) {
    const paged_inputs in =
        paged_normal((paged_shape){pairings[groups - 1], groups, 4 - groups, 3, 128, 16, 50});
    const fm_paged_indexer_scores_args scores = paged_scores_args(&in);
    const type topk = paged_topk_args(&in, 9, true);
    FOR_EACH_BACKEND(0)
      for (int i = 0; i < COUNT(arrangements); i++) {
        check_split(&paged_scores_op, &scores, groups, arrangements[i]);
        check_split(&paged_topk_op, &topk, groups, arrangements[i]);
      }
  }
}

TEST(paged_rows_must_be_grouped_one_way, 0) {
  const paged_inputs in = paged_normal((paged_shape){{FP8, FP8}, 2, 3, 3, 128, 16, 50});
  const type args = paged_topk_args(&in, 9, false);
  FOR_EACH_BACKEND(0) {
    const call *prepared = prepare_example(&paged_topk_op, &args, (call_options){.layout = PADDED});
    type *placed = prepared->args;
    EXPECT_REFUSAL_WITH(type, block_table.shape[0], 4, FM_INVALID_ARGUMENT, "block_table");
    EXPECT_REFUSAL_WITH(type, block_table.shape[0], 0, FM_INVALID_ARGUMENT, "block_table");
    split_rows(&placed->q, 2);
    EXPECT_REFUSAL_WITH(type, block_table.shape[0], 1, FM_INVALID_ARGUMENT, "block_table");
    EXPECT_REFUSAL_WITH(type, q.strides[0], placed->q.strides[0] + 16, FM_INVALID_ARGUMENT, "q");
    EXPECT_REFUSAL_WITH(type, q.strides[1], INT64_MAX, FM_INVALID_ARGUMENT, "q");
    EXPECT_REFUSAL_WITH(type, q.shape[1], -3, FM_INVALID_ARGUMENT, "q");
    EXPECT_REFUSAL_WITH(type, q.shape[0], INT64_MAX, FM_UNSUPPORTED, "q");
    split_rows(&placed->lengths, 3);
    expect_refusal(prepared, FM_INVALID_ARGUMENT, "lengths");
  }
}

static void check_limits(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, q.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "q");
  EXPECT_REFUSAL_WITH(type, q.shape[1], 4097, FM_UNSUPPORTED, "q");
  EXPECT_REFUSAL_WITH(type, q.shape[2], 4128, FM_UNSUPPORTED, "q");
  EXPECT_REFUSAL_WITH(type, q.shape[1], 0, FM_INVALID_ARGUMENT, "q");
  EXPECT_REFUSAL_WITH(type, q.shape[2], 100, FM_INVALID_ARGUMENT, "q");
  EXPECT_REFUSAL_WITH(type, q.shape[2], 64, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.shape[0], (1 << 25) + 1, FM_UNSUPPORTED, "cache");
  EXPECT_REFUSAL_WITH(type, cache.shape[1], 0, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.shape[2], 128, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.dtype, FM_BF16, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, block_table.shape[1], (1 << 25) + 1, FM_UNSUPPORTED, "block_table");
  EXPECT_REFUSAL_WITH(type, indices.shape[1], (1 << 24) + 1, FM_UNSUPPORTED, "indices");
  EXPECT_REFUSAL_WITH(type, values.shape[1], 1, FM_INVALID_ARGUMENT, "values");

  prepared = prepare_example(op, args, (call_options){.layout = PADDED});
  const fm_tensor cache = ((type *)prepared->args)->cache;
  EXPECT_REFUSAL_WITH(type, cache.data, (char *)cache.data + 2, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.strides[0], cache.strides[0] - 2, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.strides[1], 136, FM_INVALID_ARGUMENT, "cache");
}

TEST(refuses_a_paged_indexer_past_its_limits, 0) { check_example(&paged_topk_op, check_limits); }

TEST(refuses_a_q_that_the_pages_do_not_take, 0) {
  for (format keys = FP8; keys < FORMAT_COUNT; keys++) {
    const paged_inputs in = paged_normal((paged_shape){{keys, keys}, 2, 1, 2, 128, 16, 50});
    const type args = paged_topk_args(&in, 9, false);
    FOR_EACH_BACKEND(0) {
      const call *prepared =
          prepare_example(&paged_topk_op, &args, (call_options){.layout = PADDED});
      if (keys == FP4) {
        EXPECT_REFUSAL_WITH(type, q_scale, (fm_tensor){0}, FM_INVALID_ARGUMENT, "q_scale");
        EXPECT_REFUSAL_WITH(type, q_scale.shape[2], 2, FM_INVALID_ARGUMENT, "q_scale");
        EXPECT_REFUSAL_WITH(type, q_scale.strides[2], 2, FM_INVALID_ARGUMENT, "q_scale");
        ((type *)prepared->args)->cache.shape[1] = 1;
        EXPECT_REFUSAL_WITH(type, cache.shape[2], 132, FM_INVALID_ARGUMENT, "q");
      } else {
        EXPECT_REFUSAL_WITH(type, q.dtype, keys == FP8 ? FM_BF16 : FM_E4M3, FM_INVALID_ARGUMENT,
                            "q");
      }
    }
  }
}
