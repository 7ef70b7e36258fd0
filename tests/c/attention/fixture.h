/* Inputs for sparse attention, and a check that runs a case on every back end. */
#ifndef ATTENTION_FIXTURE_H
#define ATTENTION_FIXTURE_H

#include "harness/harness.h"

extern const operation sparse_attention_op;

typedef struct sparse_shape {
  int queries, keys, heads, dim, value_dim, list_length;
} sparse_shape;

/* Normal q and kv, valid indices, logits of unit variance, an lse, and no lengths or sink. */
fm_sparse_attention_args sparse_args(sparse_shape shape);

/* Makes about one index in five invalid. */
void add_invalid_indices(const fm_sparse_attention_args *args);
/* Random lengths; the first are whole, too long, zero, negative and one. */
void add_lengths(fm_sparse_attention_args *args);
void add_sink(fm_sparse_attention_args *args);

/* The row of kv at place j of a query's list, or -1 if that place is masked. */
int64_t named_row(const fm_sparse_attention_args *args, int64_t query, int64_t j);

/* Against the formula in double. */
void check_attention(const fm_sparse_attention_args *args, layout arrangement);

#endif
