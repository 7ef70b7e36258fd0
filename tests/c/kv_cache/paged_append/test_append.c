#include "fixture.h"

#include <float.h>

static const fm_dtype dtypes[] = {FM_F32, FM_BF16, FM_F16};

static void check_shape(append_shape shape, fm_dtype dtype, cache_kind kind, layout arrangement) {
  const fm_paged_append_args args = paged_append_args(shape, dtype, kind);
  skip_some_tokens(&args);
  check_paged_append(&args, arrangement);
}

TEST(append_each_dtype_to_each_cache, QUICK) {
  for (int c = 0; c < CACHE_KINDS; c++)
    for (int i = 0; i < COUNT(dtypes); i++)
      check_shape((append_shape){21, 2, 192, 128, 6, 16}, dtypes[i], cache_kinds[c], DENSE);
}

TEST(append_rows_of_any_width, 0) {
  const int widths[] = {1, 7, 8, 17, 64, 100, 129, 256, 1023, 1024};
  for (int c = 0; c < CACHE_KINDS; c++)
    for (int w = 0; w < COUNT(widths); w++)
      check_shape((append_shape){5, 1 + w % 3, widths[w], widths[(w + 3) % COUNT(widths)], 3, 4},
                  dtypes[(c + w) % 3], cache_kinds[c], w % 2 ? PADDED : DENSE);
}

TEST(append_at_any_page_size_in_every_layout, 0) {
  const int page_sizes[] = {0, 1, 3, 16, 70};
  for (int c = 0; c < CACHE_KINDS; c++)
    for (int s = 0; s < COUNT(page_sizes); s++)
      for (layout arrangement = DENSE; arrangement <= REVERSED; arrangement++)
        check_shape((append_shape){15, 3, 32, 24, page_sizes[s] > 3 ? 5 : 20, page_sizes[s]},
                    dtypes[(s + arrangement) % 3], cache_kinds[c], arrangement);
}

TEST(append_at_offsets_past_32_bits, 0) {
  const fm_paged_append_args args =
      paged_append_args((append_shape){5, 2, 64, 64, 3, 4}, FM_BF16, GROWING_CACHE);
  const char *const names[] = {"k", "k_cache", "v_cache"};
  describe_case("far rows");
  FOR_EACH_BACKEND(0) {
    const void *near = with_own_outputs(&paged_append_op, &args);
    append_in_place(near, (call_options){0});
    for (int i = 0; i < COUNT(names); i++) {
      const void *far = with_own_outputs(&paged_append_op, &args);
      if (append_in_place(far, (call_options){.layout = FAR, .only = names[i]}))
        expect_same_outputs(&paged_append_op, far, near, names[i]);
    }
  }
}

TEST(append_many_tokens_in_any_order, 0) {
  check_shape((append_shape){700, 2, 128, 128, 60, 16}, FM_BF16, GROWING_CACHE, DENSE);
  check_shape((append_shape){70001, 1, 2, 1, 3, 30000}, FM_F32, GROWING_CACHE, DENSE);
  check_shape((append_shape){3, 4096, 3, 2, 2, 3}, FM_F16, GROWING_CACHE, DENSE);
}

TEST(append_of_nothing_writes_nothing, QUICK) {
  for (int c = 0; c < CACHE_KINDS; c++) {
    check_shape((append_shape){0, 2, 8, 8, 3, 4}, FM_BF16, cache_kinds[c], DENSE);
    check_shape((append_shape){4, 2, 8, 8, 0, 4}, FM_BF16, cache_kinds[c], DENSE);
    fm_paged_append_args args =
        paged_append_args((append_shape){4, 2, 8, 8, 3, 4}, FM_BF16, cache_kinds[c]);
    fill(&args.slots, -1);
    check_paged_append(&args, DENSE);
    fill(&args.slots, 0);
    args.k_cache.shape[1] = args.v_cache.shape[1] = 0;
    check_paged_append(&args, DENSE);
  }
}

TEST(append_every_16_bit_code, 0) {
  for (int c = 0; c < CACHE_KINDS; c++)
    for (int i = 1; i < COUNT(dtypes); i++) {
      const fm_paged_append_args args =
          paged_append_args((append_shape){64, 1, 1024, 1, 32, 2}, dtypes[i], cache_kinds[c]);
      for (int64_t code = 0; code < 65536; code++)
        ((uint16_t *)args.k.data)[code] = (uint16_t)code;
      check_paged_append(&args, DENSE);
    }
}

/* Scales too: negative, subnormal, huge and NaN. */
TEST(append_random_f32_bits, 0) {
  for (int c = 0; c < CACHE_KINDS; c++) {
    const fm_paged_append_args args =
        paged_append_args((append_shape){200, 2, 64, 1, 150, 3}, FM_F32, cache_kinds[c]);
    const fm_tensor *const spoiled[] = {&args.k, &args.v, &args.kv_scales};
    for (int s = 0; s < COUNT(spoiled) && is_present(spoiled[s]); s++)
      for (int64_t i = 0; i < element_count(spoiled[s]); i++)
        ((uint32_t *)spoiled[s]->data)[i] = (uint32_t)random_bits();
    check_paged_append(&args, DENSE);
  }
}

/* Each value here and there in a head of ordinary numbers, and as a whole head. */
TEST(append_special_values, 0) {
  const double special[] = {NAN, INFINITY, -INFINITY, 0, -0.0, FLT_MAX, -65520, FLT_TRUE_MIN};
  enum { TOKENS = 2 * COUNT(special), DIM = 40 };
  for (int c = 0; c < CACHE_KINDS; c++)
    for (int i = 0; i < COUNT(dtypes); i++) {
      const fm_paged_append_args args = paged_append_args(
          (append_shape){TOKENS, 1, DIM, 8, 2 * TOKENS, 2}, dtypes[i], cache_kinds[c]);
      for (int64_t t = 0; t < TOKENS; t++)
        for (int64_t d = 0; d < DIM; d += t % 2 ? 1 : 13)
          set(&args.k, t * DIM + d, special[t / 2]);
      check_paged_append(&args, DENSE);
    }
}
