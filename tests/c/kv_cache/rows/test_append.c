#include "fixture.h"

#include <float.h>

static const fm_dtype dtypes[] = {FM_F32, FM_BF16, FM_F16};

static void check_masked(kv_shape shape, fm_dtype dtype, int tokens, int tail_dim,
                         layout arrangement) {
  const fm_kv_append_args args = append_args(shape, dtype, tokens, tail_dim);
  mask_some_slots(&args.slots, &args.cache);
  check_append(&args, arrangement);
}

TEST(kv_append_each_dtype_to_each_format, QUICK) {
  for (int f = 0; f < KV_FORMATS; f++)
    for (int i = 0; i < COUNT(dtypes); i++) {
      check_masked(kv_formats[f], dtypes[i], 21, NO_TAIL, DENSE);
      check_masked(kv_formats[f], dtypes[i], 6, 64, DENSE);
    }
}

TEST(kv_append_with_a_tail_of_any_width, 0) {
  const int widths[] = {0, 1, 8, 63, 72, 200, 511};
  for (int f = 0; f < KV_FORMATS; f++)
    for (int w = 0; w < COUNT(widths); w++)
      check_masked(kv_formats[f], dtypes[(f + w) % 3], 5, widths[w], PADDED);
}

TEST(kv_append_bf16_and_e4m3_rows_of_any_width, 0) {
  const int dims[] = {1, 7, 8, 17, 128, 255, 264, 1023, 1024};
  for (int d = 0; d < COUNT(dims); d++)
    for (layout arrangement = DENSE; arrangement <= PADDED; arrangement++)
      for (int f = 0; f < 2; f++)
        check_masked((kv_shape){kv_formats[f].format, dims[d], 3}, dtypes[d % 3], 7,
                     d % 2 ? dims[d] / 2 : NO_TAIL, arrangement);
}

TEST(kv_append_at_any_page_size_in_every_layout, 0) {
  const int page_sizes[] = {0, 1, 3, 16};
  for (int f = 0; f < KV_FORMATS; f++)
    for (int s = 0; s < COUNT(page_sizes); s++)
      for (layout arrangement = DENSE; arrangement <= REVERSED; arrangement++)
        check_masked((kv_shape){kv_formats[f].format, kv_formats[f].dim, page_sizes[s]},
                     dtypes[(s + arrangement) % 3], 15, s % 2 ? 64 : NO_TAIL, arrangement);
}

TEST(kv_append_many_tokens, 0) {
  check_masked((kv_shape){ROWS_V4, 512, 64}, FM_BF16, 515, 64, DENSE);
  check_masked((kv_shape){ROWS_BF16, 8, 64}, FM_F16, 70001, NO_TAIL, DENSE);
}

TEST(kv_append_of_nothing_writes_nothing, QUICK) {
  for (int f = 0; f < KV_FORMATS; f++) {
    check_masked(kv_formats[f], FM_BF16, 0, 64, DENSE);
    fm_kv_append_args args = append_args(kv_formats[f], FM_BF16, 3, 64);
    fill(&args.slots, -1);
    check_append(&args, DENSE);
    fill(&args.slots, 0);
    args.cache = blank_cache(kv_formats[f], 0);
    check_append(&args, DENSE);
  }
}

/* Each code among its neighbours, then beside 448, where the scale is 1 and ties are exact. */
TEST(kv_append_every_16_bit_code, 0) {
  for (int i = 1; i < COUNT(dtypes); i++)
    for (int step = 1; step <= 2; step++) {
      const fm_kv_append_args args =
          append_args((kv_shape){ROWS_V32, 576, 0}, dtypes[i], 128 * step, 64);
      fill(&args.x, 448);
      for (int64_t code = 0; code < 65536; code++)
        ((uint16_t *)args.x.data)[step * code] = (uint16_t)code;
      check_append(&args, DENSE);
    }
}

/* Every multiple of 1/4 up to 8 is a code, a tie or past the last code, under scales that round
 * down, round up, are exact, and are clamped at either end. */
