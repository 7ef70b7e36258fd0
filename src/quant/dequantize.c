#include "quant/dequantize.h"

#include "quant/operand.h"

#include <fulmen/quant.h>

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_dequantize_args args;
  FM_TRY(
      fm_read_struct("args", given, &args, sizeof args, FM_SIZE_THROUGH(fm_dequantize_args, out)));
  fm_dequantize_problem *p = problem;
  fm_dim matrices = FM_DIM("G", 0, FM_MAX_ROWS);
  fm_dim rows = FM_DIM("R", 0, FM_MAX_ROWS);
  fm_dim k = FM_DIM("K", 0, FM_MAX_ROWS);
  fm_dim *groups = args.x.values.ndim == 3 ? &matrices : NULL;
  const fm_operand_rule x = {FM_OPERAND_OF(&args, x), &p->x, FM_GEMM_B_TYPES, 0, groups, &rows, &k};
  FM_TRY(fm_check_operand(checker, &x));
  FM_TRY(
      fm_check_global_scale(checker, &x, "x_global_scale", &args.x_global_scale, &p->global_scale));
  FM_TRY(fm_check_zero_points(checker, &x, "x_zero_points", &args.x_zero_points));
  const fm_tensor_rule out = {
      "out", &args.out, &p->out, FM_WIDE_FLOATS, FM_OUTPUT | FM_DENSE_ROWS, {&rows, &k}};
  FM_TRY(fm_check_grouped(checker, groups, out));
  p->groups = groups ? groups->size : 1;
  p->rows = rows.size;
  p->width = k.size;
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_dequantize_gpu)      //
        FM_CPU_KERNELS(fm_dequantize) //
        & fm_dequantize_reference,
    NULL,
};
static const fm_operation dequantize = {"fm_dequantize", check, kernels};

fm_status fm_dequantize(const fm_dequantize_args *args, const fm_context *context) {
  fm_dequantize_problem problem;
  return fm_dispatch_run(&dequantize, args, context, &problem);
}

fm_status fm_dequantize_workspace(const fm_dequantize_args *args, const fm_context *context,
                                  size_t *bytes) {
  fm_dequantize_problem problem;
  return fm_dispatch_workspace(&dequantize, args, context, &problem, bytes);
}

fm_status fm_dequantize_kernel(const fm_dequantize_args *args, const fm_context *context,
                               const char **name) {
  fm_dequantize_problem problem;
  return fm_dispatch_kernel(&dequantize, args, context, &problem, name);
}
