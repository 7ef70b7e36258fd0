/* A key that a query does not see never reaches it, whatever the key holds. */
#include "fixture.h"

static void spoil_key(const dense_args *args, int64_t slot, double k, double v) {
  const fm_tensor *sides[] = {&args->k, &args->v};
  for (int side = 0; side < 2; side++) {
    const int64_t width = sides[side]->shape[sides[side]->ndim - 1];
    const double value = side ? v : k;
    for (int64_t d = side; d < width && value != 0; d += 3)
      set(sides[side], slot * width + d, sides[side]->dtype == FM_E4M3 ? NAN : value);
  }
}

/* The rows that see the key must not be finite, and the others are as the oracle has them. */
static void check_spoiled(dense_case shape, int64_t key, double k, double v) {
  const scope begun = scope_begin();
  dense_args args = dense_inputs(shape);
  const dense_sequence sequence = dense_sequence_of(&args, 0);
  const dense_truth expected = dense_oracle(&args);
  const int64_t heads = args.q.shape[1], width = args.out.shape[2];
  spoil_key(&args, sequence.slots[key], k, v);
  describe_dense(&args, DENSE);
  FOR_EACH_BACKEND(expected.work)
    for (int mode = 0; mode < 2 + (args.q.dtype == FM_E4M3); mode++) {
      args.batch_invariant = mode == 1;
      args.fp8_probabilities = mode == 2;
      describe_variant("key %d holds %g and %g, mode %d", (int)key, k, v, mode);
      if (!run_once(&dense_op, &args, (call_options){0}))
        continue;
      for (int64_t row = 0; row < sequence.queries * heads; row++) {
        const int64_t behind = sequence.keys - sequence.queries + row / heads - key;
        if (behind < 0 || (args.window && behind >= args.window))
          continue;
        EXPECT(!isfinite(get(&args.out, row * width + 1)));
        set(&args.lse, row, expected.lse[row]);
        for (int64_t i = row * width; i < (row + 1) * width; i++)
          set(&args.out, i, expected.out.values[i]);
      }
      expect_dense_outputs(&args, expected);
    }
  scope_end(begun);
}

TEST(dense_mla_keeps_a_draft_from_the_tokens_before_it, QUICK) {
  const dense_case shape = {ALL_BF16,         BY_TABLE,      576,        .value_dim = 512,
                            .page_size = 64,  .kv_heads = 1, .group = 8, .sequences = 1,
                            .of = {{4, 130}}, .causal = true};
  check_spoiled(shape, 128, NAN, NAN);
}

static dense_case causal_case(dense_types types, int queries, int keys) {
  return (dense_case){
      types,          types % 2 ? BY_TABLE : BY_OFFSETS, .page_size = 16, .kv_heads = 1, .group = 2,
      .sequences = 2, .of = {{queries, keys}, {5, 40}},  .causal = true};
}

TEST(dense_keeps_a_later_key_from_earlier_queries, 0) {
  for (dense_types types = ALL_BF16; types < DENSE_TYPES; types++) {
    check_spoiled(causal_case(types, 300, 300), 299, NAN, NAN);
    check_spoiled(causal_case(types, 170, 300), 200, 0, INFINITY);
  }
}

TEST(dense_keeps_a_draft_from_the_tokens_before_it, QUICK) {
  for (dense_types types = ALL_BF16; types < DENSE_TYPES; types++)
    check_spoiled(causal_case(types, 4, 900), 898, types % 2 ? INFINITY : 0, NAN);
}

TEST(dense_forgets_a_key_that_has_left_the_window, 0) {
  const int dims[] = {64, 128, 192, 256};
  for (int i = 0; i < 2 * COUNT(dims); i++) {
    dense_case shape = causal_case(i % 2 ? ALL_F16 : ALL_BF16, i % 2 ? 8 : 260, 300);
    shape.dim = dims[i / 2];
    shape.window = 50;
    check_spoiled(shape, i % 2 ? 246 : 100, NAN, -INFINITY);
  }
}
