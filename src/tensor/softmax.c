#include "tensor/softmax.h"

#include <fulmen/basic.h>

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_softmax_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args, FM_SIZE_THROUGH(fm_softmax_args, log)));
  fm_softmax_problem *p = problem;
  fm_dim r = FM_DIM("R", 0, FM_MAX_ROWS);
  fm_dim n = FM_DIM("N", 0, FM_MAX_ROWS);
  const uint32_t same_or_f32 = FM_TYPE(args.x.dtype) | FM_TYPE(FM_F32);
  const fm_tensor_rule rules[] = {
      {"x", &args.x, &p->x, FM_WIDE_FLOATS, FM_DENSE_ROWS, {&r, &n}},
      {"lengths", &args.lengths, &p->lengths, FM_INDICES, FM_OPTIONAL, {&r}},
      {"out", &args.out, &p->out, same_or_f32, FM_OUTPUT | FM_DENSE_ROWS, {&r, &n}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->rows = (int32_t)r.size;
  p->width = (int32_t)n.size;
  p->log = args.log != 0;
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_softmax_gpu)      //
        FM_CPU_KERNELS(fm_softmax) //
        & fm_softmax_reference,
    NULL,
};
static const fm_operation softmax = {"fm_softmax", check, kernels};

fm_status fm_softmax(const fm_softmax_args *args, const fm_context *context) {
  fm_softmax_problem problem;
  return fm_dispatch_run(&softmax, args, context, &problem);
}

fm_status fm_softmax_workspace(const fm_softmax_args *args, const fm_context *context,
                               size_t *bytes) {
  fm_softmax_problem problem;
  return fm_dispatch_workspace(&softmax, args, context, &problem, bytes);
}

fm_status fm_softmax_kernel(const fm_softmax_args *args, const fm_context *context,
                            const char **name) {
  fm_softmax_problem problem;
  return fm_dispatch_kernel(&softmax, args, context, &problem, name);
}
