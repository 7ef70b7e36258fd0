#include "fixture.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

static void check_ragged(fm_dtype dtype, int64_t rows, int64_t width, request asked) {
  const scope begun = scope_begin();
  matrix in = mixed_matrix(dtype, rows, width);
  add_ragged_lengths(&in);
  check_select(&in, asked);
  scope_end(begun);
}

static void check_every_option(const matrix *in, int k) {
  for (int options = 0; options < 8; options++)
    check_select(
        in, (request){.k = k, .sorted = options & 1, .smallest = options & 2, .bare = options & 4});
}

TEST(select_on_every_path_in_small_cases, QUICK) {
  const int cases[][2] = {{20, 1},    {32, 2},      {200, 4},      {256, 32},    {1000, 8},
                          {1024, 16}, {700, 100},   {2000, 3},     {4000, 33},   {8000, 32},
                          {9000, 1},  {9000, 2048}, {9000, 2049},  {9000, 8193}, {33000, 1},
                          {33000, 8}, {70000, 40},  {40000, 2048}, {40000, 8193}};
  for (int i = 0; i < COUNT(cases); i++)
    for (int sorted = 0; sorted < 2; sorted++)
      check_ragged(dtype_number(i), cases[i][0] > 8192 ? 2 : 5, cases[i][0],
                   (request){.k = cases[i][1], .sorted = sorted, .smallest = i % 2});
}

TEST(select_at_every_boundary_in_few_rows, 0) { check_boundaries(check_select, 3, 32768, 3); }
TEST(select_at_short_boundaries_in_many_rows, 0) { check_boundaries(check_select, 203, 256, 3); }

TEST(select_at_every_boundary_in_many_rows, GPU_ONLY) {
  check_boundaries(check_select, 140, 32768, 1);
  check_boundaries(check_select, 600, 2048, 1);
}

TEST(select_at_every_short_length, 0) {
  matrix in = mixed_matrix(FM_F32, 400, 400);
  for (int64_t row = 0; row < 400; row++)
    set_length(&in, row, row);
  const int sizes[] = {1, 2, 7, 16, 24, 40, 130, 257, 399, 500};
  for (int i = 0; i < COUNT(sizes); i++)
    for (int sorted = 0; sorted < 2; sorted++)
      check_select(&in, (request){.k = sizes[i], .sorted = sorted, .smallest = i % 2});
}

TEST(select_with_every_option, 0) {
  for (int turn = 0; turn < 3; turn++) {
    matrix in = mixed_matrix(dtype_number(turn), 24, 900);
    add_ragged_lengths(&in);
    check_every_option(&in, (int[]){1, 12, 200}[turn]);
  }
}

TEST(select_for_k_around_the_width, 0) {
  const int widths[] = {1, 2, 31, 700, 5000, 40000};
  for (int w = 0; w < COUNT(widths); w++)
    for (int k = widths[w] - 1; k <= widths[w] + 1; k++)
      for (int sorted = 0; sorted < 2; sorted++)
        check_mixed(check_select, dtype_number(k), widths[w] > 1000 ? 2 : 19, widths[w],
                    (request){.k = k, .sorted = sorted, .smallest = w % 2});
}

TEST(select_of_nothing, QUICK) {
  const int shapes[][3] = {{0, 9, 5}, {3, 0, 5}, {3, 0, 1}, {3, 0, 9000}, {3, 9, 0}, {0, 0, 0}};
  for (int i = 0; i < COUNT(shapes); i++)
    for (int smallest = 0; smallest < 2; smallest++)
      check_ragged(dtype_number(i), shapes[i][0], shapes[i][1],
                   (request){.k = shapes[i][2], .sorted = true, .smallest = smallest});
}

TEST(select_in_every_layout, 0) {
  const int cases[][2] = {{29, 3}, {1001, 1}, {1001, 7}, {3003, 101}, {40001, 9}, {9001, 2051}};
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    for (int i = 0; i < COUNT(cases); i++)
      check_ragged(dtype_number(i + (int)arrangement), 5, cases[i][0],
                   (request){.k = cases[i][1], .sorted = i % 2, .placed.layout = arrangement});
  const matrix equal_rows = matrix_of(named("clustered"), FM_F32, 4, 3000);
  check_select(&equal_rows, (request){.k = 50, .placed.layout = BROADCAST});
}

