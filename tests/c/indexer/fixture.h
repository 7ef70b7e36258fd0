/* Inputs for the indexer, and checks that run a case on every back end. */
#ifndef INDEXER_FIXTURE_H
#define INDEXER_FIXTURE_H

#include "oracle.h"
#include "topk/distributions.h"

extern const operation indexer_scores_op, indexer_topk_op, candidate_topk_op, choosing_topk_op;

typedef struct indexer_shape {
  fm_dtype dtype;
  int queries, keys, heads, dim;
} indexer_shape;

/* The inputs of either operation, with no output yet. */
typedef fm_indexer_scores_args indexer_inputs;

/* Each has a k_scale, and no q_scale or ranges. */
indexer_inputs normal_inputs(indexer_shape shape);
indexer_inputs integer_inputs(indexer_shape shape); /* every back end scores these exactly */

/* Scores that equal k_scale, and its negative for every fourth query. */
indexer_inputs steered_inputs(indexer_shape shape, const distribution *scores);

/* Random ranges; the first are whole, empty, inverted, out of bounds, one key, and disjoint. */
void add_ragged_ranges(indexer_inputs *in);
/* The queries are the last of the sequence, and each sees the keys up to itself. */
void add_causal_ranges(indexer_inputs *in);
void set_range(indexer_inputs *in, int64_t query, int64_t start, int64_t end);

range range_of(const indexer_inputs *in, int64_t query); /* clamped */
key_map map_of(const indexer_inputs *in);

indexer_inputs take_queries(const indexer_inputs *in, const int64_t *queries, int64_t count);
fm_indexer_scores_args scores_args(const indexer_inputs *in);
fm_indexer_topk_args topk_args(const indexer_inputs *in, int64_t topk, bool with_values);
double indexer_work(const indexer_inputs *in);
void describe_inputs(const indexer_inputs *in, const char *note);

/* Against the formula in double: within the back end's tolerance, or bit for bit. */
void check_scores(const indexer_inputs *in, layout arrangement);
void check_exact_scores(const indexer_inputs *in, layout arrangement);

/* Against a stable sort of the same back end's scores. Where there are too many to sort, a sample
 * of the rows is compared and the others must be well formed. */
void check_topk(const indexer_inputs *in, topk_case options);

#endif
