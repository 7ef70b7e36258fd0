/* The indexer's operations, as the harness sees them. */
#include "fixture.h"

static bool sm90_takes(const fm_tensor *q, const fm_tensor *k) {
  const int64_t dim = q->shape[2];
  const bool ascending = k->shape[0] <= 1 || !k->flags || k->strides[0] > 0;
  return (dim == 32 || dim == 64 || dim == 128) && q->shape[1] <= 128 && ascending &&
         rows_are_aligned(q, 16) && rows_are_aligned(k, 16);
}

static bool sm90_takes_scores(const void *any) {
  const fm_indexer_scores_args *args = any;
  return sm90_takes(&args->q, &args->k);
}

static bool sm90_takes_topk(const void *any) {
  const fm_indexer_topk_args *args = any;
  return sm90_takes(&args->q, &args->k);
}

static indexer_inputs example_inputs(int keys) {
  indexer_inputs in = normal_inputs((indexer_shape){FM_E4M3, 7, keys, 4, 32});
  in.q_scale = TENSOR(FM_F32, 7, 4);
  fill_uniform(&in.q_scale, 0.5, 2);
  add_ragged_ranges(&in);
  return in;
}

static void *scores_example(void) {
  const indexer_inputs in = example_inputs(600);
  const fm_indexer_scores_args args = scores_args(&in);
  return scope_copy(&args, sizeof args);
}

static void *topk_example(void) {
  const indexer_inputs in = example_inputs(5000);
  const fm_indexer_topk_args args = topk_args(&in, 100, true);
  return scope_copy(&args, sizeof args);
}

static void *candidates_example(void) {
  const indexer_inputs in = example_inputs(900);
  fm_indexer_topk_args args = topk_args(&in, 100, true);
  args.candidates = mixed_candidates(7, 40, 113);
  args.candidate_size = 8;
  return scope_copy(&args, sizeof args);
}

#define INPUT_FIELDS(type)                                                         \
  FIELD(type, q, DENSE_ROWS), FIELD(type, k, DENSE_ROWS), FIELD(type, weights, 0), \
      FIELD(type, q_scale, OPTIONAL), FIELD(type, k_scale, OPTIONAL),              \
      FIELD(type, starts, OPTIONAL), FIELD(type, ends, OPTIONAL)

WRAP_ENTRY_POINTS(fm_indexer_scores)
const operation indexer_scores_op = {
    ENTRY_POINTS(fm_indexer_scores),
    .sm90_takes = sm90_takes_scores,
    .example = scores_example,
    .fields = {INPUT_FIELDS(fm_indexer_scores_args),
               FIELD(fm_indexer_scores_args, scores, OUTPUT | DENSE_ROWS)},
};

WRAP_ENTRY_POINTS(fm_indexer_topk)
const operation indexer_topk_op = {
    ENTRY_POINTS(fm_indexer_topk),
    .sm90_takes = sm90_takes_topk,
    .first_args_size = offsetof(fm_indexer_topk_args, candidates),
    .example = topk_example,
    .fields = {INPUT_FIELDS(fm_indexer_topk_args),
               FIELD(fm_indexer_topk_args, indices, OUTPUT | DENSE_ROWS),
               FIELD(fm_indexer_topk_args, values, OUTPUT | DENSE_ROWS | OPTIONAL)},
};
const operation candidate_topk_op = {
    ENTRY_POINTS(fm_indexer_topk),
    .first_args_size = offsetof(fm_indexer_topk_args, candidates),
    .example = candidates_example,
    .fields = {INPUT_FIELDS(fm_indexer_topk_args), FIELD(fm_indexer_topk_args, candidates, 0),
               FIELD(fm_indexer_topk_args, indices, OUTPUT | DENSE_ROWS),
               FIELD(fm_indexer_topk_args, values, OUTPUT | DENSE_ROWS | OPTIONAL)},
};
