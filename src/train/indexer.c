#include "train/arguments.h"

#include <fulmen/indexer_backward.h>

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_indexer_backward_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_indexer_backward_args, accumulate)));
  fm_indexer_gradients *p = problem;
  fm_train_dims x = fm_unknown_train_dims();
  FM_TRY(fm_check_trained_indexer(checker, &args.q, &args.k, &args.weights, &x, p));
  FM_TRY(fm_check_key_lists(checker, &args.starts, &args.ends, &args.indices, FM_OPTIONAL, &x,
                            &p->base.lists));
  p->base.deterministic = args.deterministic != 0;
  p->base.accumulate = args.accumulate != 0;
  const fm_tensor_rule rule = {"grad_scores",   &args.grad_scores,
                               &p->grad_scores, FM_TYPE(FM_F32) | FM_TYPE(FM_BF16),
                               FM_DENSE_ROWS,   {&x.t, fm_columns_dim(&x, &p->base.lists)}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  FM_TRY(
      fm_check_indexer_gradients(checker, &args.grad_q, &args.grad_k, &args.grad_weights, &x, p));
  if (args.accumulate && args.grad_k.dtype != FM_F32)
    return fm_fail(FM_INVALID_ARGUMENT, "grad_k: expected f32 with accumulate, got %s",
                   fm_dtype_name(args.grad_k.dtype));
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_SM90(fm_listed_indexer_backward_sm90) //
        FM_IF_SM90(fm_indexer_backward_sm90)    //
        FM_IF_GPU(fm_indexer_backward_gpu)      //
        FM_CPU_KERNELS(fm_indexer_backward)     //
        & fm_indexer_backward_reference,
    NULL,
};
static const fm_operation backward = {"fm_indexer_backward", check, kernels};

fm_status fm_indexer_backward(const fm_indexer_backward_args *args, const fm_context *context) {
  fm_indexer_gradients problem;
  return fm_dispatch_run(&backward, args, context, &problem);
}

fm_status fm_indexer_backward_workspace(const fm_indexer_backward_args *args,
                                        const fm_context *context, size_t *bytes) {
  fm_indexer_gradients problem;
  return fm_dispatch_workspace(&backward, args, context, &problem, bytes);
}

fm_status fm_indexer_backward_kernel(const fm_indexer_backward_args *args,
                                     const fm_context *context, const char **name) {
  fm_indexer_gradients problem;
  return fm_dispatch_kernel(&backward, args, context, &problem, name);
}
