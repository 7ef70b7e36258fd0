#include "train/arguments.h"

#include <fulmen/indexer_backward.h>
#include <fulmen/indexer_loss.h>

static fm_status check_out(fm_checker *checker, const char *name, const fm_tensor *out,
                           fm_train_dims *x, fm_head_sum_problem *p) {
  const fm_tensor_rule rule = {name,
                               out,
                               &p->out,
                               FM_TYPE(FM_F32),
                               FM_OUTPUT | FM_DENSE_ROWS,
                               {&x->t, fm_columns_dim(x, &p->lists)}};
  return fm_check_tensors(checker, &rule, 1);
}

static fm_status check_selected(const void *given, fm_checker *checker, void *problem) {
  fm_indexer_selected_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_indexer_selected_args, scores)));
  fm_train_dims x = fm_unknown_train_dims();
  fm_indexer_gradients in;
  FM_TRY(fm_check_trained_indexer(checker, &args.q, &args.k, &args.weights, &x, &in));
  fm_head_sum_problem *p = problem;
  *p = (fm_head_sum_problem){.q = in.base.q,
                             .k = in.base.k,
                             .per_head = in.weights,
                             .heads = in.base.heads,
                             .groups = 1,
                             .dim = in.base.dim};
  FM_TRY(fm_check_key_lists(checker, &args.starts, &args.ends, &args.indices, 0, &x, &p->lists));
  return check_out(checker, "scores", &args.scores, &x, p);
}

static fm_status check_mass(const void *given, fm_checker *checker, void *problem) {
  fm_attention_mass_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_attention_mass_args, scale)));
  fm_train_dims x = fm_unknown_train_dims();
  fm_head_sum_problem *p = problem;
  const fm_mass_inputs in = {"q", "k", "lse", "scale", &args.q, &args.k, &args.lse, args.scale};
  FM_TRY(fm_check_mass_inputs(checker, &in, &x, p));
  FM_TRY(fm_check_key_lists(checker, &args.starts, &args.ends, &args.indices, FM_OPTIONAL, &x,
                            &p->lists));
  return check_out(checker, "mass", &args.mass, &x, p);
}

static const fm_kernel *const selected_kernels[] = {
    FM_IF_SM90(fm_indexer_selected_sm90_usual) //
        FM_IF_SM90(fm_indexer_selected_sm90)   //
        FM_IF_GPU(fm_indexer_selected_gpu)     //
        FM_CPU_KERNELS(fm_indexer_selected)    //
        & fm_indexer_selected_reference,
    NULL,
};
static const fm_kernel *const mass_kernels[] = {
    FM_IF_SM90(fm_attention_mass_sm90_usual) //
        FM_IF_SM90(fm_attention_mass_sm90)   //
        FM_IF_GPU(fm_attention_mass_gpu)     //
        FM_CPU_KERNELS(fm_attention_mass)    //
        & fm_attention_mass_reference,
    NULL,
};
static const fm_operation selected = {"fm_indexer_selected", check_selected, selected_kernels};
static const fm_operation mass = {"fm_attention_mass", check_mass, mass_kernels};

fm_status fm_indexer_selected(const fm_indexer_selected_args *args, const fm_context *context) {
  fm_head_sum_problem problem;
  return fm_dispatch_run(&selected, args, context, &problem);
}

fm_status fm_indexer_selected_workspace(const fm_indexer_selected_args *args,
                                        const fm_context *context, size_t *bytes) {
  fm_head_sum_problem problem;
  return fm_dispatch_workspace(&selected, args, context, &problem, bytes);
}

fm_status fm_indexer_selected_kernel(const fm_indexer_selected_args *args,
                                     const fm_context *context, const char **name) {
  fm_head_sum_problem problem;
  return fm_dispatch_kernel(&selected, args, context, &problem, name);
}

fm_status fm_attention_mass(const fm_attention_mass_args *args, const fm_context *context) {
  fm_head_sum_problem problem;
  return fm_dispatch_run(&mass, args, context, &problem);
}

fm_status fm_attention_mass_workspace(const fm_attention_mass_args *args, const fm_context *context,
                                      size_t *bytes) {
  fm_head_sum_problem problem;
  return fm_dispatch_workspace(&mass, args, context, &problem, bytes);
}

fm_status fm_attention_mass_kernel(const fm_attention_mass_args *args, const fm_context *context,
                                   const char **name) {
  fm_head_sum_problem problem;
  return fm_dispatch_kernel(&mass, args, context, &problem, name);
}
