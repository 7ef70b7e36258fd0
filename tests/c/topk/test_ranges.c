/* Starts, ends and block tables, against a plain selection from a copy of each row's range. */
#include "fixture.h"

#include "core/examples.h"

#include <string.h>

static int64_t bound(const fm_tensor *bounds, int64_t row, int64_t absent, int64_t width) {
  return clamp((int64_t)get_or(bounds, row, (double)absent), 0, width);
}

static int64_t start_of(const fm_topk_args *args, int64_t row) {
  return bound(&args->starts, row, 0, args->x.shape[1]);
}

static int64_t sequence_of(const fm_topk_args *args, int64_t row) {
  return is_present(&args->sequences) ? (int64_t)get(&args->sequences, row)
                                      : row / (args->x.shape[0] / args->block_table.shape[0]);
}

static int64_t range_length(const fm_topk_args *args, int64_t row) {
  const int64_t width = args->x.shape[1];
  const int64_t length = clamp(bound(&args->ends, row, width, width) - start_of(args, row), 0,
                               bound(&args->lengths, row, width, width));
  if (!args->page_size)
    return length;
  const int64_t sequence = sequence_of(args, row);
  return sequence < 0 || sequence >= args->block_table.shape[0]
             ? 0
             : min(length, args->block_table.shape[1] * args->page_size);
}

static matrix ranges_moved_to_the_front(const fm_topk_args *args) {
  const int64_t width = args->x.shape[1];
  const size_t size = fm_dtype_size(args->x.dtype);
  matrix moved = {.x = tensor_copy(&args->x), .note = "moved"};
  for (int64_t row = 0; row < args->x.shape[0]; row++) {
    char *front = (char *)moved.x.data + row * width * size;
    memmove(front, front + start_of(args, row) * size, range_length(args, row) * size);
    set_length(&moved, row, range_length(args, row));
  }
  return moved;
}

static int64_t index_of(const fm_topk_args *args, int64_t row, int64_t position) {
  if (!args->page_size)
    return position + (args->relative ? 0 : start_of(args, row));
  const int64_t entry =
      sequence_of(args, row) * args->block_table.shape[1] + position / args->page_size;
  const int64_t page = (int64_t)get(&args->block_table, entry);
  const bool exists = page >= 0 && (page + 1) * args->page_size <= 1 << 30;
  return exists ? page * args->page_size + position % args->page_size : -1;
}

static void check_ranges(const fm_topk_args *args, request asked) {
  const matrix moved = ranges_moved_to_the_front(args);
  check_select(&moved, asked);
  FOR_EACH_BACKEND((double)element_count(&args->x) * 300) {
    const fm_topk_args expected = select_args(&moved, asked);
    describe_variant("pages of %" PRId64 ", relative=%" PRId64, args->page_size, args->relative);
    if (!run_once(&topk_op, &expected, (call_options){0}) || !run(&topk_op, args, DENSE))
      continue;
    for (int64_t i = 0; i < element_count(&expected.indices); i++)
      if (get(&expected.indices, i) >= 0)
        set(&expected.indices, i,
            (double)index_of(args, i / asked.k, (int64_t)get(&expected.indices, i)));
    expect_same_outputs(&topk_op, args, &expected, "against the moved ranges");
  }
}

static void check_every_numbering(fm_dtype dtype, int64_t rows, int64_t width, request asked) {
  const scope begun = scope_begin();
  matrix in = mixed_matrix(dtype, rows, width);
  fm_topk_args args = select_args(&in, asked);
  add_random_bounds(&args);
  check_ranges(&args, asked);
  add_ragged_lengths(&in);
  args.lengths = in.lengths;
  args.ends = (fm_tensor){0};
  args.relative = 1;
  check_ranges(&args, asked);
  add_random_table(&args, 64, rows / 2, false);
  check_ranges(&args, asked);
  add_random_table(&args, 3, 5, true);
  check_ranges(&args, asked);
  scope_end(begun);
}

TEST(select_within_ranges_in_small_cases, QUICK) {
  check_every_numbering(FM_BF16, 12, 300, (request){.k = 8, .sorted = true});
  check_every_numbering(FM_F32, 6, 5000, (request){.k = 100, .bare = true});
}

TEST(select_within_ranges_on_every_path, 0) {
  const int cases[][2] = {{0, 3}, {900, 1}, {3000, 3000}, {9000, 2049}, {40000, 2048}, {70000, 8}};
  for (int i = 0; i < COUNT(cases); i++)
    for (int sorted = 0; sorted < 2; sorted++)
      check_every_numbering(dtype_number(sorted * i), 6, cases[i][0],
                            (request){.k = cases[i][1], .sorted = sorted, .smallest = i % 2});
}

static void check_table_refusals(const operation *op, const void *args) {
  typedef fm_topk_args type;
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, page_size, 0, FM_INVALID_ARGUMENT, "page_size");
  EXPECT_REFUSAL_WITH(type, page_size, -1, FM_INVALID_ARGUMENT, "page_size");
  EXPECT_REFUSAL_WITH(type, page_size, 1 << 30, FM_UNSUPPORTED, "block_table");
  EXPECT_REFUSAL_WITH(type, sequences, (fm_tensor){0}, FM_INVALID_ARGUMENT, "block_table");
}

TEST(select_refuses_half_a_table, 0) { check_example(&topk_op, check_table_refusals); }
