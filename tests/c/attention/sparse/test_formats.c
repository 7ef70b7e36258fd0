/* Sparse attention over the formats that a call has to name, and over plain e4m3 under bf16. */
#include "fixture.h"

#include "core/examples.h"

typedef fm_sparse_attention_args type;

TEST(attention_over_named_formats, QUICK) {
  for (int i = 0; i < NAMED_CACHES; i++)
    check_masked_caches((cached_shape){named_caches[i], 2, i % 2 ? 3 : 33, {70, 20}},
                        i % 3 ? DENSE : UNALIGNED);
}

TEST(attention_over_named_formats_at_every_tile_of_heads, 0) {
  for (int i = 0; i < 2 * NAMED_CACHES; i++)
    check_masked_caches(
        (cached_shape){named_caches[i / 2], 3, (int[]){8, 16, 32, 70}[(i + i / 4) % 4], {330, 130}},
        DENSE);
}

TEST(attention_ignores_unlisted_rows_in_named_formats, 0) {
  for (int i = 0; i < NAMED_CACHES; i++) {
    const type args = masked_cached_args((cached_shape){named_caches[i], 6, 4, {21, 13}});
    poison_unnamed_slots(&args);
    check_attention(&args, PADDED);
  }
}

TEST(attention_to_a_nan_scale_is_nan_in_named_formats, 0) {
  for (int i = 0; i < NAMED_CACHES; i++) {
    const type args = cached_args((cached_shape){named_caches[i], 2, 2, {20, 9}}, 40);
    const fm_tensor scales = row_at(&args.kv, args.format, 0).scales;
    set(&scales, scales.shape[0] - 1, scales.dtype == FM_U8 ? 255 : NAN);
    fill_integers(&args.indices, 1, 39);
    set(&args.indices, 7, 0);
    check_attention(&args, DENSE);
  }
}

TEST(attention_of_bf16_over_e4m3, QUICK) {
  const sparse_caches odd_width = {45, 1, {{ROWS_E4M3, 3}}};
  for (int i = 0; i <= E4M3_CACHES; i++) {
    const sparse_caches caches = i < E4M3_CACHES ? e4m3_caches[i] : odd_width;
    type args = masked_cached_args((cached_shape){caches, 2, i % 2 ? 3 : 33, {70, 20}});
    args.q = tensor_new(FM_BF16, 3, args.q.shape);
    args.q_scale = (fm_tensor){0};
    args.out = TENSOR(FM_BF16, 2, args.q.shape[1], min(caches.dim, 512));
    fill_normal(&args.q);
    check_attention(&args, i % 3 ? UNALIGNED : DENSE);
  }
}

static void check_refusals(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, format, FM_KV_AUTO, FM_INVALID_ARGUMENT, "format");
  EXPECT_REFUSAL_WITH(type, extra_format, FM_KV_AUTO, FM_INVALID_ARGUMENT, "extra_format");
  EXPECT_REFUSAL_WITH(type, format, FM_KV_V41_FP4, FM_INVALID_ARGUMENT, "kv");
  EXPECT_REFUSAL_WITH(type, format, FM_KV_BF16, FM_INVALID_ARGUMENT, "kv");
  EXPECT_REFUSAL_WITH(type, format, -1, FM_INVALID_ARGUMENT, "format");
  EXPECT_REFUSAL_WITH(type, extra_format, 10, FM_INVALID_ARGUMENT, "extra_format");
  type *placed = prepared->args;
  placed->extra_format = FM_KV_AUTO;
  placed->extra_kv = placed->kv;
  placed->extra_kv.shape[2] = 512;
  EXPECT_REFUSAL_WITH(type, extra_kv.dtype, FM_E4M3, FM_INVALID_ARGUMENT, "extra_kv");
}

TEST(attention_never_guesses_a_format, 0) {
  const type args = cached_args((cached_shape){named_caches[5], 2, 2, {20, 9}}, 40);
  FOR_EACH_BACKEND(0)
    check_refusals(&sparse_attention_op, &args);
}
