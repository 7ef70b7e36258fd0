/* How a page's scale moves. */
#include "fixture.h"

/* 448 times each power of two, and its neighbours in fp32. */
TEST(append_rounds_scales_up_only_past_a_power_of_two, 0) {
  enum { TOKENS = 230 };
  const fm_paged_append_args args =
      paged_append_args((append_shape){TOKENS, 3, 1, 1, TOKENS, 1}, FM_F32, GROWING_CACHE);
  for (int64_t t = 0; t < TOKENS; t++) {
    const float edge = ldexpf(t % 2 ? 448 : -448, (int)t - 110);
    set(&args.k, 3 * t, nextafterf(edge, 0));
    set(&args.k, 3 * t + 1, edge);
    set(&args.k, 3 * t + 2, nextafterf(edge, 2 * edge));
  }
  check_paged_append(&args, DENSE);
}

TEST(append_rescales_every_code_by_every_ratio, QUICK) {
  enum { RATIOS = 22, CODES = 256 };
  const fm_paged_append_args args =
      paged_append_args((append_shape){RATIOS, 1, CODES, 1, RATIOS, 2}, FM_F32, GROWING_CACHE);
  fill(&args.kv_scales, 1);
  fill(&args.live_rows, 1);
  for (int64_t page = 0; page < RATIOS; page++) {
    set(&args.slots, page, (double)(2 * page + 1));
    set_row(&args.k, page, ldexp(448, (int)page - 1));
  }
  for (int64_t i = 0; i < element_count(&args.k_cache); i++)
    ((uint8_t *)args.k_cache.data)[i] = (uint8_t)i;
  check_paged_append(&args, DENSE);
}

TEST(append_starts_afresh_without_live_rows_whatever_the_old_scale, QUICK) {
  const double olds[] = {NAN, INFINITY, -1, 0, 1e30};
  const fm_paged_append_args args =
      paged_append_args((append_shape){2, 1, 8, 8, 1, 4}, FM_BF16, GROWING_CACHE);
  fill(&args.live_rows, 0);
  set(&args.slots, 0, 1);
  set(&args.slots, 1, 0);
  set_row(&args.k, 0, 7);
  set_row(&args.k, 1, -1);
  for (int i = 0; i < COUNT(olds); i++) {
    describe_case("an old scale of %g", olds[i]);
    FOR_EACH_BACKEND(0) {
      fill(&args.kv_scales, olds[i]);
      fill(&args.k_cache, NAN);
      if (append_in_place(&args, (call_options){0}))
        EXPECT(get(&args.kv_scales, 0) == 0x1p-6 && get(&args.k_cache, 0) == -64 &&
               get(&args.k_cache, 8) == 448);
    }
  }
}

/* Magnitudes are within a range that cannot underflow, so no rescaling may cost a bit. */
TEST(append_token_by_token_equals_all_at_once, 0) {
  enum { TOKENS = 24 };
  const fm_paged_append_args whole =
      paged_append_args((append_shape){TOKENS, 2, 64, 64, 2, 16}, FM_F32, GROWING_CACHE);
  for (int64_t i = 0; i < element_count(&whole.k); i++) {
    const int64_t t = i / (element_count(&whole.k) / TOKENS);
    set(&whole.slots, t, (double)t);
    set(&whole.k, i, exp2(0.7 * (double)(t % 16)) * (1 + uniform_from(random_bits())));
    set(&whole.v, i, -exp2((double)random_between(0, t % 10) + uniform_from(random_bits())));
  }
  describe_case("rising tokens");
  FOR_EACH_BACKEND(0) {
    const void *at_once = with_own_outputs(&paged_append_op, &whole);
    fm_paged_append_args *one = with_own_outputs(&paged_append_op, &whole);
    fill(&whole.live_rows, 0);
    append_in_place(at_once, (call_options){0});
    for (int64_t t = 0; t < TOKENS; t++) {
      one->k = tensor_take_rows(&whole.k, &t, 1);
      one->v = tensor_take_rows(&whole.v, &t, 1);
      one->slots = tensor_take_rows(&whole.slots, &t, 1);
      append_in_place(one, (call_options){0});
      set(&whole.live_rows, t / 16, (double)(t % 16 + 1));
    }
    expect_same_outputs(&paged_append_op, one, at_once, "token by token against all at once");
  }
}

/* Each token goes over the oldest row. Two are far larger, and the scale falls back after them. */
TEST(append_to_a_ring_keeps_the_other_rows, QUICK) {
  enum { ROWS = 16, DIM = 32, TOKENS = 5 * ROWS };
  const fm_paged_append_args args =
      paged_append_args((append_shape){1, 1, DIM, DIM, 1, ROWS}, FM_F32, GROWING_CACHE);
  const fm_tensor written = TENSOR(FM_F32, ROWS, DIM);
  FOR_EACH_BACKEND(0)
    for (int64_t t = 0; t < TOKENS; t++) {
      const double size = t == ROWS ? 8 : t == 2 * ROWS + 3 ? 4096 : 1;
      fill_uniform(&args.k, size, 2 * size);
      for (int64_t d = 0; d < DIM; d++)
        set(&written, t % ROWS * DIM + d, get(&args.k, d));
      set(&args.slots, 0, (double)(t % ROWS));
      set(&args.live_rows, 0, (double)t);
      if (!append_in_place(&args, (call_options){0}))
        break;
      double worst = 0;
      for (int64_t i = 0; i < min(t + 1, ROWS) * DIM; i++)
        worst = fmax(worst,
                     fabs(get(&args.k_cache, i) * get(&args.kv_scales, 0) / get(&written, i) - 1));
      describe_variant("token %d", (int)t);
      EXPECT(worst <= 0x1p-4);
      EXPECT(t < TOKENS - 1 || get(&args.kv_scales, 0) == 0x1p-7);
    }
}

TEST(append_with_one_broadcast_scale_a_tensor, QUICK) {
  const fm_paged_append_args args = paged_append_args((append_shape){9, 1, 64, 64, 4, 4}, FM_BF16,
                                                      (cache_kind){FM_E4M3, FIXED_SCALES});
  for (int64_t i = 0; i < element_count(&args.kv_scales); i++)
    set(&args.kv_scales, i, i % 2 ? 0.3 : 0.011);
  check_paged_append(&args, BROADCAST);
}
