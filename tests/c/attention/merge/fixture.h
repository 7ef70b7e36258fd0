/* Inputs for the merge by lse, and a check that runs a case on every back end. */
#ifndef MERGE_FIXTURE_H
#define MERGE_FIXTURE_H

#include "harness/harness.h"

#include <fulmen/merge.h>

extern const operation merge_attention_op;

typedef struct merge_shape {
  fm_dtype from, to;
  int parts, queries, heads, value_dim;
} merge_shape;

/* Normal parts, lse values a few units apart, a sink among them, and an lse. */
fm_merge_attention_args merge_args(merge_shape shape);

/* Empties about one part in three, by either mark, and fills it with NaN or infinities. */
void add_empty_parts(const fm_merge_attention_args *args);

/* Against the formula in double. */
void check_merge(const fm_merge_attention_args *args, layout arrangement);

#endif
