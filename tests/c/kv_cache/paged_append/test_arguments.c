/* What appending refuses. */
#include "fixture.h"

#include "core/examples.h"

static void check_limits(const operation *op, const void *args) {
  typedef fm_paged_append_args type;
  const call *prepared = prepare_example(op, args, (call_options){.layout = PADDED});
  EXPECT_REFUSAL_WITH(type, k.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "k");
  EXPECT_REFUSAL_WITH(type, k.shape[1], 4097, FM_UNSUPPORTED, "Hkv");
  EXPECT_REFUSAL_WITH(type, k.shape[2], 0, FM_INVALID_ARGUMENT, "k");
  EXPECT_REFUSAL_WITH(type, v.shape[2], 1025, FM_UNSUPPORTED, "v");
  EXPECT_REFUSAL_WITH(type, v.dtype, FM_F16, FM_INVALID_ARGUMENT, "v");
  EXPECT_REFUSAL_WITH(type, k_cache.shape[0], 1 << 28, FM_UNSUPPORTED, "k_cache");
  EXPECT_REFUSAL_WITH(type, k_cache.shape[3], 32, FM_INVALID_ARGUMENT, "k_cache");
  EXPECT_REFUSAL_WITH(type, v_cache.shape[1], 4, FM_INVALID_ARGUMENT, "v_cache");
  EXPECT_REFUSAL_WITH(type, v_cache.ndim, 3, FM_INVALID_ARGUMENT, "v_cache");
  EXPECT_REFUSAL_WITH(type, v_cache.dtype, FM_BF16, FM_INVALID_ARGUMENT, "v_cache");
  EXPECT_REFUSAL_WITH(type, kv_scales.shape[1], 1, FM_INVALID_ARGUMENT, "kv_scales");
  EXPECT_REFUSAL_WITH(type, kv_scales.shape[2], 1, FM_INVALID_ARGUMENT, "kv_scales");

  type *placed = prepared->args;
  placed->k_cache.dtype = FM_BF16;
  EXPECT_REFUSAL_WITH(type, v_cache.dtype, FM_BF16, FM_INVALID_ARGUMENT, "kv_scales");
  placed->k.shape[0] = placed->v.shape[0] = placed->slots.shape[0] = 1 << 30;
  placed->k.shape[1] = 5;
  EXPECT_REFUSAL_WITH(type, v.shape[1], 5, FM_UNSUPPORTED, "T * Hkv");
}

TEST(append_refuses_mismatches_and_sizes_past_its_limits, 0) {
  check_example(&paged_append_op, check_limits);
}
