/* Checks the arguments of fm_indexer_loss. */
#include "train/loss.h"

#include <float.h>
#include <fulmen/indexer_loss.h>

static fm_status check_attention(const fm_indexer_loss_args *args, fm_checker *checker,
                                 fm_loss_problem *p, fm_indexer_dims *x) {
  fm_dim a = FM_DIM("A", 1, 4096);
  fm_dim g = FM_DIM("G", 1, 4096);
  fm_dim e = FM_DIM("E", 1, 1024);
  const bool has_key_heads = args->attention_k.ndim != 2;
  const uint32_t bf16 = FM_TYPE(FM_BF16);
  const fm_tensor_rule rules[] = {
      {"attention_q", &args->attention_q, &p->attention_q, bf16, FM_DENSE_ROWS, {&x->t, &a, &e}},
      {"attention_k",
       &args->attention_k,
       &p->attention_k,
       bf16,
       FM_DENSE_ROWS,
       {&x->s, has_key_heads ? &g : &e, has_key_heads ? &e : NULL}},
      {"attention_lse", &args->attention_lse, &p->attention_lse, FM_TYPE(FM_F32), 0, {&x->t, &a}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  if (!has_key_heads) {
    p->attention_k.stride[1] = 0;
    p->attention_k.stride[2] = 1;
  }
  p->heads = (int32_t)a.size;
  p->key_heads = has_key_heads ? (int32_t)g.size : 1;
  p->dim = (int32_t)e.size;
  p->scale = args->attention_scale;
  if (p->heads % p->key_heads)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "attention_k: expected G to divide A = %d from attention_q, got %d", p->heads,
                   p->key_heads);
  /* Half of FLT_MAX, because kernels multiply it by log2(e). */
  if (!(fabs(p->scale) >= FLT_MIN && fabs(p->scale) <= FLT_MAX / 2))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "attention_scale: expected a finite, nonzero fp32 number, got %g", p->scale);
  return FM_OK;
}

fm_status fm_check_loss(const void *given, fm_checker *checker, void *problem) {
  fm_indexer_loss_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_indexer_loss_args, deterministic)));
  fm_loss_problem *p = problem;
  fm_indexer_dims x;
  FM_TRY(
      fm_check_indexer_inputs(FM_INDEXER_INPUTS_OF(args), FM_OPTIONAL, checker, &p->indexer, &x));
  p->indexer.deterministic = args.deterministic != 0;
  FM_TRY(check_attention(&args, checker, p, &x));
  const fm_tensor_rule rules[] = {
      {"grad_loss", &args.grad_loss, &p->grad_loss, FM_TYPE(FM_F32), FM_OPTIONAL, {&x.t}},
      {"loss", &args.loss, &p->loss, FM_TYPE(FM_F32), FM_OUTPUT, {&x.t}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->has_gradients =
      fm_is_given(&args.grad_q) || fm_is_given(&args.grad_k) || fm_is_given(&args.grad_weights);
  if (!p->has_gradients)
    return FM_OK;
  return fm_check_indexer_gradients(FM_INDEXER_GRADIENTS_OF(args), checker, &p->indexer, &x);
}