/* A mixed matrix of this many rows has every distribution. */
enum { EVERY_KIND = 19 };

TEST(select_of_every_distribution, 0) {
  const int cases[][2] = {{100, 5},   {1000, 1},  {1000, 30},    {6000, 500},
                          {50000, 1}, {50000, 8}, {50000, 2048}, {30000, 10000}};
  for (int i = 0; i < COUNT(cases); i++) {
    const scope begun = scope_begin();
    const matrix in = mixed_matrix(i % 3 < 2 ? FM_F32 : FM_BF16, EVERY_KIND, cases[i][0]);
    check_select(&in, (request){.k = cases[i][1], .sorted = true, .smallest = i % 2});
    check_select(&in, (request){.k = cases[i][1], .smallest = !(i % 2)});
    scope_end(begun);
  }
}

/* Every code twice, so that each NaN, zero and subnormal has a tie. */
TEST(select_orders_every_16_bit_code, 0) {
  for (int turn = 1; turn < 3; turn++) {
    const matrix in = {.x = TENSOR(dtype_number(turn), 1, 1 << 17), .note = "every code"};
    for (uint32_t i = 0; i < 1 << 17; i++)
      ((uint16_t *)in.x.data)[i] = (uint16_t)(i * 40503);
    check_select(&in, (request){.k = 131000, .sorted = true, .smallest = turn == 1});
    check_argsort(&in, (request){.smallest = turn == 2});
  }
}

TEST(select_of_rows_with_one_special_value, 0) {
  const double values[] = {NAN, -NAN, INFINITY, -INFINITY, 0.0, -0.0};
  const int cases[][2] = {{30, 1}, {600, 8}, {5000, 1}, {5000, 100}, {40000, 20}};
  for (int i = 0; i < COUNT(cases); i++) {
    const int64_t width = cases[i][0];
    const matrix in = {.x = TENSOR(dtype_number(i), COUNT(values), width), .note = "special"};
    for (int row = 0; row < COUNT(values); row++) {
      set_row(&in.x, row, values[row]);
      set(&in.x, (row + 1) * width - 1, values[(row + 1 + i) % COUNT(values)]);
    }
    for (int smallest = 0; smallest < 2; smallest++)
      check_select(&in, (request){.k = cases[i][1], .sorted = true, .smallest = smallest});
  }
}

TEST(select_among_adjacent_floats, 0) {
  const matrix ascending = matrix_of(named("adjacent"), FM_F32, 1, 32768);
  const matrix shuffled = matrix_of(named("adjacent, shuffled"), FM_F32, 1, 32768);
  check_every_option(&ascending, 2048);
  check_every_option(&shuffled, 2048);
}

/* Only one result passes, so every case gives the same bytes. */
TEST(select_of_tied_zeros_repeats_in_any_batch, 0) {
  const matrix alone = matrix_of(named("mostly zero"), FM_F32, 1, 8192);
  for (int replay = 0; replay < 25; replay++)
    check_select(&alone, (request){.k = 2048, .sorted = replay % 2});
  const matrix batch = matrix_of(named("mostly zero"), FM_F32, 65, 8192);
  check_select(&batch, (request){.k = 2048});
  matrix beside_longer = matrix_of(named("mostly zero"), FM_F32, 2, 200000);
  for (int64_t i = 0; i < 8192; i++)
    set(&beside_longer.x, i, get(&alone.x, i));
  set_length(&beside_longer, 0, 8192);
  check_select(&beside_longer, (request){.k = 2048});
}

/* Fewer numbers than k, so that NaN is selected. */
TEST(select_ranks_nan_last, 0) {
  const matrix in = matrix_of(named("NaN and infinities"), FM_F32, 2, 4096);
  check_every_option(&in, 512);
}

TEST(select_writes_every_one_of_many_distant_rows, 0) {
  check_ragged(FM_BF16, 8193, 12, (request){.k = 8, .placed = {.layout = FAR, .only = "x"}});
}

