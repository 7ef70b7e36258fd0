/* The lists of slots. */
#include "fixture.h"

#include "core/examples.h"

#include <string.h>

typedef fm_recent_slots_args type;

static void expect_from_every_backend(const type *expected, layout arrangement) {
  const void *args = with_own_outputs(&recent_slots_op, expected);
  describe_case("T=%" PRId64 " n=%" PRId64 " page_size=%" PRId64 " ratio=%" PRId64 " %s",
                expected->positions.shape[0], expected->indices.shape[1], expected->page_size,
                expected->ratio, layout_name(arrangement));
  FOR_EACH_BACKEND(0)
    if (run(&recent_slots_op, args, arrangement))
      expect_same_outputs(&recent_slots_op, args, expected, "against the header");
}

static fm_tensor holding(fm_tensor tensor, const int32_t *values) {
  memcpy(tensor.data, values, byte_count(&tensor));
  return tensor;
}

TEST(slots_of_a_worked_example, QUICK) {
  const type expected = {
      .struct_size = sizeof expected,
      .positions = holding(TENSOR(FM_I32, 4), (int32_t[]){2, 7, 18, 19}),
      .block_table = holding(TENSOR(FM_I32, 2, 3), (int32_t[]){5, -1, -1, 9, 0, 4}),
      .indices =
          holding(TENSOR(FM_I32, 4, 3), (int32_t[]){-1, -1, -1, 10, 11, -1, 19, 0, 1, 0, 1, 8}),
      .lengths = holding(TENSOR(FM_I32, 4), (int32_t[]){0, 2, 4, 5}),
      .slots = holding(TENSOR(FM_I32, 4), (int32_t[]){-1, 11, -1, 8}),
      .page_size = 2,
      .ratio = 4};
  expect_from_every_backend(&expected, DENSE);
}

TEST(slots_follow_the_header_at_any_size, QUICK) {
  const struct {
    int tokens, n, page_size, max_pages, ratio;
  } cases[] = {{30, 128, 64, 6, 0},    {30, 40, 2, 20, 128},   {21, 1, 1, 50, 1},
               {3, 5000, 48, 100, 1},  {1500, 300, 5, 100, 3}, {15, 9, 1 << 29, 2, 1},
               {15, 9, 3, 4, 1 << 30}, {0, 8, 4, 4, 1},        {12, 0, 4, 4, 2},
               {12, 8, 4, 0, 1},       {30, 70, 1000, 3, 5}};
  for (int i = 0; i < 2 * COUNT(cases); i++) {
    const int64_t tokens = cases[i / 2].tokens, page_size = cases[i / 2].page_size;
    const int64_t max_pages = cases[i / 2].max_pages, ratio = cases[i / 2].ratio;
    const int64_t past_the_table = (max_pages * page_size + 3) * max(ratio, 1);
    const type expected = worked_out_slots(
        (type){.positions = mixed_positions(tokens, min(past_the_table, (1 << 30) - 1)),
               .block_table = mixed_table(3, max_pages, (1 << 30) / page_size),
               .sequences = i % 2 ? mixed_sequences(tokens, 3) : (fm_tensor){0},
               .page_size = page_size,
               .ratio = ratio},
        cases[i / 2].n);
    expect_from_every_backend(&expected, (layout)(i % (REVERSED + 1)));
  }
}

TEST(slots_give_any_one_output_alone, 0) {
  const type *all = recent_slots_op.example();
  for (int kept = 0; kept < 3; kept++) {
    type expected = *all;
    fm_tensor *outputs[] = {&expected.indices, &expected.lengths, &expected.slots};
    for (int i = 0; i < COUNT(outputs); i++)
      *outputs[i] = i == kept ? *outputs[i] : (fm_tensor){0};
    expect_from_every_backend(&expected, DENSE);
  }
}

static void check_arguments(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  EXPECT_REFUSAL_WITH(type, page_size, 0, FM_INVALID_ARGUMENT, "page_size");
  EXPECT_REFUSAL_WITH(type, page_size, (1 << 30) + 1, FM_UNSUPPORTED, "page_size");
  EXPECT_REFUSAL_WITH(type, page_size, 1 << 24, FM_UNSUPPORTED, "block_table");
  EXPECT_REFUSAL_WITH(type, ratio, -1, FM_INVALID_ARGUMENT, "ratio");
  EXPECT_REFUSAL_WITH(type, ratio, (1 << 30) + 1, FM_UNSUPPORTED, "ratio");
  type *placed = prepared->args;
  placed->sequences = placed->indices = placed->lengths = (fm_tensor){0};
  EXPECT_REFUSAL_WITH(type, slots, (fm_tensor){0}, FM_INVALID_ARGUMENT, "slots");
  EXPECT_REFUSAL_WITH(type, block_table.shape[0], 7, FM_INVALID_ARGUMENT, "block_table");
  tensor_split_rows(&placed->positions, 10);
  expect_refusal(prepared, FM_INVALID_ARGUMENT, "block_table");
}

TEST(slots_refuse_what_their_header_rules_out, 0) {
  check_example(&recent_slots_op, check_arguments);
}
