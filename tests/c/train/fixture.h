/* Inputs for the training operations, and checks against their formulas in double. */
#ifndef TRAIN_FIXTURE_H
#define TRAIN_FIXTURE_H

#include "harness/harness.h"

extern const operation indexer_selected_op, indexer_backward_op, listed_backward_op,
    attention_mass_op, indexer_loss_op, attention_backward_op;

enum { NO_LIST = -1 };

typedef struct train_shape {
  int queries, keys, heads, dim;
  int listed; /* n, or NO_LIST */
} train_shape;

typedef enum range_pattern { NO_RANGES, CAUSAL, ANY_RANGES } range_pattern;

/* Deterministic, with bf16 gradients. A list has duplicates and entries that are no key. q and k
 * are multiples of 1/8, so that every precision agrees on which side of 0 a product lies. */
fm_indexer_backward_args backward_args(train_shape shape, range_pattern ranges);
fm_indexer_selected_args selected_args(const fm_indexer_backward_args *of);

typedef struct teacher_shape {
  int heads, groups, dim; /* 0 groups leaves that dimension out */
} teacher_shape;

fm_indexer_loss_args loss_args(train_shape shape, range_pattern ranges, teacher_shape teacher);
fm_attention_mass_args mass_args(const fm_indexer_loss_args *of);

/* Deterministic, with masks and every optional tensor. */
fm_sparse_attention_backward_args attention_backward_args(train_shape shape, int value_dim);

/* The key in a column of a query, or -1. */
int64_t key_in(const fm_indexer_backward_args *args, int64_t t, int64_t column);

/* Each of these runs a case on every back end. The backward ones also run it without
 * `deterministic`. */
void check_selected(const fm_indexer_backward_args *of, layout arrangement);
void check_backward(const fm_indexer_backward_args *args, layout arrangement);
void check_mass(const fm_indexer_loss_args *of, layout arrangement);
void check_loss(const fm_indexer_loss_args *args, layout arrangement);
void check_attention_backward(const fm_sparse_attention_backward_args *args, layout arrangement);

/* Works out `out` and `lse` again. */
void run_forward(const fm_sparse_attention_backward_args *args);

/* Adds factor * row to one run of a truth, whose typical size grows with it. */
void add_to_run(truth sums, int64_t run, int64_t width, double factor, const double *row,
                int64_t length);

#endif
