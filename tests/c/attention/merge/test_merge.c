#include "fixture.h"

#include "attention/sparse/fixture.h"
#include "core/examples.h"

#include <float.h>

static const fm_dtype dtypes[] = {FM_BF16, FM_F32, FM_F16};

/* Each pair of dtypes. */
static void check_shape(int parts, int queries, int heads, int value_dim, layout arrangement) {
  for (int i = 0; i < 9; i++) {
    const fm_merge_attention_args args =
        merge_args((merge_shape){dtypes[i / 3], dtypes[i % 3], parts, queries, heads, value_dim});
    add_empty_parts(&args);
    check_merge(&args, arrangement);
  }
}

TEST(merge_any_number_of_parts, QUICK) {
  const int counts[] = {0, 1, 2, 3, 4, 5, 33};
  for (int i = 0; i < COUNT(counts); i++)
    check_shape(counts[i], 3, 5, 64, DENSE);
}

TEST(merge_at_any_width, 0) {
  const int widths[] = {1, 7, 8, 17, 100, 512, 1024, 1025, 2104};
  for (int i = 0; i < COUNT(widths); i++)
    check_shape(2 + i % 2, 2, 3, widths[i], i % 3 ? DENSE : PADDED);
  const fm_merge_attention_args widest = merge_args((merge_shape){FM_BF16, FM_F32, 2, 1, 2, 65536});
  check_merge(&widest, DENSE);
}

TEST(merge_no_heads_and_many, 0) {
  check_shape(2, 0, 4, 16, DENSE);
  check_shape(2, 4, 0, 16, DENSE);
  check_shape(2, 3, 4096, 3, DENSE);
}

TEST(merge_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    check_shape(3, 4, 5, 40, arrangement);
}

TEST(merge_without_sink_or_lse, 0) {
  fm_merge_attention_args args = merge_args((merge_shape){FM_F32, FM_F32, 2, 9, 3, 32});
  add_empty_parts(&args);
  args.sink = (fm_tensor){0};
  check_merge(&args, DENSE);
  args.lse = (fm_tensor){0};
  check_merge(&args, DENSE);
}

/* Every pair of the values as two parts, under each as the sink. NaN is a part's only. */
TEST(merge_extreme_lse_values_and_sinks, 0) {
  const double values[] = {-INFINITY, -FLT_MAX, -1e30,   -200,     0,  1,
                           200,       1e30,     FLT_MAX, INFINITY, NAN};
  const int count = COUNT(values), sinks = count - 1;
  const fm_merge_attention_args args =
      merge_args((merge_shape){FM_BF16, FM_F32, 2, count * count, sinks, 8});
  for (int h = 0; h < sinks; h++) {
    set(&args.sink, h, values[h]);
    for (int t = 0; t < count * count; t++) {
      set(&args.parts_lse, t * sinks + h, values[t / count]);
      set(&args.parts_lse, (count * count + t) * sinks + h, values[t % count]);
    }
  }
  check_merge(&args, DENSE);
}

TEST(merge_of_one_part_is_that_part, 0) {
  fm_merge_attention_args args = merge_args((merge_shape){FM_F32, FM_F32, 1, 4, 5, 24});
  args.sink = (fm_tensor){0};
  FOR_EACH_BACKEND(0)
    if (run(&merge_attention_op, &args, DENSE)) {
      expect_same_bits("out", &args.out, &args.parts);
      expect_same_bits("lse", &args.lse, &args.parts_lse);
    }
}

/* The first query alone, with a further part that is empty, and out of alignment. */
TEST(merge_gives_a_head_the_same_bits_in_any_call, 0) {
  const fm_merge_attention_args batch = merge_args((merge_shape){FM_BF16, FM_F32, 2, 40, 1, 512});
  fm_merge_attention_args alone = merge_args((merge_shape){FM_BF16, FM_F32, 3, 1, 1, 512});
  alone.sink = batch.sink;
  set(&alone.parts_lse, 2, -INFINITY);
  for (int64_t part = 0; part < 2; part++) {
    set(&alone.parts_lse, part, get(&batch.parts_lse, part * 40));
    for (int64_t d = 0; d < 512; d++)
      set(&alone.parts, part * 512 + d, get(&batch.parts, part * 40 * 512 + d));
  }
  FOR_EACH_BACKEND(0)
    if (run(&merge_attention_op, &batch, DENSE) && run(&merge_attention_op, &alone, UNALIGNED)) {
      expect_same_bits("out", &alone.out, &batch.out);
      expect_same_bits("lse", &alone.lse, &batch.lse);
    }
}

/* Attention over places `begin` to `end` - 1 of each list, into one of the parts. */
static bool attend_to_part(fm_sparse_attention_args args, int64_t begin, int64_t end,
                           const fm_merge_attention_args *merge, int64_t part) {
  const int64_t length = args.indices.shape[1];
  args.indices = tensor_copy(&args.indices);
  for (int64_t i = 0; i < element_count(&args.indices); i++)
    if (i % length < begin || i % length >= end)
      set(&args.indices, i, -1);
  args.sink = (fm_tensor){0};
  args.out.data = (char *)merge->parts.data + part * byte_count(&args.out);
  args.lse.data = (char *)merge->parts_lse.data + part * byte_count(&args.lse);
  return run_once(&sparse_attention_op, &args, (call_options){0});
}

/* The first part is empty for every query, and all of them for the first query. */
TEST(merge_of_unequal_parts_equals_one_pass, 0) {
  const int64_t edges[] = {0, 0, 11, 90};
  fm_sparse_attention_args whole = sparse_args((sparse_shape){3, 50, 4, 64, 48, 90});
  add_sink(&whole);
  set_row(&whole.indices, 0, -1);
  fm_merge_attention_args merge = merge_args((merge_shape){FM_BF16, FM_F32, 3, 3, 4, 48});
  merge.sink = whole.sink;
  FOR_EACH_BACKEND(0) {
    bool ran = run(&sparse_attention_op, &whole, DENSE);
    for (int part = 0; ran && part < 3; part++)
      ran = attend_to_part(whole, edges[part], edges[part + 1], &merge, part);
    if (!ran || !run(&merge_attention_op, &merge, DENSE))
      continue;
    truth out = truth_for(&merge.out);
    out.values = as_doubles(&whole.out);
    expect_close_rows("out", &merge.out, out, 8e-3);
    expect_close_elements("lse", &merge.lse, as_doubles(&whole.lse), 1e-4);
  }
}

static void check_limits(const operation *op, const void *args) {
  typedef fm_merge_attention_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, parts.shape[0], (1 << 30) + 1, FM_UNSUPPORTED, "parts");
  EXPECT_REFUSAL_WITH(type, parts.shape[1], (1 << 30) + 1, FM_UNSUPPORTED, "parts");
  EXPECT_REFUSAL_WITH(type, parts.shape[2], 4097, FM_UNSUPPORTED, "parts");
  EXPECT_REFUSAL_WITH(type, parts.shape[3], 65537, FM_UNSUPPORTED, "parts");
  EXPECT_REFUSAL_WITH(type, parts.shape[3], 0, FM_INVALID_ARGUMENT, "parts");
  EXPECT_REFUSAL_WITH(type, parts.dtype, FM_E4M3, FM_INVALID_ARGUMENT, "parts");
  EXPECT_REFUSAL_WITH(type, out.shape[2], 128, FM_INVALID_ARGUMENT, "out");
}

TEST(merge_refuses_calls_past_its_limits, 0) { check_example(&merge_attention_op, check_limits); }
