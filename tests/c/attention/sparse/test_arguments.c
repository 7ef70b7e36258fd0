/* The arguments that sparse attention takes and refuses. */
#include "fixture.h"

#include "core/examples.h"

#include <string.h>

typedef fm_sparse_attention_args type;

static void group_queries(type *args, int64_t groups) {
  FOR_EACH_FIELD(f, &sparse_attention_op)
    if (!(f->flags & KV_CACHE) && tensor_in(args, f) != &args->sink)
      tensor_split_rows(tensor_in(args, f), groups);
}

TEST(attention_queries_may_come_as_b_and_next_n, 0) {
  const layout arrangements[] = {DENSE, PADDED, REVERSED};
  const int group_counts[] = {1, 2, 3, 6};
  for (int i = 0; i < COUNT(group_counts); i++) {
    type args = cached_args((cached_shape){cache_pairs[i], 6, 3, {130, 40}}, 60);
    add_masks_and_sink(&args);
    args.max_logits = TENSOR(FM_F32, 6, 3);
    describe_attention(&args, DENSE);
    FOR_EACH_BACKEND(0)
      for (int a = 0; a < COUNT(arrangements); a++) {
        describe_variant("B=%d %s", group_counts[i], layout_name(arrangements[a]));
        const call *prepared =
            prepare_example(&sparse_attention_op, &args, (call_options){.layout = arrangements[a]});
        const call *grouped = call_variant(prepared);
        group_queries(grouped->args, group_counts[i]);
        EXPECT_OK(call_launch(grouped));
        expect_plain_result(prepared, &args, "with queries as [B, next_n]");
      }
  }
}

/* What follows `scale` is not this program's to give, so it must not be read. */
TEST(attention_takes_a_struct_that_ends_at_scale, 0) {
  const type args = masked_cached_args((cached_shape){lone_caches[4], 6, 3, {130}});
  FOR_EACH_BACKEND(0) {
    const call *prepared = prepare_example(&sparse_attention_op, &args, (call_options){0});
    const size_t size = offsetof(type, scale) + sizeof args.scale;
    const buffer old = buffer_new(size, sizeof size, false, true);
    memcpy(old.data, prepared->args, size);
    memcpy(old.data, &size, sizeof size);
    EXPECT_OK(fm_sparse_attention((const type *)old.data, &prepared->context));
    expect_plain_result(prepared, &args, "with the struct as first released");
  }
}

