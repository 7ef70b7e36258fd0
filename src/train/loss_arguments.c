/* Checks the arguments of fm_indexer_loss. */
#include "train/arguments.h"
#include "train/loss.h"

#include <fulmen/indexer_loss.h>

fm_status fm_check_loss(const void *given, fm_checker *checker, void *problem) {
  fm_indexer_loss_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_indexer_loss_args, deterministic)));
  fm_loss_problem *p = problem;
  fm_train_dims x = fm_unknown_train_dims();
  FM_TRY(fm_check_trained_indexer(checker, &args.q, &args.k, &args.weights, &x, &p->indexer));
  FM_TRY(fm_check_key_lists(checker, &args.starts, &args.ends, &args.indices, FM_OPTIONAL, &x,
                            &p->indexer.base.lists));
  p->indexer.base.deterministic = args.deterministic != 0;
  const fm_mass_inputs in = {"attention_q",       "attention_k",       "attention_lse",
                             "attention_scale",   &args.attention_q,   &args.attention_k,
                             &args.attention_lse, args.attention_scale};
  FM_TRY(fm_check_mass_inputs(checker, &in, &x, &p->mass));
  const fm_tensor_rule rules[] = {
      {"grad_loss", &args.grad_loss, &p->grad_loss, FM_WIDE_FLOATS, FM_OPTIONAL, {&x.t}},
      {"loss", &args.loss, &p->loss, FM_TYPE(FM_F32), FM_OUTPUT, {&x.t}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->has_gradients =
      fm_is_given(&args.grad_q) || fm_is_given(&args.grad_k) || fm_is_given(&args.grad_weights);
  if (!p->has_gradients)
    return FM_OK;
  return fm_check_indexer_gradients(checker, &args.grad_q, &args.grad_k, &args.grad_weights, &x,
                                    &p->indexer);
}
