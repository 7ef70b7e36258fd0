/* The top-k family, as the harness sees it. */
#include "fixture.h"

static void *select_example(void) {
  matrix in = mixed_matrix(FM_BF16, 7, 5000);
  add_ragged_lengths(&in);
  const fm_topk_args args = select_args(&in, (request){.k = 100, .sorted = true});
  return scope_copy(&args, sizeof args);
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
    .example = select_example,
    .fields = {FIELD(fm_topk_args, x, DENSE_ROWS), FIELD(fm_topk_args, lengths, OPTIONAL),
               FIELD(fm_topk_args, values, OUTPUT | DENSE_ROWS | OPTIONAL),
               FIELD(fm_topk_args, indices, OUTPUT | DENSE_ROWS)},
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