TEST(select_in_few_long_rows_on_many_threads, 0) {
  const int cases[][3] = {{1, 300001, 1}, {1, 300001, 5000}, {2, 150000, 50}, {3, 140000, 600}};
  for (int i = 0; i < COUNT(cases); i++)
    for (int threads = 3; threads <= 7; threads += 4)
      check_ragged(dtype_number(i), cases[i][0], cases[i][1],
                   (request){.k = cases[i][2], .sorted = threads == 3, .placed.threads = threads});
}

TEST(select_reads_nothing_past_a_length, CPU_ONLY) {
  const int cases[][2] = {{1, 1}, {37, 1}, {37, 5}, {1003, 20}, {70001, 100}};
  for (int i = 0; i < COUNT(cases); i++) {
    matrix in = normal_matrix(dtype_number(i), 1, cases[i][0]);
    set_length(&in, 0, cases[i][0]);
    const fm_topk_logprobs_args args = logprobs_args(&in, (request){.k = cases[i][1]});
    FOR_EACH_BACKEND(0) {
      const void *got = with_own_outputs(&topk_logprobs_op, &args);
      const call *prepared = call_prepare(&topk_logprobs_op, got, (call_options){.shifted = true});
      ((fm_topk_logprobs_args *)prepared->args)->logits.shape[1] += 500; /* into the guard page */
      EXPECT_OK(call_launch(prepared));
      call_collect(prepared, got);
      if (run(&topk_logprobs_op, &args, DENSE))
        expect_same_outputs(&topk_logprobs_op, got, &args, "against the narrower row");
    }
  }
}

#ifdef __x86_64__
/* As torch.set_flush_denormal leaves the thread. */
TEST(select_orders_subnormals_in_flush_to_zero_mode, CPU_ONLY) {
  const unsigned usual = _mm_getcsr();
  const matrix in = matrix_of(named("subnormal"), FM_F32, 1, 5000);
  for (int k = 1; k <= 1000; k *= 10)
    FOR_EACH_BACKEND(0) {
      const fm_topk_args args = select_args(&in, (request){.k = k, .sorted = true});
      const void *flushed = with_own_outputs(&topk_op, &args);
      _mm_setcsr(usual | 0x8040);
      const bool ran = run_once(&topk_op, flushed, (call_options){.threads = 1});
      _mm_setcsr(usual);
      if (ran && run(&topk_op, &args, DENSE))
        expect_same_outputs(&topk_op, flushed, &args, "flushing against not");
    }
}
#endif

TEST(select_in_a_row_of_2_to_the_24, 0) {
  const matrix in = normal_matrix(FM_BF16, 1, 1 << 24);
  check_select(&in, (request){.k = 3000, .sorted = true});
}

TEST(select_in_very_long_rows, GPU_ONLY) {
  const int sizes[] = {1, 32, 33, 2048, 2049, 8192, 8193, 1 << 20};
  const matrix longest = matrix_of(named("adjacent, shuffled"), FM_F32, 1, 1 << 24);
  matrix few = mixed_matrix(FM_BF16, EVERY_KIND, 300001);
  matrix many = mixed_matrix(FM_F16, 140, 70001);
  add_ragged_lengths(&few);
  add_ragged_lengths(&many);
  for (int i = 0; i < COUNT(sizes); i++) {
    if (i % 2 == 0 || i == COUNT(sizes) - 1)
      check_select(&longest, (request){.k = sizes[i], .sorted = i % 4});
    check_select(&few, (request){.k = (int)min(sizes[i], 100000), .sorted = true});
    check_select(&many, (request){.k = (int)min(sizes[i], 9000), .smallest = true});
  }
  const matrix tied = matrix_of(named("rising ties"), FM_BF16, 1, 1 << 24);
  check_select(&tied, (request){.k = 8192});
}

TEST(select_in_very_many_rows, GPU_ONLY) {
  check_ragged(FM_BF16, 70000, 40, (request){.k = 4, .sorted = true});
  check_ragged(FM_F16, 70000, 70, (request){.k = 40, .sorted = true});
}
