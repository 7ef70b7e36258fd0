/* What dense attention refuses. */
#include "fixture.h"

#include "core/examples.h"

#define INVALID(member, value, culprit) \
  EXPECT_REFUSAL_WITH(dense_args, member, value, FM_INVALID_ARGUMENT, culprit)
#define UNSUPPORTED(member, value, culprit) \
  EXPECT_REFUSAL_WITH(dense_args, member, value, FM_UNSUPPORTED, culprit)

/* Runs `check` on a call of two sequences, with three queries and five pages of 16 each. */
static void check_refusals(dense_types types, dense_paging paging,
                           void (*check)(const call *prepared, const dense_args *placed)) {
  const dense_args args =
      dense_inputs((dense_case){types, paging, .page_size = 16, .kv_heads = 2, .group = 2,
                                .sequences = 2, .of = {{3, 70}, {3, 70}}, .even = true});
  FOR_EACH_BACKEND(0) {
    const call *prepared = prepare_example(&dense_op, &args, (call_options){0});
    check(prepared, prepared->args);
  }
}

static void check_head_sizes(const call *prepared, const dense_args *placed) {
  const int sizes[][2] = {{4, 8}, {100, 96}, {128, 60}, {584, 512}, {576, 520}};
  for (int i = 0; i < COUNT(sizes); i++) {
    const call *spoiled = call_variant(prepared);
    dense_args *args = spoiled->args;
    args->q.shape[2] = args->k.shape[3] = sizes[i][0];
    args->out.shape[2] = args->v.shape[3] = sizes[i][1];
    describe_variant("(%d, %d)", sizes[i][0], sizes[i][1]);
    expect_refusal(spoiled, FM_UNSUPPORTED, "head sizes");
  }
  INVALID(k.shape[3], 64, "k");
  INVALID(out.shape[2], 64, "out");
  INVALID(v.shape[2], 1, "v");
  UNSUPPORTED(q.shape[1], 4097, "q");
  const call *spoiled = call_variant(prepared);
  dense_args *args = spoiled->args;
  args->k.shape[2] = args->v.shape[2] = placed->q.shape[1] - 1;
  expect_refusal(spoiled, FM_INVALID_ARGUMENT, "Hkv");
}

TEST(dense_refuses_other_head_sizes_and_counts, 0) {
  check_refusals(ALL_BF16, BY_TABLE, check_head_sizes);
}

static void check_fp8(const call *prepared, const dense_args *placed) {
  INVALID(kv_scales.shape[0], placed->k.shape[0] + 1, "kv_scales");
  INVALID(kv_scales.shape[1], 1, "kv_scales");
  INVALID(kv_scales.shape[2], 1, "kv_scales");
  INVALID(kv_scales.ndim, 2, "kv_scales");
  INVALID(q_scale.shape[0], 2, "q_scale");
  INVALID(q_scale.dtype, FM_I32, "q_scale");
  INVALID(q.dtype, FM_BF16, "q_scale");
  INVALID(k.dtype, FM_BF16, "k");
  INVALID(v.dtype, FM_BF16, "v");
  INVALID(out.dtype, FM_E4M3, "out");
}

static void check_bf16(const call *prepared, const dense_args *placed) {
  INVALID(k.dtype, FM_F16, "k");
  INVALID(v.dtype, FM_E4M3, "v");
  INVALID(out.dtype, FM_F16, "out");
  const fm_tensor scales = {placed->lse.data, FM_F32, 3, .shape = {placed->k.shape[0], 2, 2}};
  INVALID(kv_scales, scales, "kv_scales");
  INVALID(fp8_probabilities, 1, "fp8_probabilities");
}

TEST(dense_refuses_mismatched_scales_and_dtypes, 0) {
  check_refusals(FP8_TO_BF16, BY_TABLE, check_fp8);
  check_refusals(ALL_BF16, BY_TABLE, check_bf16);
}

static void check_table(const call *prepared, const dense_args *placed) {
  INVALID(page_indptr, placed->kv_lengths, "page_indptr");
  INVALID(last_page_lengths, placed->kv_lengths, "block_table");
  INVALID(kv_offsets, placed->kv_lengths, "kv_offsets");
  INVALID(q_offsets, placed->kv_lengths, "q_offsets");
  UNSUPPORTED(block_table.shape[1], (1 << 26) + 1, "block_table");
}

static void check_lists(const call *prepared, const dense_args *placed) {
  INVALID(kv_lengths, placed->last_page_lengths, "kv_lengths");
  INVALID(kv_offsets, placed->page_indptr, "kv_offsets");
  UNSUPPORTED(page_indices.shape[0], (1 << 26) + 1, "page_indices");
}

static void check_offsets(const call *prepared, const dense_args *placed) {
  INVALID(kv_lengths, placed->kv_offsets, "kv_lengths");
  INVALID(kv_offsets.shape[0], 0, "kv_offsets");
  INVALID(kv_offsets.shape[0], 1, "kv_offsets");
  INVALID(kv_offsets.shape[0], 5, "kv_offsets");
  const call *spoiled = call_variant(prepared);
  dense_args *args = spoiled->args;
  args->k.shape[0] = args->v.shape[0] = (1 << 26) + 1;
  expect_refusal(spoiled, FM_UNSUPPORTED, "k");
}

static void check_in_order(const call *prepared, const dense_args *placed) {
  INVALID(kv_lengths.shape[0], 3, "k");
  fm_tensor grouped = placed->q;
  tensor_split_rows(&grouped, 3);
  INVALID(q, grouped, "kv_lengths");
}

TEST(dense_refuses_mixed_or_mismatched_paging, 0) {
  check_refusals(ALL_BF16, BY_TABLE, check_table);
  check_refusals(ALL_BF16, BY_LISTS, check_lists);
  check_refusals(ALL_BF16, BY_OFFSETS, check_offsets);
  check_refusals(ALL_BF16, IN_ORDER, check_in_order);
}

static void check_options(const call *prepared, const dense_args *placed) {
  (void)placed;
  INVALID(scale, -1, "scale");
  INVALID(scale, NAN, "scale");
  INVALID(scale, 1e39, "scale");
  INVALID(soft_cap, -30, "soft_cap");
  INVALID(soft_cap, INFINITY, "soft_cap");
  INVALID(window, -1, "window");
  INVALID(window_after, -1, "window_after");
}

TEST(dense_refuses_wrong_options, 0) { check_refusals(ALL_BF16, BY_TABLE, check_options); }
