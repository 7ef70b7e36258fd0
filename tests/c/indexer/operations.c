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

bool sm90_takes_candidates(const fm_tensor *candidates, int64_t size, const fm_tensor *indices,
                           bool sorted) {
  return (size == 0 || size == 8) && candidates->shape[candidates->ndim - 1] > 0 && !sorted &&
         indices->shape[indices->ndim - 1] <= 2048;
}

static bool sm90_takes_flat_candidates(const void *any) {
  const fm_indexer_topk_args *args = any;
  const bool has_keys = args->k.dtype == FM_U8
                            ? args->k.shape[1] == 64 && rows_are_aligned(&args->k_scale, 4)
                            : args->q.dtype == FM_E4M3 && args->q.shape[2] == 128 &&
                                  args->k_scale.dtype != FM_BF16 && args->k_scale.dtype != FM_F16;
  return has_keys && args->q.shape[1] <= 128 && rows_are_aligned(&args->q, 16) &&
         rows_are_aligned(&args->k, 16) &&
         sm90_takes_candidates(&args->candidates, args->candidate_size, &args->indices,
                               args->sorted);
}

static indexer_inputs example_inputs(int keys, int dim) {
  indexer_inputs in = normal_inputs((indexer_shape){FM_E4M3, 7, keys, 4, dim});
  in.q_scale = TENSOR(FM_F32, 7, 4);
  fill_uniform(&in.q_scale, 0.5, 2);
  add_ragged_ranges(&in);
  return in;
}

static void *scores_example(void) {
  const indexer_inputs in = example_inputs(600, 32);
  const fm_indexer_scores_args args = scores_args(&in);
  return scope_copy(&args, sizeof args);
}

static void *topk_example(void) {
  const indexer_inputs in = example_inputs(5000, 32);
  const fm_indexer_topk_args args = topk_args(&in, 100, true);
  return scope_copy(&args, sizeof args);
}

static void *candidates_example(void) {
  const indexer_inputs in = example_inputs(900, 128);
  fm_indexer_topk_args args = topk_args(&in, 100, true);
  args.candidates = mixed_candidates(7, 40, 113);
  args.candidate_size = 8;
  return scope_copy(&args, sizeof args);
}

static void *choosing_example(void) {
  fm_indexer_topk_args *args = topk_example();
  args->blocks = TENSOR(FM_I32, 7, 20);
  return args;
}

#define INPUT_FIELDS(type)                                                                        \
  FIELD(type, q, DENSE_ROWS), FIELD(type, k, DENSE_ROWS), FIELD(type, weights, 0),                \
      FIELD(type, q_scale, OPTIONAL | DENSE_IF_U8), FIELD(type, k_scale, OPTIONAL | DENSE_IF_U8), \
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
    .sm90_takes = sm90_takes_flat_candidates,
    .example = candidates_example,
    .fields = {INPUT_FIELDS(fm_indexer_topk_args), FIELD(fm_indexer_topk_args, candidates, 0),
               FIELD(fm_indexer_topk_args, indices, OUTPUT | DENSE_ROWS),
               FIELD(fm_indexer_topk_args, values, OUTPUT | DENSE_ROWS | OPTIONAL)},
};
const operation choosing_topk_op = {
    ENTRY_POINTS(fm_indexer_topk),
    .first_args_size = offsetof(fm_indexer_topk_args, candidates),
    .sm90_takes = sm90_takes_topk,
    .example = choosing_example,
    .fields = {INPUT_FIELDS(fm_indexer_topk_args),
               FIELD(fm_indexer_topk_args, indices, OUTPUT | DENSE_ROWS),
               FIELD(fm_indexer_topk_args, values, OUTPUT | DENSE_ROWS | OPTIONAL),
               FIELD(fm_indexer_topk_args, blocks, OUTPUT | DENSE_ROWS | OPTIONAL)},
};
