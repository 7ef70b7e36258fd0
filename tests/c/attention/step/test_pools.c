/* Expanding pools, against the header's words. */
#include "fixture.h"

#include "core/examples.h"

typedef fm_expand_pools_args type;

static int64_t written_for(const type *args, int64_t t, int64_t token) {
  if (!args->page_size)
    return token;
  const int64_t max_pages = args->block_table.shape[1], size = args->page_size;
  const int64_t unnamed = t * 3 / args->pools.shape[0];
  const int64_t b = (int64_t)get_or(&args->sequences, t, (double)unnamed);
  if (b < 0 || b >= 3 || token >= max_pages * size)
    return -1;
  const int64_t page = (int64_t)get(&args->block_table, b * max_pages + token / size);
  return page < 0 || (page + 1) * size > 1 << 30 ? -1 : page * size + token % size;
}

static void check_pools(const type *args, layout arrangement) {
  const int64_t n = args->pools.shape[1], m = args->indices.shape[1], ratio = args->ratio;
  const type *expected = with_own_outputs(&expand_pools_op, args);
  fill(&expected->indices, -1);
  for (int64_t t = 0; t < args->pools.shape[0]; t++) {
    const int64_t position = (int64_t)get(&args->positions, t);
    for (int64_t j = 0; j < m && position >= 0 && position < 1 << 30; j++) {
      const bool in_tail = j >= n * ratio;
      const int64_t pool =
          in_tail ? (position + 1) / ratio : (int64_t)get(&args->pools, t * n + j / ratio);
      const int64_t token = pool * ratio + j % ratio;
      if (pool >= 0 && (in_tail ? token : (pool + 1) * ratio - 1) <= position)
        set(&expected->indices, t * m + j, (double)written_for(args, t, token));
    }
  }
  describe_case("n=%" PRId64 " m=%" PRId64 " ratio=%" PRId64 " page_size=%" PRId64 " %s", n, m,
                ratio, args->page_size, layout_name(arrangement));
  FOR_EACH_BACKEND(0)
    if (run(&expand_pools_op, args, arrangement))
      expect_same_outputs(&expand_pools_op, args, expected, "against the header");
}

TEST(pools_expand_to_positions_and_slots, QUICK) {
  const int cases[][4] = {{30, 20, 16, 0}, {30, 20, 16, 64}, {18, 5, 16, 3}, {15, 40, 1, 4},
                          {15, 0, 4, 2},   {0, 3, 4, 2},     {3, 2, 700, 50}};
  for (int i = 0; i < COUNT(cases); i++) {
    type args = pools_args(cases[i][0], cases[i][1], cases[i][2], cases[i][3]);
    check_pools(&args, (layout)(i % (REVERSED + 1)));
    args.indices = TENSOR(FM_I32, cases[i][0], cases[i][1] * cases[i][2]);
    args.sequences = (fm_tensor){0};
    check_pools(&args, DENSE);
  }
}

static void check_arguments(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, ratio, 0, FM_INVALID_ARGUMENT, "ratio");
  EXPECT_REFUSAL_WITH(type, ratio, 15, FM_INVALID_ARGUMENT, "indices");
  EXPECT_REFUSAL_WITH(type, ratio, 18, FM_INVALID_ARGUMENT, "indices");
  EXPECT_REFUSAL_WITH(type, page_size, 0, FM_INVALID_ARGUMENT, "page_size");
}

TEST(pools_refuse_what_their_header_rules_out, 0) {
  check_example(&expand_pools_op, check_arguments);
}
