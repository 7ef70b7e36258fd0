#include "train/indexer.h"

#include <fulmen/indexer_backward.h>

fm_status fm_check_indexer_inputs(fm_indexer_inputs in, uint32_t list_flags, fm_checker *checker,
                                  fm_indexer_train_problem *p, fm_indexer_dims *x) {
  *x = (fm_indexer_dims){FM_DIM("T", 0, FM_MAX_ROWS), FM_DIM("S", 0, FM_MAX_ROWS),
                         FM_DIM("H", 1, 4096), FM_DIM("D", 1, 4096), FM_DIM("n", 0, FM_MAX_ROWS)};
  const uint32_t bf16 = FM_TYPE(FM_BF16);
  const uint32_t i32 = FM_TYPE(FM_I32);
  *p = (fm_indexer_train_problem){.listed = fm_is_given(in.indices)};
  const fm_tensor_rule rules[] = {
      {"q", in.q, &p->in.q, bf16, FM_DENSE_ROWS, {&x->t, &x->h, &x->d}},
      {"k", in.k, &p->in.k, bf16, FM_DENSE_ROWS, {&x->s, &x->d}},
      {"weights", in.weights, &p->in.weights, FM_WIDE_FLOATS, 0, {&x->t, &x->h}},
      {"starts", in.starts, &p->in.starts, i32, FM_OPTIONAL, {&x->t}},
      {"ends", in.ends, &p->in.ends, i32, FM_OPTIONAL, {&x->t}},
      {"indices", in.indices, &p->in.indices, i32, list_flags, {&x->t, &x->n}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->in.queries = (int32_t)x->t.size;
  p->in.keys = (int32_t)x->s.size;
  p->in.heads = (int32_t)x->h.size;
  p->in.dim = (int32_t)x->d.size;
  p->columns = (int32_t)(p->listed ? x->n.size : x->s.size);
  return FM_OK;
}

fm_status fm_check_indexer_gradients(fm_indexer_gradients out, fm_checker *checker,
                                     fm_indexer_train_problem *p, fm_indexer_dims *x) {
  const uint32_t floats = FM_TYPE(FM_F32) | FM_TYPE(FM_BF16);
  const uint32_t rows_out = FM_OUTPUT | FM_DENSE_ROWS;
  const fm_tensor_rule rules[] = {
      {"grad_q", out.q, &p->grad_q, floats, rows_out, {&x->t, &x->h, &x->d}},
      {"grad_k", out.k, &p->grad_k, floats, rows_out, {&x->s, &x->d}},
      {"grad_weights", out.weights, &p->grad_weights, FM_WIDE_FLOATS, FM_OUTPUT, {&x->t, &x->h}},
  };
  return fm_check_tensors(checker, rules, FM_COUNT(rules));
}

static fm_status check_selected(const void *given, fm_checker *checker, void *problem) {
  fm_indexer_selected_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_indexer_selected_args, scores)));
  fm_indexer_train_problem *p = problem;
  fm_indexer_dims x;
  FM_TRY(fm_check_indexer_inputs(FM_INDEXER_INPUTS_OF(args), 0, checker, p, &x));
  const uint32_t rows_out = FM_OUTPUT | FM_DENSE_ROWS;
  const fm_tensor_rule rules[] = {
      {"scores", &args.scores, &p->in.scores, FM_TYPE(FM_F32), rows_out, {&x.t, &x.n}},
  };
  return fm_check_tensors(checker, rules, FM_COUNT(rules));
}

static fm_status check_backward(const void *given, fm_checker *checker, void *problem) {
  fm_indexer_backward_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_indexer_backward_args, accumulate)));
  fm_indexer_train_problem *p = problem;
  fm_indexer_dims x;
  FM_TRY(fm_check_indexer_inputs(FM_INDEXER_INPUTS_OF(args), FM_OPTIONAL, checker, p, &x));
  p->deterministic = args.deterministic != 0;
  p->accumulate = args.accumulate != 0;
  fm_dim *columns = p->listed ? &x.n : &x.s;
  const uint32_t floats = FM_TYPE(FM_F32) | FM_TYPE(FM_BF16);
  const fm_tensor_rule rules[] = {
      {"grad_scores", &args.grad_scores, &p->grad_scores, floats, FM_DENSE_ROWS, {&x.t, columns}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  FM_TRY(fm_check_indexer_gradients(FM_INDEXER_GRADIENTS_OF(args), checker, p, &x));
  if (p->accumulate && args.grad_k.dtype != FM_F32)
    return fm_fail(FM_INVALID_ARGUMENT, "grad_k: expected f32 with accumulate, got %s",
                   fm_dtype_name(args.grad_k.dtype));
  return FM_OK;
}

static const fm_kernel *const selected_kernels[] = {
    &fm_indexer_selected_reference,
    NULL,
};
static const fm_kernel *const backward_kernels[] = {
    &fm_indexer_backward_reference,
    NULL,
};
static const fm_operation selected = {"fm_indexer_selected", check_selected, selected_kernels};
static const fm_operation backward = {"fm_indexer_backward", check_backward, backward_kernels};

fm_status fm_indexer_selected(const fm_indexer_selected_args *args, const fm_context *context) {
  fm_indexer_train_problem problem;
  return fm_dispatch_run(&selected, args, context, &problem);
}

fm_status fm_indexer_selected_workspace(const fm_indexer_selected_args *args,
                                        const fm_context *context, size_t *bytes) {
  fm_indexer_train_problem problem;
  return fm_dispatch_workspace(&selected, args, context, &problem, bytes);
}

fm_status fm_indexer_selected_kernel(const fm_indexer_selected_args *args,
                                     const fm_context *context, const char **name) {
  fm_indexer_train_problem problem;
  return fm_dispatch_kernel(&selected, args, context, &problem, name);
}

fm_status fm_indexer_backward(const fm_indexer_backward_args *args, const fm_context *context) {
  fm_indexer_train_problem problem;
  return fm_dispatch_run(&backward, args, context, &problem);
}

fm_status fm_indexer_backward_workspace(const fm_indexer_backward_args *args,
                                        const fm_context *context, size_t *bytes) {
  fm_indexer_train_problem problem;
  return fm_dispatch_workspace(&backward, args, context, &problem, bytes);
}

fm_status fm_indexer_backward_kernel(const fm_indexer_backward_args *args,
                                     const fm_context *context, const char **name) {
  fm_indexer_train_problem problem;
  return fm_dispatch_kernel(&backward, args, context, &problem, name);
}
