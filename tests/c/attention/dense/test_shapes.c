/* Dtypes, head counts, ways of paging, masks and lengths. */
#include "fixture.h"

#include <string.h>

#define PICK(array) (array)[random_between(0, COUNT(array) - 1)]

static const int page_sizes[] = {1, 4, 16, 7, 128, 0, 64, 129, 16, 256, 48};
static const int groups[] = {1, 3, 4, 8, 2, 7, 16};

TEST(dense_small_prefill, QUICK) {
  for (dense_types types = ALL_BF16; types < DENSE_TYPES; types += 2)
    check_dense_case((dense_case){types, BY_TABLE, .page_size = 16, .kv_heads = 1, .group = 2,
                                  .sequences = 2, .of = {{40, 290}, {3, 3}}, .causal = true},
                     DENSE);
}

TEST(dense_small_prefill_of_wide_heads, QUICK) {
  check_dense_case((dense_case){ALL_BF16, BY_TABLE, 256, .page_size = 32, .kv_heads = 1, .group = 2,
                                .sequences = 1, .of = {{40, 290}}, .causal = true},
                   DENSE);
}

TEST(dense_small_decode, QUICK) {
  for (dense_types types = ALL_BF16; types < DENSE_TYPES; types += 2)
    check_dense_case((dense_case){types, BY_LISTS, .page_size = 7, .kv_heads = 1, .group = 4,
                                  .sequences = 2, .of = {{1, 1100}, {1, 20}}, .sink = true},
                     DENSE);
}

/* Case `number` of a sweep, without its sequences. */
static dense_case assorted(int number, int dim) {
  static const int windows[] = {0, 0, 0, 0, 1, 37, 64, 128, 200};
  static const double soft_caps[] = {0, 0, 0, 1.5, 30};
  dense_case shape = {.types = (dense_types)(number % DENSE_TYPES),
                      .paging =
                          (dense_paging)((number / DENSE_TYPES + number % DENSE_TYPES) % PAGINGS),
                      .dim = dim,
                      .page_size = page_sizes[(number + dim / 64) % COUNT(page_sizes)],
                      .group = groups[number % COUNT(groups)]};
  shape.kv_heads = shape.group > 4 ? 1 : 2;
  shape.window = PICK(windows);
  shape.soft_cap = PICK(soft_caps);
  shape.causal = random_between(0, 2) > 0;
  shape.sink = random_between(0, 2) == 0;
  shape.unscaled = random_between(0, 7) == 0;
  return shape;
}

/* Beside a long sequence: one without queries, one without keys, and one with too few. */
static void check_ragged_prefill(int number, int dim) {
  static const int edges[] = {63, 64, 65, 127, 128, 129, 191, 255, 256, 257, 385};
  dense_case shape = assorted(number, dim);
  const int keys = PICK(edges);
  const int queries = (int)random_between(130, 270) / shape.group;
  const dense_extent sequences[] = {{0, 9}, {queries, keys}, {2, 0}, {9, 4}, {1, keys + 1}};
  shape.sequences = COUNT(sequences);
  memcpy(shape.of, sequences, sizeof sequences);
  shape.rows_before = number % 3;
  shape.rows_after = number % 5;
  check_dense_case(shape, DENSE);
}

static void check_decode(int number, int dim) {
  dense_case shape = assorted(number, dim);
  const int queries = number % 5 < 3 ? 1 : number % 5;
  shape.window *= 9;
  shape.even = number % 4 > 0;
  shape.sequences = 3;
  shape.of[0] = (dense_extent){queries, (int)random_between(0, 2)};
  shape.of[1] = (dense_extent){queries, (int)random_between(1500, 3000)};
  shape.of[2] = (dense_extent){queries, (int)random_between(100, 600)};
  check_dense_case(shape, DENSE);
}

TEST(dense_prefill_in_ragged_batches, 0) {
  for (int number = 0; number < DENSE_TYPES * PAGINGS; number++)
    check_ragged_prefill(number, 128);
}

TEST(dense_decode_over_thousands_of_keys, 0) {
  for (int number = 0; number < DENSE_TYPES * PAGINGS; number++)
    check_decode(number, 128);
}

TEST(dense_takes_the_other_head_sizes, 0) {
  const int dims[] = {64, 192, 256};
  for (int number = 0; number < DENSE_TYPES * COUNT(dims); number++) {
    check_ragged_prefill(number, dims[number / DENSE_TYPES]);
    check_decode(number, dims[number / DENSE_TYPES]);
  }
}

/* With one head a key head, a tile of rows is a tile of positions. */
TEST(dense_lengths_round_the_edges_of_tiles, 0) {
  const int windows[] = {0, 0, 64, 129, 128};
  for (int i = 0; i < COUNT(windows); i++)
    for (int edge = 64; edge <= 256; edge *= 2)
      check_dense_case(
          (dense_case){(dense_types)((i + edge / 128 * 2) % DENSE_TYPES),
                       (dense_paging)(i % PAGINGS), .page_size = edge == 128 ? 128 : 16,
                       .kv_heads = 1, .group = 1, .sequences = 3,
                       .of = {{edge - 1, edge - 1}, {edge, edge}, {edge + 1, edge + 1}},
                       .window = windows[i], .causal = i % 2 == 0},
          DENSE);
}

TEST(dense_groups_may_be_wider_than_a_tile, 0) {
  const int wide[] = {5, 17, 32, 71, 130, 300};
  for (int i = 0; i < COUNT(wide); i++)
    check_dense_case((dense_case){(dense_types)i, BY_TABLE, .page_size = 16, .kv_heads = 2 - i / 4,
                                  .group = wide[i], .sequences = 2, .of = {{3, 130}, {1, 700}},
                                  .causal = true, .sink = true},
                     DENSE);
}

