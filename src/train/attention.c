#include "core/numbers.h"
#include "train/gradients.h"

#include <fulmen/attention_backward.h>

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_sparse_attention_backward_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_sparse_attention_backward_args, deterministic)));
  fm_attention_gradients *p = problem;
  *p = (fm_attention_gradients){.base.deterministic = args.deterministic != 0};
  fm_gradients *base = &p->base;
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim s = FM_DIM("S", 0, FM_MAX_ROWS);
  fm_dim n = FM_DIM("n", 0, FM_MAX_ROWS);
  fm_dim h = FM_DIM("H", 0, FM_ATTENTION_GRADIENTS_MAX_HEADS);
  fm_dim d = FM_DIM("D", 1, FM_ATTENTION_GRADIENTS_MAX_DIM);
  fm_dim v = FM_DIM("value_dim", 1, INT32_MAX);
  const uint32_t bf16 = FM_TYPE(FM_BF16);
  const uint32_t f32 = FM_TYPE(FM_F32);
  const uint32_t rows = FM_DENSE_ROWS | FM_SPLIT_ROWS;
  const uint32_t optional = FM_OPTIONAL | FM_SPLIT_ROWS;
  const fm_tensor_rule rules[] = {
      {"q", &args.q, &base->q, bf16, rows, {&t, &h, &d}},
      {"kv", &args.kv, &base->k, bf16, FM_DENSE_ROWS, {&s, &d}},
      {"indices", &args.indices, &base->lists.indices, FM_INDICES, FM_SPLIT_ROWS, {&t, &n}},
      {"lengths", &args.lengths, &base->lists.lengths, FM_INDICES, optional, {&t}},
      {"sink", &args.sink, &p->sink, FM_WIDE_FLOATS, FM_OPTIONAL, {&h}},
      {"out", &args.out, &p->out, bf16, rows, {&t, &h, &v}},
      {"lse", &args.lse, &p->lse, f32, FM_SPLIT_ROWS, {&t, &h}},
      {"grad_out", &args.grad_out, &base->grad_out, bf16, rows, {&t, &h, &v}},
      {"grad_lse", &args.grad_lse, &p->grad_lse, FM_WIDE_FLOATS, optional, {&t, &h}},
      {"grad_q", &args.grad_q, &base->grad_q, bf16, FM_OUTPUT | rows, {&t, &h, &d}},
      {"grad_kv", &args.grad_kv, &base->grad_k, bf16 | f32, FM_OUTPUT | FM_DENSE_ROWS, {&s, &d}},
      {"grad_sink", &args.grad_sink, &p->grad_sink, f32, FM_OUTPUT | FM_OPTIONAL, {&h}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  base->lists.listed = true;
  base->lists.queries = (int32_t)t.size;
  base->lists.keys = (int32_t)s.size;
  base->lists.columns = (int32_t)n.size;
  base->heads = (int32_t)h.size;
  base->dim = (int32_t)d.size;
  base->value_dim = (int32_t)v.size;
  if (base->value_dim > base->dim)
    return fm_fail(FM_INVALID_ARGUMENT, "out: expected value_dim at most D = %d from q, got %d",
                   base->dim, base->value_dim);
  if (fm_is_given(&args.grad_sink) && !fm_is_given(&args.sink))
    return fm_fail(FM_INVALID_ARGUMENT, "sink: expected a tensor with grad_sink, got none");
  return fm_check_logit_scale("scale", args.scale, &p->scale);
}

static const fm_kernel *const kernels[] = {
    FM_IF_SM90(fm_sparse_attention_backward_sm90)    //
        FM_IF_GPU(fm_sparse_attention_backward_gpu)  //
        FM_CPU_KERNELS(fm_sparse_attention_backward) //
        & fm_sparse_attention_backward_reference,
    NULL,
};
static const fm_operation backward = {"fm_sparse_attention_backward", check, kernels};

fm_status fm_sparse_attention_backward(const fm_sparse_attention_backward_args *args,
                                       const fm_context *context) {
  fm_attention_gradients problem;
  return fm_dispatch_run(&backward, args, context, &problem);
}

fm_status fm_sparse_attention_backward_workspace(const fm_sparse_attention_backward_args *args,
                                                 const fm_context *context, size_t *bytes) {
  fm_attention_gradients problem;
  return fm_dispatch_workspace(&backward, args, context, &problem, bytes);
}

fm_status fm_sparse_attention_backward_kernel(const fm_sparse_attention_backward_args *args,
                                              const fm_context *context, const char **name) {
  fm_attention_gradients problem;
  return fm_dispatch_kernel(&backward, args, context, &problem, name);
}
