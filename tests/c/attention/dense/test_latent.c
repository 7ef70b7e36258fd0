/* MLA: one key head of 576, whose values are a view of its keys. */
#include "fixture.h"

static dense_case latent(dense_paging paging, int page_size, int heads) {
  return (dense_case){
      ALL_BF16,      paging,         576,           .value_dim = 512, .page_size = page_size,
      .kv_heads = 1, .group = heads, .causal = true};
}

TEST(dense_mla_in_ragged_batches, 0) {
  const int heads[] = {1, 16, 24, 70}, page_sizes[] = {64, 7, 1, 16};
  for (int i = 0; i < COUNT(heads); i++) {
    dense_case shape = latent((dense_paging)i, page_sizes[i], heads[i]);
    const dense_extent sequences[] = {{3, 65}, {0, 9}, {1, 700}, {2, 0}, {4, 2}};
    for (shape.sequences = 0; shape.sequences < COUNT(sequences); shape.sequences++)
      shape.of[shape.sequences] = sequences[shape.sequences];
    shape.rows_before = shape.rows_after = i % 2;
    shape.window = i == 2 ? 100 : 0;
    shape.sink = i == 1;
    check_dense_case(shape, DENSE);
  }
}

/* Many short tasks for each CTA. */
TEST(dense_mla_fills_a_gpu, GPU_ONLY) {
  dense_case shape = latent(BY_TABLE, 64, 32);
  shape.sequences = 500;
  for (int i = 0; i < MAX_EXTENTS; i++)
    shape.of[i] = (dense_extent){i % 5, i * i * 3};
  check_dense_case(shape, DENSE);
}

/* A warp of the combine has several turns, between which others drop their partials from L2.
 * The two runs must agree, with workspaces that start at different places in a line. */
TEST(dense_mla_combines_many_split_rows, GPU_ONLY) {
  dense_case shape = latent(BY_TABLE, 64, 128);
  shape.sequences = 24;
  for (int i = 0; i < MAX_EXTENTS; i++)
    shape.of[i] = (dense_extent){2, 500 + 200 * i};
  const dense_args args = dense_inputs(shape);
  describe_dense(&args, DENSE);
  FOR_EACH_BACKEND(1e10)
    run(&dense_op, &args, DENSE);
}

/* Past 2^16 keys, the accumulators restart. */
TEST(dense_mla_over_three_epochs, GPU_ONLY) {
  dense_case shape = latent(BY_TABLE, 64, 4);
  shape.sequences = 2;
  shape.of[0] = (dense_extent){2, (1 << 17) + 1};
  shape.of[1] = (dense_extent){1, 300};
  check_dense_case(shape, DENSE);
}
