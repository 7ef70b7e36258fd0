/* What preparation refuses. */
#include "fixture.h"

#include "core/examples.h"

static void check_q(const operation *op, const void *args) {
  typedef fm_indexer_prepare_q_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, x.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[1], 4097, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[1], 0, FM_INVALID_ARGUMENT, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[2], 16, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[2], 96, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[2], 512, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, sin.shape[1], 8, FM_INVALID_ARGUMENT, "sin");
  EXPECT_REFUSAL_WITH(type, out.dtype, FM_U8, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, out.dtype, FM_BF16, FM_INVALID_ARGUMENT, "scales");
  EXPECT_REFUSAL_WITH(type, epsilon, -1e-9, FM_INVALID_ARGUMENT, "epsilon");
  EXPECT_REFUSAL_WITH(type, epsilon, NAN, FM_INVALID_ARGUMENT, "epsilon");
  EXPECT_REFUSAL_WITH(type, epsilon, 1e39, FM_INVALID_ARGUMENT, "epsilon");
  EXPECT_REFUSAL_WITH(type, norm, 3, FM_INVALID_ARGUMENT, "norm");
  EXPECT_REFUSAL_WITH(type, norm, FM_NORM_NONE, FM_INVALID_ARGUMENT, "norm_weight");
  EXPECT_REFUSAL_WITH(type, flags, 16, FM_UNSUPPORTED, "flags");

  type *placed = prepared->args;
  const int pairs[] = {0, 4, 24, 64};
  for (int i = 0; i < COUNT(pairs); i++) {
    placed->sin.shape[1] = pairs[i];
    EXPECT_REFUSAL_WITH(type, cos.shape[1], pairs[i],
                        pairs[i] % 64 ? FM_UNSUPPORTED : FM_INVALID_ARGUMENT, "cos");
  }
  placed->cos = placed->sin = placed->norm_weight = (fm_tensor){0};
  expect_refusal(prepared, FM_INVALID_ARGUMENT, "positions");
  EXPECT_REFUSAL_WITH(type, norm, FM_NORM_NONE, FM_INVALID_ARGUMENT, "norm_bias");
}

TEST(refuses_preparation_past_its_limits, 0) { check_example(&prepare_q_op, check_q); }

static void check_cache(const operation *op, const void *args) {
  typedef fm_indexer_prepare_k_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  const type *placed = prepared->args;
  EXPECT_REFUSAL_WITH(type, out, placed->x, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, scales, placed->cos, FM_INVALID_ARGUMENT, "scales");
  EXPECT_REFUSAL_WITH(type, cache.shape[2], 64, FM_INVALID_ARGUMENT, "cache");
  EXPECT_REFUSAL_WITH(type, cache.shape[0], (1 << 26) + 1, FM_UNSUPPORTED, "cache");
}

TEST(refuses_a_cache_beside_other_outputs, 0) { check_example(&prepare_cache_op, check_cache); }
