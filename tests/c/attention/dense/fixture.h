/* Inputs for dense attention, its oracle, and a check that runs a case on every back end. */
#ifndef DENSE_FIXTURE_H
#define DENSE_FIXTURE_H

#include "harness/harness.h"

#include <fulmen/paged_attention.h>

typedef fm_paged_attention_args dense_args;

/* The first has every field. No call has them all, so the others have the examples. */
extern const operation dense_op, dense_table_op, dense_lists_op;

typedef enum dense_paging { BY_TABLE, BY_LISTS, BY_OFFSETS, IN_ORDER, PAGINGS } dense_paging;

typedef enum dense_types {
  ALL_BF16,
  ALL_F16,
  FP8_TO_BF16,
  FP8_TO_F16,
  BF16_OVER_FP8,
  F16_OVER_FP8,
  BF16_OVER_E5M2,
  F16_OVER_E5M2,
  DENSE_TYPES
} dense_types;

static inline bool is_fp8(fm_dtype dtype) { return dtype == FM_E4M3 || dtype == FM_E5M2; }

typedef struct dense_extent {
  int queries, keys;
} dense_extent;

enum { MAX_EXTENTS = 12 };

typedef struct dense_case {
  dense_types types;
  dense_paging paging;
  int dim;       /* 0 means 128 */
  int page_size; /* 0 for [S, Hkv, D] */
  int kv_heads, group;
  int sequences;                /* B */
  dense_extent of[MAX_EXTENTS]; /* which start over if B is larger */
  int room;                     /* if set, the keys that each sequence's pages could hold */
  int rows_before, rows_after;  /* in no sequence */
  int window;
  double soft_cap;
  bool causal, sink;
  bool even; /* no q_offsets */
  bool fp8_probabilities;
  bool unscaled; /* no scales for e4m3 */
  int value_dim; /* 0 means D, or 128 if that is 192 */
  int window_after;
} dense_case;

/* Logits of about unit variance and an lse. Tables and lists name shuffled pages, never page 0. */
dense_args dense_inputs(dense_case shape);

/* A sequence, as the header defines it. */
typedef struct dense_sequence {
  int64_t first_query, queries, keys;
  int64_t *slots; /* of each key; -1 in a masked page */
} dense_sequence;

int64_t dense_sequence_count(const dense_args *args);
dense_sequence dense_sequence_of(const dense_args *args, int64_t b);

static inline int64_t dense_page_size(const dense_args *args) {
  return args->k.ndim == 4 ? args->k.shape[1] : 1;
}

/* At MLA's sizes v repeats the start of k, and dense_op passes it as a view of k. */
static inline bool is_latent(const dense_args *args) {
  const int last = args->k.ndim - 1;
  return last >= 2 && args->k.shape[last - 1] == 1 && args->k.shape[last] == 576 &&
         args->v.shape[last] == 512;
}

/* Puts NaN in the slots, and in the scales of the pages, that are in no sequence. */
void poison_unused_keys(const dense_args *args);

typedef struct dense_truth {
  truth out;
  double *lse;
  double work;
} dense_truth;

/* The formula in double. In a large case only some rows are worked out. */
dense_truth dense_oracle(const dense_args *args);
void expect_dense_outputs(const dense_args *args, dense_truth expected);

void describe_dense(const dense_args *args, layout arrangement);

/* Poisons the unused keys, then checks against the oracle with and without batch_invariant, and
 * fp8_probabilities where that applies. */
void check_dense(const dense_args *args, layout arrangement);
void check_dense_case(dense_case shape, layout arrangement);

#endif
