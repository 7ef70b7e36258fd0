/* What the block-scaled product refuses. */
#include "fixture.h"

#include "core/examples.h"

#include <string.h>

#define INVALID(member, value, culprit) \
  EXPECT_REFUSAL_WITH(fm_gemm_args, member, value, FM_INVALID_ARGUMENT, culprit)
#define UNSUPPORTED(member, value, culprit) \
  EXPECT_REFUSAL_WITH(fm_gemm_args, member, value, FM_UNSUPPORTED, culprit)

static void check_refusals(gemm_case c, bool tiled, void (*check)(const call *prepared)) {
  fm_gemm_args args = gemm_inputs(c);
  if (tiled)
    args.b = tiled_copy(&args.b);
  FOR_EACH_BACKEND(0) {
    const call *prepared = call_prepare(&gemm_op, &args, (call_options){0});
    if (prepared)
      check(prepared);
  }
}

static void check_scales(const call *prepared) {
  INVALID(b.scales.shape[1], 2, "b.scales");
  EXPECT(strstr(fm_last_error(), "expected shape [2, 3] for b.values of shape [136, 384]"));
  EXPECT(strstr(fm_last_error(), "got [2, 2]"));
  INVALID(a.scales.ndim, 1, "a.scales");
  EXPECT(strstr(fm_last_error(), "[5, 384]") && strstr(fm_last_error(), "got [5]"));
  INVALID(a.block_k, 64, "a.scales");
  INVALID(a.block_k, 0, "a.scales");
  INVALID(a.block_k, INT64_MAX - 31, "a.scales");
  INVALID(b.block_rows, 1, "b.scales");
  INVALID(b.block_rows, INT64_MAX, "b.scales");
  INVALID(b.block_k, 144, "b.block_k");
  INVALID(b.block_k, -128, "b.block_k");
  INVALID(a.block_rows, -1, "a.block_rows");
  INVALID(b.scales.dtype, FM_E4M3, "b.scales");
  INVALID(b.scales, (fm_tensor){0}, "b.scales");
}

static void check_formats_and_limits(const call *prepared) {
  INVALID(a.values.dtype, FM_I32, "a.values");
  INVALID(b.values.dtype, FM_E4M3_FNUZ, "b.values");
  INVALID(b.values.dtype, FM_U8, "b.values");
  INVALID(b.values.shape[1], 383, "b.values");
  INVALID(out.dtype, FM_E4M3, "out");
  INVALID(out.shape[1], 135, "out");
  INVALID(expected_rows, -1, "expected_rows");
  UNSUPPORTED(a.values.shape[0], (1 << 30) + 1, "a.values");
  UNSUPPORTED(a.values.shape[1], (1 << 30) + 1, "a.values");
  UNSUPPORTED(out.shape[1], (1 << 30) + 1, "out");
  UNSUPPORTED(a.layout, FM_LAYOUT_TILES_1, "a.layout");
  UNSUPPORTED(b.layout, 2, "b.layout");
  INVALID(b.layout, FM_LAYOUT_TILES_1, "b.values");
}

TEST(gemm_refuses_scales_that_do_not_fit, 0) {
  check_refusals((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 5, 136, 384, .out = FM_BF16}, false,
                 check_scales);
}

TEST(gemm_refuses_other_formats_and_sizes, 0) {
  check_refusals((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 5, 136, 384, .out = FM_BF16}, false,
                 check_formats_and_limits);
}

static void check_groups(const call *prepared) {
  const fm_gemm_args *placed = prepared->args;
  INVALID(group_counts, placed->group_ends, "group_counts");
  INVALID(group_ends, (fm_tensor){0}, "group_ends");
  INVALID(group_ends.shape[0], 2, "group_ends");
  INVALID(b.values.ndim, 2, "b.values");
  INVALID(bias.ndim, 1, "bias");
  UNSUPPORTED(b.values.shape[0], 65537, "b.values");
  const call *spoiled = call_variant(prepared);
  fm_gemm_args *args = spoiled->args;
  args->a.values.shape[0] = args->a.scales.shape[0] = args->out.shape[0] = 1 << 29;
  expect_refusal(spoiled, FM_UNSUPPORTED, "G * M");
}

TEST(gemm_refuses_an_unclear_grouping, 0) {
  check_refusals((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 5, 16, 128, .bias = FM_F32,
                             .by = BY_ENDS, .groups = 3},
                 false, check_groups);
}

static void check_tiles(const call *prepared) {
  UNSUPPORTED(b.layout, 2, "b.layout");
  EXPECT(strstr(fm_last_error(), "version 2"));
  INVALID(b.layout, FM_LAYOUT_PLAIN, "b.values");
  INVALID(out.shape[1], 128, "b.values");
  INVALID(b.values.shape[1], 1, "b.values");
  INVALID(b.values.shape[2], 4096, "b.values");
  INVALID(b.values.strides[2], 1, "b.values");
  INVALID(b.block_k, 64, "b.scales");
  INVALID(b.block_rows, 64, "b.scales");
}

TEST(gemm_refuses_tiles_that_do_not_fit, 0) {
  check_refusals((gemm_case){FP8_ACTIVATIONS, MXFP4, 5, 136, 384, .out = FM_BF16}, true,
                 check_tiles);
}
