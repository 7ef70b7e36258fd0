/* The operations of preparation, as the harness sees them. */
#include "fixture.h"

static prepare_inputs example_inputs(format output, int heads) {
  return prepare_normal((prepare_case){FM_BF16, output, heads ? 40 : 600, heads, 64, 32,
                                       FM_NORM_LAYER, FM_PREPARE_HADAMARD});
}

static void *q_example(void) {
  const prepare_inputs in = example_inputs(FP8, 15);
  const fm_indexer_prepare_q_args args = prepare_q_args(&in);
  return scope_copy(&args, sizeof args);
}

static void *k_example(void) {
  const prepare_inputs args = example_inputs(FP4, 0);
  return scope_copy(&args, sizeof args);
}

static void *cache_example(void) {
  const prepare_inputs in = example_inputs(FP8, 0);
  const prepare_inputs args = into_cache(&in, 16);
  return scope_copy(&args, sizeof args);
}

#define INPUT_FIELDS(type)                                            \
  FIELD(type, x, DENSE_ROWS), FIELD(type, norm_weight, OPTIONAL),     \
      FIELD(type, norm_bias, OPTIONAL), FIELD(type, cos, DENSE_ROWS), \
      FIELD(type, sin, DENSE_ROWS), FIELD(type, positions, OPTIONAL)
#define OUTPUT_FIELDS(type) FIELD(type, out, OUTPUT | DENSE_ROWS), FIELD(type, scales, OUTPUT)

WRAP_ENTRY_POINTS(fm_indexer_prepare_q)
const operation prepare_q_op = {
    ENTRY_POINTS(fm_indexer_prepare_q),
    .example = q_example,
    .fields = {INPUT_FIELDS(fm_indexer_prepare_q_args), OUTPUT_FIELDS(fm_indexer_prepare_q_args)},
};

WRAP_ENTRY_POINTS(fm_indexer_prepare_k)
const operation prepare_k_op = {
    ENTRY_POINTS(fm_indexer_prepare_k),
    .example = k_example,
    .fields = {INPUT_FIELDS(prepare_inputs), OUTPUT_FIELDS(prepare_inputs)},
};

const operation prepare_cache_op = {
    ENTRY_POINTS(fm_indexer_prepare_k),
    .example = cache_example,
    .fields = {INPUT_FIELDS(prepare_inputs),
               FIELD(prepare_inputs, cache, OUTPUT | DENSE_ROWS | PAGES | OWN_ROWS),
               FIELD(prepare_inputs, slots, 0)},
};
