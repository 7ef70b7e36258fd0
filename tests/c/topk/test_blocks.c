/* Choosing blocks, against the header's words. */
#include "fixture.h"

#include "distributions.h"

typedef fm_topk_blocks_args type;

static void work_out_row(const type *args, int64_t row) {
  const int64_t width = args->x.shape[1], k = args->indices.shape[1];
  const int64_t size = args->block_size ? args->block_size : 8;
  const int64_t start = min(max((int64_t)get_or(&args->starts, row, 0), 0), width);
  const int64_t end = min((int64_t)get_or(&args->ends, row, (double)width), width);
  set_row(&args->indices, row, -1);
  if (end <= start || k == 0)
    return;
  const int64_t last = (end - 1 - start) / size;
  const fm_tensor scores = TENSOR(FM_F32, last + 1);
  float *score = scores.data;
  fill(&scores, -INFINITY);
  for (int64_t i = 0; i < last * size; i++)
    score[i / size] = fmaxf(score[i / size], (float)get(&args->x, row * width + start + i));
  int64_t kept = 0;
  for (int64_t block = 0; block < last; block++) {
    int64_t better = 0;
    for (int64_t other = 0; other < last && better < k; other++)
      better += score[other] > score[block] || (score[other] == score[block] && other < block);
    if (better < k - 1 && score[block] > -INFINITY)
      set(&args->indices, row * k + kept++, (double)block);
  }
  set(&args->indices, row * k + kept, (double)last);
}

/* The first rows are whole, empty, out of bounds and one element. Every fourth has holes of -inf.
 */
static void check_blocks(const distribution *scores, int rows, int width, int k, int size,
                         layout arrangement) {
  const scope begun = scope_begin();
  type args = {.struct_size = sizeof args,
               .x = TENSOR(FM_F32, rows, width),
               .indices = TENSOR(FM_I32, rows, k),
               .block_size = size};
  for (int64_t i = 0; i < (int64_t)rows * width; i++)
    set(&args.x, i,
        i / width % 4 == 0 && i % 50 < 30 ? -INFINITY : scores->score(i % width, width));
  if (rows > 1) {
    const int edges[][2] = {{0, width}, {5, 5}, {INT32_MIN, INT32_MAX}, {3, 4}};
    args.starts = TENSOR(FM_I32, rows);
    args.ends = TENSOR(FM_I32, rows);
    for (int row = 0; row < rows; row++) {
      set(&args.starts, row,
          (double)(row < COUNT(edges) ? edges[row][0] : random_between(0, width / 2)));
      set(&args.ends, row, (double)(row < COUNT(edges) ? edges[row][1] : random_between(0, width)));
    }
  }
  const type *expected = with_own_outputs(&topk_blocks_op, &args);
  for (int row = 0; row < rows; row++)
    work_out_row(expected, row);
  describe_case("%s R=%d N=%d k=%d size=%d %s", scores->name, rows, width, k, size,
                layout_name(arrangement));
  FOR_EACH_BACKEND((double)rows * width * 20)
    if (run(&topk_blocks_op, &args, arrangement))
      expect_same_outputs(&topk_blocks_op, &args, expected, "against the header");
  scope_end(begun);
}

TEST(blocks_of_a_small_case, QUICK) { check_blocks(distributions, 7, 3000, 300, 0, DENSE); }

TEST(blocks_of_every_distribution, 0) {
  for (const distribution *scores = distributions; scores->name; scores++)
    check_blocks(scores, 6, 1000, 30, 8, DENSE);
}

TEST(blocks_of_any_size_and_number, 0) {
  const int cases[][4] = {{0, 50, 4, 8},    {5, 0, 4, 8},        {5, 300, 0, 8},
                          {5, 300, 1, 8},   {6, 300, 600, 1},    {6, 999, 20, 3},
                          {6, 2000, 9, 37}, {5, 40, 3, 1 << 30}, {1, 70001, 2048, 8}};
  for (int i = 0; i < COUNT(cases); i++)
    check_blocks(distributions, cases[i][0], cases[i][1], cases[i][2], cases[i][3],
                 (layout)(i % (REVERSED + 1)));
}