#define EXPECT_CACHE_REFUSAL(member, value, status)        \
  do {                                                     \
    const call *spoiled = call_variant(prepared);          \
    describe_variant("%s.%s = %s", name, #member, #value); \
    list_in(spoiled->args, which).kv->member = value;      \
    expect_refusal(spoiled, status, name);                 \
  } while (0)

static void check_cache_refusals(const call *prepared, int which, row_format format) {
  const char *name = which ? "extra_kv" : "kv";
  const fm_tensor cache = *list_in(prepared->args, which).kv;
  EXPECT_CACHE_REFUSAL(ndim, 1, FM_INVALID_ARGUMENT);
  EXPECT_CACHE_REFUSAL(ndim, 4, FM_INVALID_ARGUMENT);
  EXPECT_CACHE_REFUSAL(dtype, FM_E4M3, FM_INVALID_ARGUMENT);
  EXPECT_CACHE_REFUSAL(dtype, format == ROWS_BF16 ? FM_U8 : FM_BF16, FM_INVALID_ARGUMENT);
  EXPECT_CACHE_REFUSAL(shape[0], (1 << 30) / cache.shape[1] + 1, FM_UNSUPPORTED);
  EXPECT_CACHE_REFUSAL(shape[1], 0, FM_INVALID_ARGUMENT);
  EXPECT_CACHE_REFUSAL(shape[2], cache.shape[2] - 4, FM_INVALID_ARGUMENT);
  EXPECT_CACHE_REFUSAL(strides[2], 2, FM_INVALID_ARGUMENT);
  EXPECT_CACHE_REFUSAL(data, (char *)cache.data + 1, FM_INVALID_ARGUMENT);
  if (format == ROWS_BF16)
    return;
  EXPECT_CACHE_REFUSAL(shape[2], format == ROWS_V4 ? 656 : 584, FM_INVALID_ARGUMENT); /* not D */
  EXPECT_CACHE_REFUSAL(data, (char *)cache.data + 2, FM_INVALID_ARGUMENT);
  EXPECT_CACHE_REFUSAL(strides[0], cache.strides[0] - 2, FM_INVALID_ARGUMENT);
  EXPECT_CACHE_REFUSAL(strides[1], format == ROWS_V4 ? 576 : cache.strides[1] - 2,
                       FM_INVALID_ARGUMENT);
}

TEST(attention_refuses_a_cache_that_does_not_fit_its_format, 0) {
  for (int pair = 0; pair < 4; pair++) {
    const type args = cached_args((cached_shape){cache_pairs[pair], 2, 2, {9, 9}}, 100);
    describe_attention(&args, PADDED);
    FOR_EACH_BACKEND(0) {
      const call *prepared =
          prepare_example(&sparse_attention_op, &args, (call_options){.layout = PADDED});
      for (int which = 0; which < 2; which++)
        check_cache_refusals(prepared, which, cache_pairs[pair].of[which].format);
    }
  }
}

static void check_extra_list(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  type *placed = prepared->args;
  const fm_tensor absent = {0};
  EXPECT_REFUSAL_WITH(type, extra_indices.shape[1], (1 << 30) + 1, FM_UNSUPPORTED, "extra_indices");
  const fm_tensor lengths = placed->extra_lengths;
  placed->extra_lengths = absent;
  EXPECT_REFUSAL_WITH(type, extra_kv, absent, FM_INVALID_ARGUMENT, "extra_kv");
  EXPECT_REFUSAL_WITH(type, extra_indices, absent, FM_INVALID_ARGUMENT, "extra_indices");
  placed->extra_kv = placed->extra_indices = absent;
  EXPECT_REFUSAL_WITH(type, extra_lengths, lengths, FM_INVALID_ARGUMENT, "extra_kv");
}

TEST(attention_refuses_part_of_an_extra_list, 0) {
  check_example(&sparse_attention_op, check_extra_list);
}

static void check_e4m3_operands(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, kv.dtype, FM_BF16, FM_INVALID_ARGUMENT, "kv");
  EXPECT_REFUSAL_WITH(type, extra_kv.dtype, FM_U8, FM_INVALID_ARGUMENT, "extra_kv");
  EXPECT_REFUSAL_WITH(type, out.dtype, FM_E4M3, FM_INVALID_ARGUMENT, "out");
}

static void check_fp8_options(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  fm_tensor one = ((const type *)prepared->args)->sink;
  one.shape[0] = 1;
  EXPECT_REFUSAL_WITH(type, q_scale, one, FM_INVALID_ARGUMENT, "q_scale");
  EXPECT_REFUSAL_WITH(type, kv_scale, one, FM_INVALID_ARGUMENT, "kv_scale");
  EXPECT_REFUSAL_WITH(type, fp8_probabilities, 1, FM_INVALID_ARGUMENT, "fp8_probabilities");
}

TEST(attention_in_e4m3_refuses_to_mix_with_bf16, 0) {
  check_example(&sparse_e4m3_op, check_e4m3_operands);
  check_example(&sparse_attention_op, check_fp8_options);
}

TEST(attention_refuses_queries_grouped_two_ways, 0) {
  const type args = masked_cached_args((cached_shape){cache_pairs[0], 6, 2, {9, 9}});
  FOR_EACH_BACKEND(0) {
    const call *prepared =
        prepare_example(&sparse_attention_op, &args, (call_options){.layout = PADDED});
    type *placed = prepared->args;
    fm_tensor in_threes = placed->extra_indices;
    tensor_split_rows(&in_threes, 3);
    group_queries(placed, 2);
    EXPECT_REFUSAL_WITH(type, extra_indices, in_threes, FM_INVALID_ARGUMENT, "extra_indices");
  }
}
