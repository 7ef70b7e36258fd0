/* The checks of the arguments that several training operations have. */
#ifndef FM_TRAIN_ARGUMENTS_H
#define FM_TRAIN_ARGUMENTS_H

#include "train/gradients.h"
#include "train/head_sum.h"

typedef struct fm_train_dims {
  fm_dim t, s, n;
  fm_dim h, d; /* of the indexer */
} fm_train_dims;

fm_train_dims fm_unknown_train_dims(void);

static inline fm_dim *fm_columns_dim(fm_train_dims *x, const fm_key_lists *lists) {
  return lists->listed ? &x->n : &x->s;
}

/* Comes after the check of a q and a k. `list_flags` are those of the rule for `indices`. */
fm_status fm_check_key_lists(fm_checker *checker, const fm_tensor *starts, const fm_tensor *ends,
                             const fm_tensor *indices, uint32_t list_flags, fm_train_dims *x,
                             fm_key_lists *lists);

/* Starts the problem afresh. */
fm_status fm_check_trained_indexer(fm_checker *checker, const fm_tensor *q, const fm_tensor *k,
                                   const fm_tensor *weights, fm_train_dims *x,
                                   fm_indexer_gradients *p);

fm_status fm_check_indexer_gradients(fm_checker *checker, const fm_tensor *grad_q,
                                     const fm_tensor *grad_k, const fm_tensor *grad_weights,
                                     fm_train_dims *x, fm_indexer_gradients *p);

typedef struct fm_mass_inputs {
  const char *q_name, *k_name, *lse_name, *scale_name;
  const fm_tensor *q, *k, *lse;
  double scale;
} fm_mass_inputs;

/* Starts the problem afresh, and leaves out its lists and its output. */
fm_status fm_check_mass_inputs(fm_checker *checker, const fm_mass_inputs *in, fm_train_dims *x,
                               fm_head_sum_problem *p);

#endif