TEST(dense_takes_a_thousand_short_sequences, 0) {
  for (dense_paging paging = BY_TABLE; paging <= BY_LISTS; paging++)
    check_dense_case((dense_case){paging == BY_TABLE ? ALL_BF16 : FP8_TO_BF16, paging,
                                  .page_size = 4, .kv_heads = 1, .group = 2, .sequences = 1100,
                                  .of = {{1, 5}, {0, 3}, {2, 9}, {1, 0}, {1, 13}, {5, 5}},
                                  .rows_after = 140, .causal = true},
                     DENSE);
}

TEST(dense_takes_empty_inputs, 0) {
  const dense_case shapes[] = {
      {.sequences = 0},
      {.sequences = 0, .even = true},
      {.sequences = 0, .rows_before = 2, .rows_after = 1},
      {.sequences = 2, .of = {{0, 5}, {0, 0}}},
      {.sequences = 2, .of = {{3, 0}, {1, 0}}, .sink = true},
  };
  for (int i = 0; i < COUNT(shapes) * PAGINGS; i++) {
    dense_case shape = shapes[i / PAGINGS];
    shape.paging = (dense_paging)(i % PAGINGS);
    shape.types = (dense_types)(i % DENSE_TYPES);
    shape.page_size = 4;
    shape.kv_heads = shape.group = 2;
    check_dense_case(shape, DENSE);
  }
  dense_args args = dense_inputs((dense_case){ALL_BF16, IN_ORDER, .page_size = 1, .kv_heads = 1,
                                              .group = 1, .sequences = 2, .of = {{2, 1}, {1, 1}}});
  args.k = args.v = TENSOR(FM_BF16, 2, 0, 1, 128);
  check_dense(&args, DENSE);
}

/* More tiles than a GPU runs at once, so that each block takes several of unequal length. */
TEST(dense_prefill_fills_a_gpu, GPU_ONLY) {
  const int sizes[] = {16, 128, 1, 64};
  const dense_types types[] = {ALL_BF16, FP8_TO_BF16, BF16_OVER_FP8, ALL_F16};
  for (int i = 0; i < COUNT(types); i++)
    check_dense_case((dense_case){types[i], (dense_paging)i, .page_size = sizes[i], .kv_heads = 4,
                                  .group = 4, .sequences = 4,
                                  .of = {{1500, 1500}, {1, 2100}, {700, 1900}, {130, 130}},
                                  .window = i == 2 ? 500 : 0, .causal = i < 3},
                     DENSE);
}

TEST(dense_prefill_fills_a_gpu_at_every_head_size, GPU_ONLY) {
  const int dims[] = {64, 192, 256}, sizes[] = {16, 5, 0, 96};
  for (int i = 0; i < 2 * COUNT(dims); i++)
    check_dense_case((dense_case){i % 2 ? ALL_F16 : ALL_BF16, (dense_paging)(i % PAGINGS),
                                  dims[i / 2], sizes[i % PAGINGS], .kv_heads = 4, .group = 3,
                                  .sequences = 3, .of = {{1500, 1500}, {1, 700}, {900, 1100}},
                                  .causal = true},
                     DENSE);
}

/* Decode, speculation and a prompt's chunk, whose keys are split in different ways. */
TEST(dense_mixed_batches_at_every_head_size, GPU_ONLY) {
  const dense_types types[] = {ALL_BF16, FP8_TO_BF16, BF16_OVER_FP8};
  for (int i = 0; i < 4 * COUNT(types); i++) {
    const int dim = 64 + i % 4 * 64;
    check_dense_case((dense_case){types[i / 4], BY_TABLE, dim, .value_dim = dim, .page_size = 64,
                                  .kv_heads = 2, .group = 4, .sequences = 40,
                                  .of = {{1, 3000},
                                         {3, 130},
                                         {1, 1},
                                         {70, 2500},
                                         {1, 0},
                                         {1, 128},
                                         {2, 257},
                                         {1, 40},
                                         {20, 20},
                                         {1, 900},
                                         {4, 3},
                                         {1, 300}},
                                  .causal = true},
                     DENSE);
  }
}

TEST(dense_decode_fills_a_gpu, GPU_ONLY) {
  for (dense_types types = ALL_BF16; types < DENSE_TYPES; types += 2)
    check_dense_case((dense_case){types, BY_TABLE, .page_size = 16, .kv_heads = 4, .group = 4,
                                  .sequences = 80,
                                  .of = {{1, 900},
                                         {1, 1},
                                         {1, 64},
                                         {1, 257},
                                         {1, 1024},
                                         {1, 130},
                                         {1, 0},
                                         {1, 33},
                                         {1, 512},
                                         {1, 17},
                                         {1, 383},
                                         {1, 128}},
                                  .causal = true, .even = true},
                     DENSE);
}

/* Even columns of v are positive, so their sums grow until a short accumulator would drop terms. */
TEST(dense_stays_accurate_over_128k_keys, GPU_ONLY) {
  for (dense_types types = ALL_BF16; types < DENSE_TYPES; types += 2) {
    const scope begun = scope_begin();
    const dense_args args = dense_inputs(
        (dense_case){types, BY_TABLE, .page_size = 64, .kv_heads = 1, .group = 4, .sequences = 1,
                     .of = {{types == FP8_TO_BF16 ? 40 : 2, 1 << 17}}, .causal = true});
    const size_t size = fm_dtype_size(args.v.dtype), bytes = byte_count(&args.v);
    for (size_t top = size - 1; top < bytes; top += 2 * size)
      ((uint8_t *)args.v.data)[top] &= 0x7f;
    check_dense(&args, DENSE);
    scope_end(begun);
  }
}
