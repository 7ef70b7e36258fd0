#include "fixture.h"

#include <float.h>

static void check_masked(kv_shape shape, int slots, int rows, layout arrangement) {
  const fm_kv_gather_args args = gather_args(shape, slots, rows);
  mask_some_slots(&args.slots, &args.cache);
  check_gather(&args, arrangement);
}

TEST(kv_gather_from_each_format, QUICK) {
  for (int f = 0; f < KV_FORMATS; f++)
    check_masked(kv_formats[f], 30, 67, DENSE);
}

TEST(kv_gather_no_rows_or_from_no_pages, QUICK) {
  for (int f = 0; f < KV_FORMATS; f++) {
    check_masked(kv_formats[f], 4, 0, DENSE);
    check_masked(kv_formats[f], 0, 5, DENSE);
  }
}

TEST(kv_gather_bf16_and_e4m3_rows_of_any_width, 0) {
  const int dims[] = {1, 7, 8, 17, 128, 255, 264, 1023, 1024};
  for (int d = 0; d < COUNT(dims); d++)
    for (layout arrangement = DENSE; arrangement <= PADDED; arrangement++)
      for (int f = 0; f < 2; f++)
        check_masked((kv_shape){kv_formats[f].format, dims[d], 3}, 8, 11, arrangement);
}

TEST(kv_gather_at_any_page_size_in_every_layout, 0) {
  const int page_sizes[] = {0, 1, 3, 16};
  for (int f = 0; f < KV_FORMATS; f++)
    for (int s = 0; s < COUNT(page_sizes); s++)
      for (layout arrangement = DENSE; arrangement <= REVERSED; arrangement++)
        check_masked((kv_shape){kv_formats[f].format, kv_formats[f].dim, page_sizes[s]}, 20, 21,
                     arrangement);
}

TEST(kv_gather_many_rows, 0) { check_masked((kv_shape){ROWS_BF16, 8, 64}, 1000, 70001, DENSE); }

/* A slot for each scale, whose row starts with every code. */
static void check_every_code(kv_shape shape, const fm_tensor *scales) {
  const int64_t count = element_count(scales);
  const fm_kv_gather_args args = gather_args(shape, count, count);
  for (int64_t slot = 0; slot < count; slot++) {
    const stored_row row = row_at(&args.cache, args.format, slot);
    for (int code = 0; code < 256; code++)
      ((uint8_t *)row.codes.data)[code] = (uint8_t)code;
    for (int64_t block = 0; block < row.scales.shape[0]; block++)
      set(&row.scales, block, get(scales, slot));
    set(&args.slots, slot, (double)slot);
  }
  check_gather(&args, DENSE);
}

TEST(kv_gather_every_code_under_every_kind_of_scale, 0) {
  const fm_tensor bytes = TENSOR(FM_U8, 256);
  for (int i = 0; i < 256; i++)
    set(&bytes, i, i);
  check_every_code((kv_shape){ROWS_V4, 512, 4}, &bytes);
  check_every_code((kv_shape){ROWS_V41, 512, 4}, &bytes);
  check_every_code((kv_shape){ROWS_V41_FP4, 512, 4},
                   &(fm_tensor){bytes.data, FM_E4M3, .ndim = 1, .shape = {256}});
  float floats[] = {0,     -0.0f,   1,        -3.3f, 0x1.01p0f, 1e-38f, FLT_TRUE_MIN,
                    1e37f, FLT_MAX, INFINITY, NAN};
  check_every_code((kv_shape){ROWS_V32, 576, 4},
                   &(fm_tensor){floats, FM_F32, .ndim = 1, .shape = {COUNT(floats)}});
}
