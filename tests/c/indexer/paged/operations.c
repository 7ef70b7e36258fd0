/* The paged indexer's operations, as the harness sees them. */
#include "fixture.h"

static bool sm90_takes(const fm_tensor *q) {
  const int64_t dim = q->shape[q->ndim - 1] * (q->dtype == FM_U8 ? 2 : 1);
  return dim == 128 && q->shape[q->ndim - 2] <= 128 && rows_are_aligned(q, 16);
}

static bool sm90_takes_scores(const void *args) {
  return sm90_takes(&((const fm_paged_indexer_scores_args *)args)->q);
}

static bool sm90_takes_topk(const void *args) {
  return sm90_takes(&((const fm_paged_indexer_topk_args *)args)->q);
}

static bool sm90_takes_paged_candidates(const void *any) {
  const fm_paged_indexer_topk_args *args = any;
  const fm_tensor *cache = &args->cache;
  fm_tensor pages = *cache;
  pages.ndim = 2;
  pages.shape[1] *= cache->shape[cache->ndim - 1];
  pages.strides[1] = 1;
  return sm90_takes(&args->q) && cache->dtype == FM_U8 && cache->shape[1] % 8 == 0 &&
         rows_are_aligned(&pages, 16) &&
         sm90_takes_candidates(&args->candidates, args->candidate_size, &args->indices,
                               args->sorted);
}

static paged_inputs example_inputs(int keys) {
  paged_inputs in = paged_normal((paged_shape){{FP8, FP8}, 2, 5, 2, 128, 32, keys});
  scramble_sequences(&in);
  invalidate_pages(&in);
  return in;
}

static void *scores_example(void) {
  const paged_inputs in = example_inputs(250);
  const fm_paged_indexer_scores_args args = paged_scores_args(&in);
  return scope_copy(&args, sizeof args);
}

static void *topk_example(void) {
  const paged_inputs in = example_inputs(700);
  fm_paged_indexer_topk_args args = paged_topk_args(&in, 100, true);
  args.slots = 1;
  return scope_copy(&args, sizeof args);
}

static void *candidates_example(void) {
  fm_paged_indexer_topk_args *args = topk_example();
  args->candidates = mixed_candidates(10, 30, 88);
  args->candidate_size = 8;
  return args;
}

static void *choosing_example(void) {
  fm_paged_indexer_topk_args *args = topk_example();
  args->blocks = TENSOR(FM_I32, 10, 20);
  return args;
}

#define INPUT_FIELDS(type)                                                       \
  FIELD(type, q, DENSE_ROWS), FIELD(type, cache, DENSE_ROWS | PAGES | OWN_ROWS), \
      FIELD(type, weights, 0), FIELD(type, q_scale, OPTIONAL | DENSE_IF_U8),     \
      FIELD(type, block_table, OWN_ROWS), FIELD(type, lengths, 0),               \
      FIELD(type, sequences, OPTIONAL)

WRAP_ENTRY_POINTS(fm_paged_indexer_scores)
const operation paged_scores_op = {
    ENTRY_POINTS(fm_paged_indexer_scores),
    .sm90_takes = sm90_takes_scores,
    .example = scores_example,
    .fields = {INPUT_FIELDS(fm_paged_indexer_scores_args),
               FIELD(fm_paged_indexer_scores_args, scores, OUTPUT | DENSE_ROWS)},
};

WRAP_ENTRY_POINTS(fm_paged_indexer_topk)
const operation paged_topk_op = {
    ENTRY_POINTS(fm_paged_indexer_topk),
    .sm90_takes = sm90_takes_topk,
    .first_args_size = offsetof(fm_paged_indexer_topk_args, candidates),
    .example = topk_example,
    .fields = {INPUT_FIELDS(fm_paged_indexer_topk_args),
               FIELD(fm_paged_indexer_topk_args, indices, OUTPUT | DENSE_ROWS),
               FIELD(fm_paged_indexer_topk_args, values, OUTPUT | DENSE_ROWS | OPTIONAL)},
};
const operation paged_candidate_topk_op = {
    ENTRY_POINTS(fm_paged_indexer_topk),
    .first_args_size = offsetof(fm_paged_indexer_topk_args, candidates),
    .sm90_takes = sm90_takes_paged_candidates,
    .example = candidates_example,
    .fields = {INPUT_FIELDS(fm_paged_indexer_topk_args),
               FIELD(fm_paged_indexer_topk_args, candidates, 0),
               FIELD(fm_paged_indexer_topk_args, indices, OUTPUT | DENSE_ROWS),
               FIELD(fm_paged_indexer_topk_args, values, OUTPUT | DENSE_ROWS | OPTIONAL)},
};
const operation paged_choosing_topk_op = {
    ENTRY_POINTS(fm_paged_indexer_topk),
    .first_args_size = offsetof(fm_paged_indexer_topk_args, candidates),
    .sm90_takes = sm90_takes_topk,
    .example = choosing_example,
    .fields = {INPUT_FIELDS(fm_paged_indexer_topk_args),
               FIELD(fm_paged_indexer_topk_args, indices, OUTPUT | DENSE_ROWS),
               FIELD(fm_paged_indexer_topk_args, values, OUTPUT | DENSE_ROWS | OPTIONAL),
               FIELD(fm_paged_indexer_topk_args, blocks, OUTPUT | DENSE_ROWS | OPTIONAL)},
};
