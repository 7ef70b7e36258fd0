/* The training operations, as the harness sees them. */
#include "fixture.h"

#define TRAINED_INDEXER(type, k_flags)                                                         \
  FIELD(type, q, DENSE_ROWS), FIELD(type, k, DENSE_ROWS | (k_flags)), FIELD(type, weights, 0), \
      FIELD(type, starts, OPTIONAL), FIELD(type, ends, OPTIONAL)
#define INDEXER_GRADIENTS(type)                                                       \
  FIELD(type, grad_q, OUTPUT | DENSE_ROWS), FIELD(type, grad_k, OUTPUT | DENSE_ROWS), \
      FIELD(type, grad_weights, OUTPUT)

static const train_shape listed_shape = {7, 90, 5, 128, 70};
static const teacher_shape teacher = {6, 1, 128};

static void *selected_example(void) {
  const fm_indexer_backward_args of = backward_args(listed_shape, ANY_RANGES);
  const fm_indexer_selected_args args = selected_args(&of);
  return scope_copy(&args, sizeof args);
}

static bool sm90_sums(const fm_tensor *q, const fm_tensor *k) {
  const int64_t dim = q->shape[2];
  return q->shape[1] <= 128 && (dim == 128 || dim == 512 || dim == 576) &&
         (k->ndim == 2 || k->shape[1] == 1) && rows_are_aligned(q, 16) && rows_are_aligned(k, 16);
}

static bool sm90_takes_selected(const void *any) {
  const fm_indexer_selected_args *args = any;
  return sm90_sums(&args->q, &args->k);
}

static bool sm90_takes_mass(const void *any) {
  const fm_attention_mass_args *args = any;
  return sm90_sums(&args->q, &args->k);
}

WRAP_ENTRY_POINTS(fm_indexer_selected)
const operation indexer_selected_op = {
    ENTRY_POINTS(fm_indexer_selected),
    .sm90_takes = sm90_takes_selected,
    .example = selected_example,
    .fields = {TRAINED_INDEXER(fm_indexer_selected_args, OWN_ROWS),
               FIELD(fm_indexer_selected_args, indices, 0),
               FIELD(fm_indexer_selected_args, scores, OUTPUT | DENSE_ROWS)},
};

static bool rises(const fm_tensor *x) { return x->strides[0] >= 0 && x->strides[1] >= 0; }

static bool sm90_takes_indexer(const void *any) {
  const fm_indexer_backward_args *args = any;
  const bool can_be_mapped =
      args->q.shape[0] && args->k.shape[0] && rises(&args->q) && rises(&args->k);
  return (is_present(&args->indices) || can_be_mapped) && args->q.shape[2] == 128 &&
         rows_are_aligned(&args->q, 16) && rows_are_aligned(&args->k, 16) &&
         rows_are_aligned(&args->grad_q, 16) && rows_are_aligned(&args->grad_k, 16);
}

static void *backward_example(void) {
  const fm_indexer_backward_args args =
      backward_args((train_shape){7, 90, 5, 128, NO_LIST}, ANY_RANGES);
  return scope_copy(&args, sizeof args);
}

static void *listed_example(void) {
  const fm_indexer_backward_args args = backward_args(listed_shape, ANY_RANGES);
  return scope_copy(&args, sizeof args);
}

#define BACKWARD_FIELDS                                         \
  TRAINED_INDEXER(fm_indexer_backward_args, 0),                 \
      FIELD(fm_indexer_backward_args, grad_scores, DENSE_ROWS), \
      INDEXER_GRADIENTS(fm_indexer_backward_args)

WRAP_ENTRY_POINTS(fm_indexer_backward)
const operation indexer_backward_op = {
    ENTRY_POINTS(fm_indexer_backward),
    .sm90_takes = sm90_takes_indexer,
    .example = backward_example,
    .fields = {BACKWARD_FIELDS},
};
const operation listed_backward_op = {
    ENTRY_POINTS(fm_indexer_backward),
    .sm90_takes = sm90_takes_indexer,
    .example = listed_example,
    .fields = {BACKWARD_FIELDS, FIELD(fm_indexer_backward_args, indices, OPTIONAL)},
};

static void *loss_example(void) {
  const fm_indexer_loss_args args = loss_args(listed_shape, ANY_RANGES, teacher);
  return scope_copy(&args, sizeof args);
}

static void *mass_example(void) {
  const fm_attention_mass_args args = mass_args(loss_example());
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_attention_mass)
const operation attention_mass_op = {
    ENTRY_POINTS(fm_attention_mass),
    .sm90_takes = sm90_takes_mass,
    .example = mass_example,
    .fields = {FIELD(fm_attention_mass_args, q, DENSE_ROWS),
               FIELD(fm_attention_mass_args, k, DENSE_ROWS | OWN_ROWS),
               FIELD(fm_attention_mass_args, lse, 0),
               FIELD(fm_attention_mass_args, starts, OPTIONAL),
               FIELD(fm_attention_mass_args, ends, OPTIONAL),
               FIELD(fm_attention_mass_args, indices, OPTIONAL),
               FIELD(fm_attention_mass_args, mass, OUTPUT | DENSE_ROWS)},
};

static bool takes_all(const void *args) { return args != NULL; }

WRAP_ENTRY_POINTS(fm_indexer_loss)
const operation indexer_loss_op = {
    ENTRY_POINTS(fm_indexer_loss),
    .sm90_takes = takes_all,
    .example = loss_example,
    .fields = {TRAINED_INDEXER(fm_indexer_loss_args, 0),
               FIELD(fm_indexer_loss_args, indices, OPTIONAL),
               FIELD(fm_indexer_loss_args, attention_q, DENSE_ROWS),
               FIELD(fm_indexer_loss_args, attention_k, DENSE_ROWS),
               FIELD(fm_indexer_loss_args, attention_lse, 0),
               FIELD(fm_indexer_loss_args, grad_loss, OPTIONAL),
               FIELD(fm_indexer_loss_args, loss, OUTPUT), INDEXER_GRADIENTS(fm_indexer_loss_args)},
};

typedef fm_sparse_attention_backward_args attention;

static bool sm90_takes_attention(const void *any) {
  const attention *args = any;
  const int64_t dim = args->q.shape[2];
  return (dim == 512 || dim == 576) && args->out.shape[2] == 512 &&
         rows_are_aligned(&args->q, 16) && rows_are_aligned(&args->kv, 16) &&
         rows_are_aligned(&args->grad_out, 16) && rows_are_aligned(&args->grad_q, 16) &&
         rows_are_aligned(&args->grad_kv, 16);
}

static void *attention_example(void) {
  const attention args = attention_backward_args((train_shape){6, 50, 3, 576, 70}, 512);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_sparse_attention_backward)
const operation attention_backward_op = {
    ENTRY_POINTS(fm_sparse_attention_backward),
    .sm90_takes = sm90_takes_attention,
    .example = attention_example,
    .fields = {FIELD(attention, q, DENSE_ROWS), FIELD(attention, kv, DENSE_ROWS),
               FIELD(attention, indices, 0), FIELD(attention, lengths, OPTIONAL),
               FIELD(attention, sink, 0), /* which grad_sink needs */
               FIELD(attention, out, DENSE_ROWS), FIELD(attention, lse, 0),
               FIELD(attention, grad_out, DENSE_ROWS), FIELD(attention, grad_lse, OPTIONAL),
               FIELD(attention, grad_q, OUTPUT | DENSE_ROWS),
               FIELD(attention, grad_kv, OUTPUT | DENSE_ROWS),
               FIELD(attention, grad_sink, OUTPUT | OPTIONAL)},
};
