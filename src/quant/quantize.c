#include "quant/quantize.h"

#include <fulmen/quant.h>
#include <inttypes.h>

/* Puts unit dimensions before the `leading` ones, so that there are three. */
static void pad_leading(fm_view *view, int leading) {
  const int missing = 3 - leading;
  for (int d = 3; d >= 0; d--)
    view->stride[d] = d >= missing ? view->stride[d - missing] : 0;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_quantize_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_quantize_args, power_of_two)));
  if (args.block_size < 0)
    return fm_fail(FM_INVALID_ARGUMENT, "block_size: expected 0 or more, got %" PRId64,
                   args.block_size);
  if (args.x.ndim > FM_VIEW_DIMS)
    return fm_fail(FM_UNSUPPORTED, "x: expected 1 to 4 dimensions, got %d", args.x.ndim);

  fm_quantize_problem *p = problem;
  const int leading = (int)fm_max(args.x.ndim - 1, 0);
  const int64_t most = (int64_t)1 << 40;
  fm_dim outer[3] = {FM_DIM("A", 0, most), FM_DIM("B", 0, most), FM_DIM("C", 0, most)};
  fm_dim width = FM_DIM("D", 1, FM_MAX_ROWS);
  fm_tensor_rule x = {"x", &args.x, &p->x, FM_WIDE_FLOATS, FM_DENSE_ROWS, {0}};
  fm_tensor_rule out = {"out", &args.out, &p->out, FM_TYPE(FM_E4M3), FM_OUTPUT | FM_DENSE_ROWS,
                        {0}};
  fm_tensor_rule scales = {"scales", &args.scales, &p->scales, FM_TYPE(FM_F32), FM_OUTPUT, {0}};
  for (int d = 0; d < leading; d++)
    x.dims[d] = out.dims[d] = scales.dims[d] = &outer[d];
  x.dims[leading] = out.dims[leading] = &width;

  FM_TRY(fm_check_tensors(checker, &x, 1));
  FM_TRY(fm_check_tensors(checker, &out, 1));
  p->width = width.size;
  p->block_size = args.block_size ? fm_min(args.block_size, p->width) : p->width;
  p->blocks = fm_ceil_div(p->width, p->block_size);
  p->power_of_two = args.power_of_two != 0;
  fm_dim blocks = {.name = "blocks", .size = p->blocks, .source = "D and block_size"};
  if (args.block_size)
    scales.dims[leading] = &blocks;
  FM_TRY(fm_check_tensors(checker, &scales, 1));

  pad_leading(&p->x, leading);
  pad_leading(&p->out, leading);
  pad_leading(&p->scales, leading);
  uint64_t rows = 1; /* unsigned: the other sizes of an empty tensor may overflow */
  for (int d = 0; d < 3; d++) {
    p->leading[d] = d + leading >= 3 ? outer[d + leading - 3].size : 1;
    rows *= (uint64_t)p->leading[d];
  }
  p->rows = (int64_t)rows;
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_quantize_gpu)      //
        FM_CPU_KERNELS(fm_quantize) //
        & fm_quantize_reference,
    NULL,
};
static const fm_operation quantize = {"fm_quantize", check, kernels};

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
