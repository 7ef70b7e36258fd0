#include "train/arguments.h"

#include "core/numbers.h"

fm_train_dims fm_unknown_train_dims(void) {
  return (fm_train_dims){FM_DIM("T", 0, FM_MAX_ROWS), FM_DIM("S", 0, FM_MAX_ROWS),
                         FM_DIM("n", 0, FM_MAX_ROWS), FM_DIM("H", 1, 4096), FM_DIM("D", 1, 4096)};
}

fm_status fm_check_key_lists(fm_checker *checker, const fm_tensor *starts, const fm_tensor *ends,
                             const fm_tensor *indices, uint32_t list_flags, fm_train_dims *x,
                             fm_key_lists *lists) {
  const fm_tensor_rule rules[] = {
      {"starts", starts, &lists->starts, FM_INDICES, FM_OPTIONAL, {&x->t}},
      {"ends", ends, &lists->ends, FM_INDICES, FM_OPTIONAL, {&x->t}},
      {"indices", indices, &lists->indices, FM_INDICES, list_flags, {&x->t, &x->n}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  lists->listed = fm_is_given(indices);
  lists->queries = (int32_t)x->t.size;
  lists->keys = (int32_t)x->s.size;
  lists->columns = (int32_t)fm_columns_dim(x, lists)->size;
  return FM_OK;
}

fm_status fm_check_trained_indexer(fm_checker *checker, const fm_tensor *q, const fm_tensor *k,
                                   const fm_tensor *weights, fm_train_dims *x,
                                   fm_indexer_gradients *p) {
  *p = (fm_indexer_gradients){0};
  const fm_tensor_rule rules[] = {
      {"q", q, &p->base.q, FM_TYPE(FM_BF16), FM_DENSE_ROWS, {&x->t, &x->h, &x->d}},
      {"k", k, &p->base.k, FM_TYPE(FM_BF16), FM_DENSE_ROWS, {&x->s, &x->d}},
      {"weights", weights, &p->weights, FM_WIDE_FLOATS, 0, {&x->t, &x->h}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->base.heads = (int32_t)x->h.size;
  p->base.dim = (int32_t)x->d.size;
  return FM_OK;
}

fm_status fm_check_indexer_gradients(fm_checker *checker, const fm_tensor *grad_q,
                                     const fm_tensor *grad_k, const fm_tensor *grad_weights,
                                     fm_train_dims *x, fm_indexer_gradients *p) {
  const uint32_t floats = FM_TYPE(FM_F32) | FM_TYPE(FM_BF16);
  const uint32_t rows_out = FM_OUTPUT | FM_DENSE_ROWS;
  const fm_tensor_rule rules[] = {
      {"grad_q", grad_q, &p->base.grad_q, floats, rows_out, {&x->t, &x->h, &x->d}},
      {"grad_k", grad_k, &p->base.grad_k, floats, rows_out, {&x->s, &x->d}},
      {"grad_weights", grad_weights, &p->grad_weights, FM_WIDE_FLOATS, FM_OUTPUT, {&x->t, &x->h}},
  };
  return fm_check_tensors(checker, rules, FM_COUNT(rules));
}

fm_status fm_check_mass_inputs(fm_checker *checker, const fm_mass_inputs *in, fm_train_dims *x,
                               fm_head_sum_problem *p) {
  *p = (fm_head_sum_problem){.is_mass = true};
  fm_dim a = FM_DIM("A", 1, 4096);
  fm_dim g = FM_DIM("G", 1, 4096);
  fm_dim e = FM_DIM("E", 1, 1024);
  const uint32_t bf16 = FM_TYPE(FM_BF16);
  const bool grouped = in->k->ndim != 2;
  const fm_tensor_rule rules[] = {
      {in->q_name, in->q, &p->q, bf16, FM_DENSE_ROWS, {&x->t, &a, &e}},
      {in->k_name,
       in->k,
       &p->k,
       bf16,
       FM_DENSE_ROWS,
       {&x->s, grouped ? &g : &e, grouped ? &e : NULL}},
      {in->lse_name, in->lse, &p->per_head, FM_TYPE(FM_F32), 0, {&x->t, &a}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->heads = (int32_t)a.size;
  p->groups = grouped ? (int32_t)g.size : 1;
  p->dim = (int32_t)e.size;
  if (p->heads % p->groups)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected a G that divides A = %d from %s, got %d",
                   in->k_name, p->heads, in->q_name, p->groups);
  return fm_check_logit_scale(in->scale_name, in->scale, &p->scale);
}
