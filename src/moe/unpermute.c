#include "moe/unpermute.h"

#include <fulmen/moe.h>

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_moe_unpermute_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_moe_unpermute_args, out)));
  fm_unpermute_problem *p = problem;
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim k = FM_DIM("k", 0, FM_MAX_ROWS);
  fm_dim m = FM_DIM("M", 0, FM_MAX_ROWS);
  fm_dim d = FM_DIM("D", 0, FM_MAX_ROWS);
  const fm_tensor_rule rules[] = {
      {"x", &args.x, &p->x, FM_WIDE_FLOATS, FM_DENSE_ROWS | FM_SPLIT_ROWS, {&m, &d}},
      {"rows", &args.rows, &p->rows, FM_INDICES, 0, {&t, &k}},
      {"weights", &args.weights, &p->weights, FM_WIDE_FLOATS, FM_OPTIONAL, {&t, &k}},
      {"addend", &args.addend, &p->addend, FM_WIDE_FLOATS, FM_DENSE_ROWS | FM_OPTIONAL, {&t, &d}},
      {"out", &args.out, &p->out, FM_WIDE_FLOATS, FM_DENSE_ROWS | FM_OUTPUT, {&t, &d}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->tokens = (int32_t)t.size;
  p->choices = (int32_t)k.size;
  p->x_rows = (int32_t)m.size;
  p->width = (int32_t)d.size;
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_moe_unpermute_gpu)      //
        FM_CPU_KERNELS(fm_moe_unpermute) //
        & fm_moe_unpermute_reference,
    NULL,
};
static const fm_operation unpermute = {"fm_moe_unpermute", check, kernels};

fm_status fm_moe_unpermute(const fm_moe_unpermute_args *args, const fm_context *context) {
  fm_unpermute_problem problem;
  return fm_dispatch_run(&unpermute, args, context, &problem);
}

fm_status fm_moe_unpermute_workspace(const fm_moe_unpermute_args *args, const fm_context *context,
                                     size_t *bytes) {
  fm_unpermute_problem problem;
  return fm_dispatch_workspace(&unpermute, args, context, &problem, bytes);
}

fm_status fm_moe_unpermute_kernel(const fm_moe_unpermute_args *args, const fm_context *context,
                                  const char **name) {
  fm_unpermute_problem problem;
  return fm_dispatch_kernel(&unpermute, args, context, &problem, name);
}
