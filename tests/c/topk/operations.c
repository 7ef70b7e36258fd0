/* The top-k family, as the harness sees it. */
#include "fixture.h"

static void *select_example(void) {
  matrix in = mixed_matrix(FM_F32, 5, 33000);
  add_ragged_lengths(&in);
  fm_topk_args args = select_args(&in, (request){.k = 100});
  add_random_bounds(&args);
  add_random_table(&args, 16, 3, true);
  return scope_copy(&args, sizeof args);
}

static bool sm90_takes(const void *any) {
  const fm_topk_args *args = any;
  return args->x.dtype == FM_F32 && args->x.shape[1] <= 1 << 20 && args->indices.shape[1] <= 2048 &&
         !args->sorted;
}

static void *logprobs_example(void) {
  matrix in = normal_matrix(FM_BF16, 5, 40000);
  add_ragged_lengths(&in);
  in.temperatures = TENSOR(FM_F32, 5);
  fill_uniform(&in.temperatures, 0.5, 2);
  const fm_topk_logprobs_args args = logprobs_args(&in, (request){.k = 10, .sorted = true});
  return scope_copy(&args, sizeof args);
}

static void *argsort_example(void) {
  const matrix in = mixed_matrix(FM_F16, 5, 700);
  const fm_argsort_args args = argsort_args(&in, (request){0});
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_topk)
const operation topk_op = {
    ENTRY_POINTS(fm_topk),
    .first_args_size = offsetof(fm_topk_args, starts),
    .sm90_takes = sm90_takes,
    .example = select_example,
    .fields = {FIELD(fm_topk_args, x, DENSE_ROWS), FIELD(fm_topk_args, lengths, OPTIONAL),
               FIELD(fm_topk_args, values, OUTPUT | DENSE_ROWS | OPTIONAL),
               FIELD(fm_topk_args, indices, OUTPUT | DENSE_ROWS),
               FIELD(fm_topk_args, starts, OPTIONAL), FIELD(fm_topk_args, ends, OPTIONAL),
               FIELD(fm_topk_args, block_table, OWN_ROWS),
               FIELD(fm_topk_args, sequences, OPTIONAL)},
};

WRAP_ENTRY_POINTS(fm_topk_logprobs)
const operation topk_logprobs_op = {
    ENTRY_POINTS(fm_topk_logprobs),
    .example = logprobs_example,
    .fields = {FIELD(fm_topk_logprobs_args, logits, DENSE_ROWS),
               FIELD(fm_topk_logprobs_args, lengths, OPTIONAL),
               FIELD(fm_topk_logprobs_args, temperatures, OPTIONAL),
               FIELD(fm_topk_logprobs_args, logprobs, OUTPUT | DENSE_ROWS),
               FIELD(fm_topk_logprobs_args, indices, OUTPUT | DENSE_ROWS),
               FIELD(fm_topk_logprobs_args, lse, OUTPUT | OPTIONAL)},
};

WRAP_ENTRY_POINTS(fm_argsort)
const operation argsort_op = {
    ENTRY_POINTS(fm_argsort),
    .example = argsort_example,
    .fields = {FIELD(fm_argsort_args, x, DENSE_ROWS),
               FIELD(fm_argsort_args, indices, OUTPUT | DENSE_ROWS)},
};

static void *blocks_example(void) {
  const fm_topk_blocks_args args = {.struct_size = sizeof args,
                                    .x = TENSOR(FM_F32, 5, 3000),
                                    .starts = TENSOR(FM_I32, 5),
                                    .ends = TENSOR(FM_I32, 5),
                                    .indices = TENSOR(FM_I32, 5, 40)};
  fill_normal(&args.x);
  fill_integers(&args.starts, 0, 1500);
  fill_integers(&args.ends, 1000, 3000);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_topk_blocks)
const operation topk_blocks_op = {
    ENTRY_POINTS(fm_topk_blocks),
    .example = blocks_example,
    .fields = {FIELD(fm_topk_blocks_args, x, DENSE_ROWS),
               FIELD(fm_topk_blocks_args, starts, OPTIONAL),
               FIELD(fm_topk_blocks_args, ends, OPTIONAL),
               FIELD(fm_topk_blocks_args, indices, OUTPUT | DENSE_ROWS)},
};