TEST(kv_append_rounds_fp4_to_even_and_saturates, QUICK) {
  const double scales[] = {1, 1.0625, 1.125, 1.1875, 3, 0x1p-9, 0x1p-11, 448, 600};
  const fm_kv_append_args args =
      append_args((kv_shape){ROWS_V41_FP4, 512, 0}, FM_F32, COUNT(scales), NO_TAIL);
  for (int64_t i = 0; i < element_count(&args.x); i++)
    set(&args.x, i, scales[i / 512] * (i % 16 ? (double)(i % 49 - 24) / 4 : 6));
  check_append(&args, DENSE);
}

TEST(kv_append_random_f32_bits, 0) {
  for (int f = 0; f < KV_FORMATS; f++) {
    const fm_kv_append_args args = append_args(kv_formats[f], FM_F32, 40, NO_TAIL);
    for (int64_t i = 0; i < element_count(&args.x); i++)
      ((uint32_t *)args.x.data)[i] = (uint32_t)random_bits();
    check_append(&args, DENSE);
  }
}

/* 448 times each power of two, with its neighbours in fp32, at places all over a row of zeros. */
TEST(kv_append_rounds_scales_up_only_past_a_power_of_two, 0) {
  for (int f = 2; f < KV_FORMATS; f++) {
    const fm_kv_append_args args = append_args(kv_formats[f], FM_F32, 136, NO_TAIL);
    fill(&args.x, 0);
    for (int64_t t = 0; t < args.x.shape[0]; t++) {
      const float edge = ldexpf(t % 2 ? 448 : -448, (int)t - 16);
      const int64_t at = t * kv_formats[f].dim + t % 128;
      set(&args.x, at, nextafterf(edge, 0));
      set(&args.x, at + 128, edge);
      set(&args.x, at + 256, nextafterf(edge, 2 * edge));
    }
    check_append(&args, DENSE);
  }
}

/* Each value here and there in a row of ordinary numbers, and as a whole row. */
TEST(kv_append_special_values, 0) {
  const double special[] = {NAN, INFINITY, -INFINITY, 0, -0.0, FLT_MAX, FLT_TRUE_MIN, 0.0448};
  for (int f = 0; f < KV_FORMATS; f++)
    for (int i = 0; i < COUNT(dtypes); i++) {
      const int64_t dim = kv_formats[f].dim;
      const fm_kv_append_args args =
          append_args(kv_formats[f], dtypes[i], 2 * COUNT(special), NO_TAIL);
      for (int64_t t = 0; t < args.x.shape[0]; t++)
        for (int64_t d = 0; d < dim; d += t % 2 ? 1 : 51)
          set(&args.x, t * dim + d, special[t / 2]);
      check_append(&args, DENSE);
    }
}

TEST(kv_append_then_gather_keeps_numbers_and_only_numbers, 0) {
  const double spoilers[] = {NAN, INFINITY, -INFINITY};
  for (int f = 0; kv_formats[f].format != ROWS_V41_FP4; f++) {
    const fm_kv_append_args in = append_args(kv_formats[f], FM_F32, 9, NO_TAIL);
    const fm_kv_gather_args back = {sizeof back, in.cache,
                                    in.slots,    TENSOR(FM_BF16, 9, kv_formats[f].dim),
                                    in.format,   in.scale};
    const truth expected = truth_for(&back.out);
    for (int64_t i = 0; i < element_count(&in.x); i++) {
      if (i % 37 == 0)
        set(&in.x, i, spoilers[i % COUNT(spoilers)]);
      expected.values[i] = i % 37 == 0 ? NAN : get(&in.x, i);
    }
    describe_case("%s", encoding_name(&in.cache, in.format));
    FOR_EACH_BACKEND(0)
      if (run(&e4m3_append_op, &in, DENSE) && run(&e4m3_gather_op, &back, DENSE))
        expect_close_rows("out", &back.out, expected, f ? 0x1p-4 : 0x1p-8);
  }
}
