#include "fixture.h"

#include <float.h>

static const fm_dtype dtypes[] = {FM_F32, FM_BF16, FM_F16};

static void check_normal(fm_tensor x, int64_t block_size, layout arrangement) {
  fill_normal(&x);
  check_quantize(&x, block_size, arrangement);
}

TEST(quantize_with_one_to_four_dimensions, QUICK) {
  for (int block_size = 0; block_size <= 32; block_size += 32) {
    check_normal(TENSOR(FM_BF16, 128), block_size, DENSE);
    check_normal(TENSOR(FM_BF16, 0, 128), block_size, DENSE);
    check_normal(TENSOR(FM_BF16, 37, 128), block_size, DENSE);
    check_normal(TENSOR(FM_F16, 5, 7, 128), block_size, DENSE);
    check_normal(TENSOR(FM_F32, 2, 3, 5, 128), block_size, DENSE);
  }
}

TEST(quantize_at_every_width_and_block_size, 0) {
  const int widths[] = {1, 7, 16, 31, 64, 100, 128, 129, 576, 1031, 7168};
  const int64_t block_sizes[] = {0, 1, 5, 32, 128, INT64_MAX};
  for (int w = 0; w < COUNT(widths); w++)
    for (int b = 0; b < COUNT(block_sizes); b++)
      check_normal(TENSOR(dtypes[(w + b) % 3], 5, widths[w]), block_sizes[b], DENSE);
}

TEST(quantize_many_rows_and_long_ones, 0) {
  check_normal(TENSOR(FM_BF16, 70000, 8), 0, DENSE);
  check_normal(TENSOR(FM_F32, 2, 200001), 0, DENSE);
}

TEST(quantize_in_every_layout, 0) {
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    for (int i = 0; i < COUNT(dtypes); i++) {
      check_normal(TENSOR(dtypes[i], 2, 3, 5, 128), 0, arrangement);
      check_normal(TENSOR(dtypes[i], 3, 5, 77), 32, arrangement);
    }
}

/* Each code among its neighbours, then beside 448, where the scale is 1 and ties are exact. */
TEST(quantize_every_16_bit_code, 0) {
  for (int i = 1; i < COUNT(dtypes); i++) {
    const fm_tensor alone = TENSOR(dtypes[i], 512, 128);
    const fm_tensor paired = TENSOR(dtypes[i], 1024, 128);
    fill(&paired, 448);
    for (int64_t code = 0; code < 65536; code++)
      ((uint16_t *)alone.data)[code] = ((uint16_t *)paired.data)[2 * code] = (uint16_t)code;
    check_quantize(&alone, 0, DENSE);
    check_quantize(&alone, 1, DENSE);
    check_quantize(&paired, 0, DENSE);
  }
}

TEST(quantize_random_f32_bits, 0) {
  const fm_tensor x = TENSOR(FM_F32, 512, 64);
  for (int64_t i = 0; i < element_count(&x); i++)
    ((uint32_t *)x.data)[i] = (uint32_t)random_bits();
  check_quantize(&x, 0, DENSE);
  check_quantize(&x, 2, DENSE);
}

/* Each value once in a row of ordinary numbers, and once as a whole row. */
TEST(quantize_special_values, 0) {
  const double special[] = {0, -0.0, NAN, INFINITY, -INFINITY, FLT_MAX, FLT_TRUE_MIN, 1e-4, 896};
  for (int i = 0; i < COUNT(dtypes); i++) {
    const fm_tensor x = TENSOR(dtypes[i], COUNT(special), 2, 128);
    fill_normal(&x);
    for (int64_t row = 0; row < COUNT(special); row++)
      for (int64_t d = 127; d < 256; d++)
        set(&x, row * 256 + d, special[row]);
    check_quantize(&x, 0, DENSE);
  }
}
