/* What append and gather take and refuse. */
#include "fixture.h"

#include "core/examples.h"

static void check_append_limits(const operation *op, const void *args) {
  typedef fm_kv_append_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, x.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[1], 0, FM_INVALID_ARGUMENT, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[1], 1025, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[1], 448, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, tail.shape[1], 513, FM_UNSUPPORTED, "tail");
  EXPECT_REFUSAL_WITH(type, tail.dtype, FM_F16, FM_INVALID_ARGUMENT, "tail");
  EXPECT_REFUSAL_WITH(type, tail, (fm_tensor){0}, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.dtype, FM_BF16, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.shape[2], 584, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.shape[2], 576, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.shape[2], 528, FM_INVALID_ARGUMENT, "format");
  EXPECT_REFUSAL_WITH(type, format, FM_KV_V41, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, scale, ((type *)prepared->args)->slots, FM_INVALID_ARGUMENT, "scale");
  EXPECT_REFUSAL_WITH(type, cache.shape[0], (1 << 28) + 1, FM_UNSUPPORTED, "cache");
}

TEST(kv_append_refuses_rows_that_do_not_fit, 0) {
  check_example(&kv_append_op, check_append_limits);
}

static void check_gather_limits(const operation *op, const void *args) {
  typedef fm_kv_gather_args type;
  const call *prepared = prepare_example(op, args, (call_options){.layout = PADDED});
  EXPECT_REFUSAL_WITH(type, slots.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "slots");
  EXPECT_REFUSAL_WITH(type, out.shape[1], 576, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, cache.shape[2], 512, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.dtype, FM_E4M3, FM_INVALID_ARGUMENT, "scale");
  EXPECT_REFUSAL_WITH(type, cache.strides[1], 576, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.strides[0], 3506, FM_INVALID_ARGUMENT, "cache");
}

TEST(kv_gather_refuses_rows_that_do_not_fit, 0) {
  check_example(&kv_gather_op, check_gather_limits);
}

static void check_grouped_rows(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){.layout = PADDED});
  FOR_EACH_FIELD(f, op)
    if (!(f->flags & KV_CACHE))
      tensor_split_rows(tensor_in(prepared->args, f), 10);
  EXPECT_OK(call_launch(prepared));
  expect_plain_result(prepared, args, "with rows in groups");
}

TEST(kv_rows_may_come_in_groups, 0) {
  check_example(&kv_append_op, check_grouped_rows);
  check_example(&kv_gather_op, check_grouped_rows);
}
