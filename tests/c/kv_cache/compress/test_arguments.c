/* What the compressor refuses. */
#include "fixture.h"

#include "core/examples.h"

static void check_arguments(const operation *op, const void *args) {
  typedef fm_compress_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, x.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[1], 2050, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, gate.dtype, FM_F16, FM_INVALID_ARGUMENT, "gate");
  EXPECT_REFUSAL_WITH(type, bias.shape[0], 0, FM_INVALID_ARGUMENT, "bias");
  EXPECT_REFUSAL_WITH(type, bias.shape[0], 513, FM_UNSUPPORTED, "bias");
  EXPECT_REFUSAL_WITH(type, bias.shape[1], 512, FM_INVALID_ARGUMENT, "bias");
  EXPECT_REFUSAL_WITH(type, state.dtype, FM_F32, FM_INVALID_ARGUMENT, "state");
  EXPECT_REFUSAL_WITH(type, state.shape[1], 7, FM_INVALID_ARGUMENT, "state");
  EXPECT_REFUSAL_WITH(type, state.shape[2], 1024, FM_INVALID_ARGUMENT, "state");
  EXPECT_REFUSAL_WITH(type, out.shape[2], 656, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, out.dtype, FM_F32, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, ratio, 2, FM_INVALID_ARGUMENT, "bias");
  EXPECT_REFUSAL_WITH(type, ratio, -1, FM_INVALID_ARGUMENT, "ratio");
  EXPECT_REFUSAL_WITH(type, format, FM_KV_V41, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, epsilon, -1e-9, FM_INVALID_ARGUMENT, "epsilon");
  EXPECT_REFUSAL_WITH(type, epsilon, NAN, FM_INVALID_ARGUMENT, "epsilon");

  type *placed = prepared->args;
  placed->norm_weight = placed->sequences = (fm_tensor){0};
  EXPECT_REFUSAL_WITH(type, overlap, 0, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, state.shape[0], 2, FM_INVALID_ARGUMENT, "state");
  EXPECT_REFUSAL_WITH(type, slots, (fm_tensor){0}, FM_INVALID_ARGUMENT, "slots");
  placed->sin.shape[1] = 257;
  EXPECT_REFUSAL_WITH(type, cos.shape[1], 257, FM_INVALID_ARGUMENT, "cos");
  placed->sin.shape[1] = placed->cos.shape[1];
  tensor_split_rows(&placed->x, 5);
  expect_refusal(prepared, FM_INVALID_ARGUMENT, "state");
  placed->gate.shape[1] = placed->bias.shape[1] = 1023;
  EXPECT_REFUSAL_WITH(type, x.shape[2], 1023, FM_INVALID_ARGUMENT, "overlap");
}

TEST(compress_refuses_what_its_header_rules_out, 0) {
  check_example(&compress_op, check_arguments);
}
