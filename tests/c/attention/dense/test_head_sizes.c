/* Head sizes other than the usual four, and a window on both sides. */
#include "fixture.h"

static dense_case sized(int number, int dim, int value_dim) {
  return (dense_case){(dense_types)(number % DENSE_TYPES),
                      (dense_paging)(number % PAGINGS),
                      dim,
                      .value_dim = value_dim,
                      .page_size = 5 + number,
                      .kv_heads = 1 + number % 2,
                      .group = 3 - number % 2,
                      .sequences = 2,
                      .causal = number % 3 > 0,
                      .sink = number % 4 == 1};
}

static void check_prefill_and_decode(dense_case shape, layout arrangement) {
  shape.of[0] = (dense_extent){13, 70};
  shape.of[1] = (dense_extent){4, 3};
  check_dense_case(shape, arrangement);
  shape.of[0] = (dense_extent){1, 200};
  shape.of[1] = (dense_extent){1, 9};
  check_dense_case(shape, arrangement);
}

TEST(dense_at_other_head_sizes, QUICK) {
  check_prefill_and_decode(sized(0, 80, 80), DENSE);
  check_prefill_and_decode(sized(4, 96, 96), DENSE);
  check_prefill_and_decode(sized(6, 576, 512), DENSE);
}

TEST(dense_at_any_multiple_of_8, 0) {
  const int sizes[][2] = {{8, 8},     {24, 40},   {72, 72},   {112, 112}, {120, 8},
                          {128, 64},  {64, 200},  {136, 136}, {192, 192}, {256, 128},
                          {576, 512}, {160, 264}, {512, 512}, {568, 504}};
  for (int i = 0; i < COUNT(sizes); i++)
    check_prefill_and_decode(sized(i, sizes[i][0], sizes[i][1]),
                             i % 3 == 1 ? (layout)(PADDED + i / 3 % 4) : DENSE);
}

/* Causality hides the last key from all but the last query, whose row it spoils. */
TEST(dense_hides_a_nan_at_other_head_sizes, 0) {
  for (int dim = 72; dim <= 328; dim += 256) {
    const dense_args args =
        dense_inputs((dense_case){ALL_BF16, IN_ORDER, dim, .kv_heads = 1, .group = 1,
                                  .sequences = 1, .of = {{20, 20}}, .causal = true});
    set(&args.v, dense_sequence_of(&args, 0).slots[19] * dim + dim - 1, NAN);
    check_dense(&args, DENSE);
  }
}

/* Past 2^16 keys, every back end merges epochs. */
TEST(dense_at_other_head_sizes_over_many_keys, 0) {
  check_dense_case((dense_case){ALL_BF16, BY_TABLE, 8, .value_dim = 24, .page_size = 64,
                                .kv_heads = 1, .group = 2, .sequences = 1, .of = {{1, 70000}}},
                   DENSE);
}

TEST(dense_with_a_window_on_both_sides, QUICK) {
  const int windows[][2] = {{0, 1}, {1, 64}, {33, 32}, {70, 500}};
  for (int i = 0; i < COUNT(windows); i++)
    check_dense_case((dense_case){(dense_types)i, BY_OFFSETS, 64, .kv_heads = 1, .group = 1,
                                  .sequences = 3, .of = {{150, 150}, {1, 90}, {40, 3}},
                                  .window = windows[i][0], .window_after = windows[i][1]},
                     DENSE);
}
