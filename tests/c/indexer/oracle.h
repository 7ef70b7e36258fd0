/* What the indexers must give, wherever their keys are stored. */
#ifndef INDEXER_ORACLE_H
#define INDEXER_ORACLE_H

#include "harness/harness.h"

typedef struct range {
  int64_t start, end;
} range;

/* Which keys each query sees. */
typedef struct key_map {
  const void *inputs;
  range (*range)(const void *inputs, int64_t query);
  /* Where a key in range is stored, or -1 if it is masked. NULL stores each at its position. */
  int64_t (*slot)(const void *inputs, int64_t query, int64_t position);
} key_map;

static inline int64_t slot_in(key_map map, int64_t query, int64_t position) {
  return map.slot ? map.slot(map.inputs, query, position) : position;
}

/* [queries, n] blocks below `blocks`, with duplicates and numbers that are none. Every third row
 * ascends. */
fm_tensor mixed_candidates(int64_t queries, int64_t n, int64_t blocks);

bool sm90_takes_candidates(const fm_tensor *candidates, int64_t size, const fm_tensor *indices,
                           bool sorted);

/* Masks all but the candidates. */
key_map among_candidates(key_map all, const fm_tensor *candidates, int64_t size);

typedef struct score_formula {
  key_map map;
  const double *q, *k; /* [T, H, dim] and [slots, dim] */
  int64_t dim;
  fm_tensor weights, q_scale, k_scale; /* the scales are optional */
  fm_dtype q_dtype;
  bool keep_outside;
} score_formula;

typedef struct score_call {
  const operation *op;
  const void *args;
  fm_tensor scores; /* the output in `args` */
  double work;
  layout layout;
  bool exact;
} score_call;

/* Runs it on every back end against the formula in double: within a tolerance, or bit for bit. */
void check_formula(const score_formula *formula, score_call checked);

typedef struct topk_case {
  int topk;
  layout layout;
  bool every_option; /* all eight of sorted, numbering and values, not just none and all */
  const char *note;
} topk_case;

/* The rows that are compared, and for each the best entries, [count, topk] in both orders. */
typedef struct selection {
  key_map map;
  int64_t topk, count, *rows;
  struct entry *ranked, *ascending;
} selection;

/* All rows, or a sample where there are too many scores to sort. */
selection sample_rows(key_map map, int64_t queries, int64_t keys, int64_t topk);
/* `scores` are those of the sampled rows. */
void select_by_sorting(const selection *best, const fm_tensor *scores);

typedef struct topk_result {
  fm_tensor indices, values;
  bool sorted;
  enum { AS_POSITIONS, FROM_START, AS_SLOTS } numbering;
} topk_result;

/* The sampled rows must be the sort's, and the others well formed. */
void expect_selection(topk_result got, const selection *best);

#endif
