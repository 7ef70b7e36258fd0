#include "fixture.h"

static void check_both_directions(fm_dtype dtype, int64_t rows, int64_t width,
                                  call_options placed) {
  const scope begun = scope_begin();
  const matrix in = mixed_matrix(dtype, rows, width);
  for (int smallest = 0; smallest < 2; smallest++)
    check_argsort(&in, (request){.smallest = smallest, .placed = placed});
  scope_end(begun);
}

static void check_widths(int64_t rows, int64_t widest) {
  const int widths[] = {1, 16, 32, 48, 64, 256, 1024, 2048, 4096, 8192, 32768};
  for (int w = 0; w < COUNT(widths) && widths[w] <= widest; w++)
    for (int past = 0; past < 2; past++)
      check_both_directions(dtype_number(w + past + (int)rows), rows, widths[w] + past,
                            (call_options){0});
}

TEST(argsort_on_every_path_in_small_cases, QUICK) {
  const int widths[] = {0, 5, 32, 200, 1000, 2048, 3000, 9000, 33000};
  for (int w = 0; w < COUNT(widths); w++)
    check_mixed(check_argsort, dtype_number(w), 2, widths[w], (request){.smallest = w % 2});
  check_mixed(check_argsort, FM_F32, 0, 9, (request){0});
}

TEST(argsort_at_every_boundary_in_few_rows, 0) {
  for (int64_t rows = 1; rows <= 3; rows++)
    check_widths(rows, 32768);
}

TEST(argsort_of_every_distribution, 0) { check_widths(19, 4096); }
TEST(argsort_at_every_boundary_in_many_rows, GPU_ONLY) { check_widths(140, 32768); }

TEST(argsort_in_every_layout, 0) {
  const int widths[] = {29, 1001, 9001};
  for (layout arrangement = PADDED; arrangement <= REVERSED; arrangement++)
    for (int w = 0; w < COUNT(widths); w++)
      check_both_directions(dtype_number(w + (int)arrangement), 3, widths[w],
                            (call_options){.layout = arrangement});
}

TEST(argsort_of_few_long_rows_on_many_threads, 0) {
  const char *names[] = {"all equal", "heavy ties", "every magnitude", "NaN and infinities"};
  for (int i = 0; i < COUNT(names); i++) {
    const matrix in = matrix_of(named(names[i]), FM_F32, 1, 100003);
    check_argsort(&in, (request){.smallest = i % 2, .placed.threads = 2 + i});
  }
  check_both_directions(FM_BF16, 3, 70001, (call_options){.threads = 7});
}

TEST(argsort_of_large_inputs, GPU_ONLY) {
  const matrix longest = normal_matrix(FM_F32, 1, 1 << 24);
  check_argsort(&longest, (request){.smallest = true});
  check_both_directions(FM_BF16, 19, 200001, (call_options){0});
  check_both_directions(FM_F16, 70000, 40, (call_options){0});
}
