#include "quant/quantize.h"

#include "quant/blocks.h"
#include "quant/rows.h"

#include <fulmen/quant.h>
#include <inttypes.h>

static fm_status check_scales(const fm_quantize_args *args, fm_checker *checker,
                              fm_quantize_problem *p) {
  static const char *const names[] = {"A", "B", "C"};
  const int leading = args->x.ndim - 1;
  fm_dim dims[FM_VIEW_DIMS];
  fm_tensor_rule rule = {"scales", &args->scales, &p->scales, FM_TYPE(FM_F32), FM_OUTPUT, {0}};
  for (int d = 0; d < leading; d++) {
    dims[d] = (fm_dim){.name = names[d], .size = args->x.shape[d], .source = "x"};
    rule.dims[d] = &dims[d];
  }
  dims[leading] =
      (fm_dim){.name = "blocks", .size = p->blocks_across, .source = "D and block_size"};
  if (args->block_size)
    rule.dims[leading] = &dims[leading];
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  fm_pad_leading(&p->scales, leading);
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_quantize_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_quantize_args, power_of_two)));
  if (args.block_size < 0)
    return fm_fail(FM_INVALID_ARGUMENT, "block_size: expected 0 or more, got %" PRId64,
                   args.block_size);

  fm_quantize_problem *p = problem;
  const fm_tensor_rule pair[] = {
      {"x", &args.x, &p->x, FM_WIDE_FLOATS, FM_DENSE_ROWS, {0}},
      {"out", &args.out, &p->out, FM_TYPE(FM_E4M3), FM_OUTPUT | FM_DENSE_ROWS, {0}},
  };
  fm_rows rows;
  FM_TRY(fm_check_rows(checker, pair, 1, 1, &rows));
  p->outer = rows.leading[0];
  p->inner = rows.leading[1];
  p->rows = p->blocks_down = rows.leading[2];
  p->width = rows.width;
  p->block_rows = 1;
  p->block_k = args.block_size ? fm_min(args.block_size, p->width) : p->width;
  p->blocks_across = fm_ceil_div(p->width, p->block_k);
  p->may_use_workspace = false;
  FM_TRY(check_scales(&args, checker, p));
  fm_quantize_choose_scales(p, FM_FORMAT_E4M3, FM_LEAST_AMAX, args.power_of_two);
  return FM_OK;
}

static const fm_operation quantize = {"fm_quantize", check, fm_quantize_kernels};

fm_status fm_quantize(const fm_quantize_args *args, const fm_context *context) {
  fm_quantize_problem problem;
  return fm_dispatch_run(&quantize, args, context, &problem);
}

fm_status fm_quantize_workspace(const fm_quantize_args *args, const fm_context *context,
                                size_t *bytes) {
  fm_quantize_problem problem;
  return fm_dispatch_workspace(&quantize, args, context, &problem, bytes);
}

fm_status fm_quantize_kernel(const fm_quantize_args *args, const fm_context *context,
                             const char **name) {
  fm_quantize_problem problem;
  return fm_dispatch_kernel(&quantize, args, context, &problem, name);
}
