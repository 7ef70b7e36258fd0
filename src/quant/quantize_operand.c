#include "quant/blocks.h"
#include "quant/operand.h"
#include "quant/quantize.h"
#include "quant/rows.h"

#include <fulmen/quant.h>
#include <inttypes.h>

static void describe_output(fm_quantize_problem *p, const fm_operand_view *out,
                            const fm_tensor *scales) {
  p->out = (fm_view){(void *)out->values, {0, out->group_stride, out->row_stride, 1}, FM_U8, 1};
  p->scales = (fm_view){(void *)out->scales,
                        {0, out->scale_group_stride, out->scale_row_stride, out->scale_k_stride},
                        scales->dtype,
                        (int32_t)fm_dtype_size(scales->dtype)};
  p->block_rows = fm_max(fm_min(out->block_rows, p->rows), 1);
  p->block_k = fm_max(fm_min(out->block_k, p->width), 1);
  p->blocks_down = scales->shape[scales->ndim - 2];
  p->blocks_across = scales->shape[scales->ndim - 1];
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_quantize_operand_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_quantize_operand_args, least_amax)));
  if (args.least_amax != 0 && !(args.least_amax >= 0x1p-100 && args.least_amax <= 0x1p100))
    return fm_fail(FM_INVALID_ARGUMENT, "least_amax: expected 0 or 2^-100 to 2^100, got %g",
                   args.least_amax);
  if (!fm_is_given(&args.out.scales))
    return fm_fail(FM_INVALID_ARGUMENT, "out.scales: expected a tensor, got none");
  if (args.out.layout != FM_LAYOUT_PLAIN)
    return fm_fail(FM_UNSUPPORTED, "out.layout: expected FM_LAYOUT_PLAIN, got version %" PRId64,
                   args.out.layout);

  fm_quantize_problem *p = problem;
  fm_dim matrices = FM_DIM("G", 0, FM_MAX_ROWS);
  fm_dim rows = FM_DIM("R", 0, FM_MAX_ROWS);
  fm_dim k = FM_DIM("K", 0, FM_MAX_ROWS);
  fm_dim *groups = args.x.ndim == 3 ? &matrices : NULL;
  FM_TRY(fm_check_grouped(
      checker, groups,
      (fm_tensor_rule){"x", &args.x, &p->x, FM_WIDE_FLOATS, FM_DENSE_ROWS, {&rows, &k}}));
  if (args.out.scales.dtype == FM_E4M3)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "out.scales: expected float or u8, since NVFP4 is only read");
  fm_operand_view out;
  const uint32_t formats = FM_GEMM_B_TYPES & ~FM_HALVES;
  FM_TRY(fm_check_operand(checker, &(fm_operand_rule){FM_OPERAND_OF(&args, out), &out, formats,
                                                      FM_OUTPUT, groups, &rows, &k}));
  fm_pad_leading(&p->x, 2);
  p->outer = 1;
  p->inner = groups ? groups->size : 1;
  p->rows = rows.size;
  p->width = k.size;
  p->may_use_workspace = true;
  describe_output(p, &out, &args.out.scales);
  fm_quantize_choose_scales(p, out.format, args.least_amax ? (float)args.least_amax : FM_LEAST_AMAX,
                            args.power_of_two);
  return FM_OK;
}

static const fm_operation quantize = {"fm_quantize_operand", check, fm_quantize_kernels};

fm_status fm_quantize_operand(const fm_quantize_operand_args *args, const fm_context *context) {
  fm_quantize_problem problem;
  return fm_dispatch_run(&quantize, args, context, &problem);
}

fm_status fm_quantize_operand_workspace(const fm_quantize_operand_args *args,
                                        const fm_context *context, size_t *bytes) {
  fm_quantize_problem problem;
  return fm_dispatch_workspace(&quantize, args, context, &problem, bytes);
}

fm_status fm_quantize_operand_kernel(const fm_quantize_operand_args *args,
                                     const fm_context *context, const char **name) {
  fm_quantize_problem problem;
  return fm_dispatch_kernel(&quantize, args, context, &problem, name);
}
