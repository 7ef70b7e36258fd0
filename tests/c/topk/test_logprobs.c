#include "fixture.h"

#include <float.h>

/* One width for each way of covering a row. */
static const int widths[] = {30, 1000, 5000, 20000, 70001};

TEST(logprobs_on_every_path_in_small_cases, QUICK) {
  const int cases[][2] = {{30, 1},      {250, 4},   {1000, 32},  {3000, 8},    {8000, 100},
                          {9000, 8193}, {40000, 1}, {40000, 10}, {40000, 2049}};
  for (int i = 0; i < COUNT(cases); i++) {
    matrix in = normal_matrix(dtype_number(i), 3, cases[i][0]);
    add_ragged_lengths(&in);
    check_logprobs(&in, (request){.k = cases[i][1], .sorted = i % 2 == 0, .temperature = 0.7});
  }
}

TEST(logprobs_at_every_boundary_in_few_rows, 0) { check_boundaries(check_logprobs, 3, 32768, 1); }

TEST(logprobs_at_every_boundary_in_many_rows, GPU_ONLY) {
  check_boundaries(check_logprobs, 140, 8192, 1);
}

TEST(logprobs_of_a_vocabulary, 0) {
  for (int turn = 0; turn < 3; turn++) {
    const matrix in = normal_matrix(dtype_number(turn), 2, 129280);
    check_logprobs(&in, (request){.k = 8,
                                  .sorted = true,
                                  .bare = turn == 1,
                                  .temperature = 0.1 + 0.6 * turn,
                                  .placed = {.layout = PADDED + turn, .threads = 1 + 2 * turn}});
  }
}

TEST(logprobs_of_large_inputs, GPU_ONLY) {
  const matrix batch = normal_matrix(FM_BF16, 200, 129280);
  check_logprobs(&batch, (request){.k = 8, .sorted = true, .temperature = 0.3});
  const matrix longest = normal_matrix(FM_F16, 1, 1 << 24);
  check_logprobs(&longest, (request){.k = 50, .sorted = true});
}

TEST(logprobs_at_every_temperature, 0) {
  const double shared[] = {0, 0x1p-64, 0.01, 30, 0x1p64};
  const double own[] = {0, -1, NAN, INFINITY, 0x1p-65, 0x1p65, 0x1p-140, 0x1p-64, 0x1p64, 0.5, 2};
  for (int i = 0; i < COUNT(shared); i++) {
    matrix in = normal_matrix(dtype_number(i), COUNT(own), widths[i % 3]);
    check_logprobs(&in, (request){.k = 6, .temperature = shared[i]});
    in.temperatures = TENSOR(FM_F32, COUNT(own));
    for (int row = 0; row < COUNT(own); row++)
      set(&in.temperatures, row, own[row]);
    check_logprobs(&in, (request){.k = 6, .sorted = true, .temperature = shared[i]});
  }
}

/* Each row is one value, but for three places that hold another. */
TEST(logprobs_of_non_finite_and_extreme_logits, 0) {
  const double rows[][2] = {{NAN, NAN},           {-INFINITY, -INFINITY},
                            {INFINITY, INFINITY}, {NAN, -INFINITY},
                            {-INFINITY, NAN},     {NAN, 2},
                            {-INFINITY, -3e38},   {1, INFINITY},
                            {NAN, INFINITY},      {-INFINITY, INFINITY},
                            {-FLT_MAX, FLT_MAX},  {-9, 0},
                            {1e30, NAN}};
  const double temperatures[] = {0, 0x1p-64, 0x1p64};
  for (int w = 0; w < COUNT(widths); w++) {
    const int64_t width = widths[w];
    const matrix in = {.x = TENSOR(FM_F32, COUNT(rows), width), .note = "special"};
    for (int row = 0; row < COUNT(rows); row++) {
      set_row(&in.x, row, rows[row][0]);
      for (int64_t place = 1; place <= 3; place++)
        set(&in.x, row * width + place * width / 3 - 1, rows[row][1]);
    }
    for (int t = 0; t < COUNT(temperatures); t++)
      check_logprobs(&in, (request){.k = (int[]){5, 40, 1}[(t + w) % 3],
                                    .sorted = t != 1,
                                    .temperature = temperatures[t]});
  }
}

TEST(logprobs_of_nothing, QUICK) {
  const int shapes[][3] = {{0, 9, 5}, {3, 0, 5}, {3, 0, 0}, {3, 9, 0}, {3, 5000, 0}, {2, 70000, 0}};
  for (int i = 0; i < COUNT(shapes); i++) {
    const matrix in = normal_matrix(dtype_number(i), shapes[i][0], shapes[i][1]);
    check_logprobs(&in, (request){.k = shapes[i][2]});
  }
}

static fm_topk_logprobs_args take_rows(fm_topk_logprobs_args args, const int64_t *rows,
                                       int64_t count) {
  FOR_EACH_FIELD(f, &topk_logprobs_op)
    *tensor_in(&args, f) = tensor_take_rows(tensor_in(&args, f), rows, count);
  return args;
}

/* Odd widths also move a row to another alignment. */
static void check_batch_independence(fm_dtype dtype, int64_t rows, int64_t width, int k) {
  const scope begun = scope_begin();
  matrix in = normal_matrix(dtype, rows, width);
  add_ragged_lengths(&in);
  const fm_topk_logprobs_args all = logprobs_args(&in, (request){.k = k, .temperature = 0.8});
  const int64_t picks[] = {3, 0, rows - 1};
  describe_case("[%" PRId64 ", %" PRId64 "] k=%d", rows, width, k);
  FOR_EACH_BACKEND(rows * width * 100) {
    if (!run_once(&topk_logprobs_op, &all, (call_options){.threads = 1}))
      continue;
    for (int count = 1; count <= COUNT(picks); count += 2) {
      const fm_topk_logprobs_args expected = take_rows(all, picks, count);
      const void *few = with_own_outputs(&topk_logprobs_op, &expected);
      if (run_with(&topk_logprobs_op, few, (call_options){.threads = 5}))
        expect_same_outputs(&topk_logprobs_op, few, &expected, "few rows against the batch");
    }
  }
  scope_end(begun);
}

TEST(logprobs_do_not_depend_on_the_batch, 0) {
  check_batch_independence(FM_F32, 300, 201, 4);
  check_batch_independence(FM_F16, 65, 3001, 40);
  check_batch_independence(FM_BF16, 5, 200001, 8);
}

TEST(logprobs_do_not_depend_on_a_large_batch, GPU_ONLY) {
  check_batch_independence(FM_F32, 600, 9001, 1);
  check_batch_independence(FM_BF16, 300, 70001, 8);
  check_batch_independence(FM_F16, 150, 129281, 100);
}
