/* The limits and scalar arguments that each header states. */
#include "examples.h"

#include "attention/sparse/fixture.h"
#include "indexer/fixture.h"
#include "quant/fixture.h"
#include "topk/fixture.h"

static void check_indexer(const operation *op, const void *args) {
  typedef fm_indexer_topk_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, q.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "q");
  EXPECT_REFUSAL_WITH(type, k.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "k");
  EXPECT_REFUSAL_WITH(type, q.shape[1], 4097, FM_UNSUPPORTED, "q");
  EXPECT_REFUSAL_WITH(type, q.shape[2], 4097, FM_UNSUPPORTED, "q");
  EXPECT_REFUSAL_WITH(type, q.shape[1], 0, FM_INVALID_ARGUMENT, "q");
  EXPECT_REFUSAL_WITH(type, q.shape[2], 0, FM_INVALID_ARGUMENT, "q");
  EXPECT_REFUSAL_WITH(type, k.dtype, FM_BF16, FM_INVALID_ARGUMENT, "k");
  EXPECT_REFUSAL_WITH(type, k.shape[1], 16, FM_INVALID_ARGUMENT, "k");
  EXPECT_REFUSAL_WITH(type, indices.shape[1], (1 << 24) + 1, FM_UNSUPPORTED, "indices");
  EXPECT_REFUSAL_WITH(type, values.shape[1], 1, FM_INVALID_ARGUMENT, "values");
}

TEST(refuses_an_indexer_past_its_limits, 0) { check_example(&indexer_topk_op, check_indexer); }

static void check_sparse_attention(const operation *op, const void *args) {
  typedef fm_sparse_attention_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, q.shape[1], 4097, FM_UNSUPPORTED, "q");
  EXPECT_REFUSAL_WITH(type, q.shape[2], 1025, FM_UNSUPPORTED, "q");
  EXPECT_REFUSAL_WITH(type, kv.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "kv");
  EXPECT_REFUSAL_WITH(type, kv.shape[2], 512, FM_INVALID_ARGUMENT, "kv");
  EXPECT_REFUSAL_WITH(type, indices.shape[1], (1 << 30) + 1, FM_UNSUPPORTED, "indices");
  EXPECT_REFUSAL_WITH(type, out.shape[2], 577, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, out.shape[2], 0, FM_INVALID_ARGUMENT, "out");
  EXPECT_REFUSAL_WITH(type, scale, 0, FM_INVALID_ARGUMENT, "scale");
  EXPECT_REFUSAL_WITH(type, scale, NAN, FM_INVALID_ARGUMENT, "scale");
  EXPECT_REFUSAL_WITH(type, scale, 1e39, FM_INVALID_ARGUMENT, "scale");
}

TEST(refuses_attention_past_its_limits, 0) {
  check_example(&sparse_attention_op, check_sparse_attention);
}

static void check_quantization(const operation *op, const void *args) {
  typedef fm_quantize_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, x.ndim, 5, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[2], 0, FM_INVALID_ARGUMENT, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[2], (1 << 30) + 1, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, block_size, -1, FM_INVALID_ARGUMENT, "block_size");
  EXPECT_REFUSAL_WITH(type, block_size, 64, FM_INVALID_ARGUMENT, "scales");
  EXPECT_REFUSAL_WITH(type, block_size, 0, FM_INVALID_ARGUMENT, "scales");
}

TEST(refuses_quantization_past_its_limits, 0) { check_example(&quantize_op, check_quantization); }

static void check_selection(const operation *op, const void *args) {
  typedef fm_topk_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, x.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.shape[1], (1 << 30) + 1, FM_UNSUPPORTED, "x");
  EXPECT_REFUSAL_WITH(type, x.dtype, FM_E4M3, FM_INVALID_ARGUMENT, "x");
  EXPECT_REFUSAL_WITH(type, indices.shape[1], (1 << 30) + 1, FM_UNSUPPORTED, "indices");
  EXPECT_REFUSAL_WITH(type, values.shape[1], 1, FM_INVALID_ARGUMENT, "values");
  EXPECT_REFUSAL_WITH(type, values.dtype, FM_F16, FM_INVALID_ARGUMENT, "values");
}

static void check_temperature(const operation *op, const void *args) {
  typedef fm_topk_logprobs_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, temperature, -1, FM_INVALID_ARGUMENT, "temperature");
  EXPECT_REFUSAL_WITH(type, temperature, NAN, FM_INVALID_ARGUMENT, "temperature");
  EXPECT_REFUSAL_WITH(type, temperature, 0x1p-65, FM_INVALID_ARGUMENT, "temperature");
  EXPECT_REFUSAL_WITH(type, temperature, 0x1p65, FM_INVALID_ARGUMENT, "temperature");
  EXPECT_REFUSAL_WITH(type, logprobs.dtype, FM_BF16, FM_INVALID_ARGUMENT, "logprobs");
}

static void check_sort_width(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(fm_argsort_args, indices.shape[1], 1, FM_INVALID_ARGUMENT, "indices");
}

TEST(refuses_selection_past_its_limits, 0) {
  check_example(&topk_op, check_selection);
  check_example(&topk_logprobs_op, check_temperature);
  check_example(&argsort_op, check_sort_width);
}
