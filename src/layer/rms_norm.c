#include "layer/rms_norm.h"

#include "core/numbers.h"

#include <fulmen/rms_norm.h>

static fm_status check_residual(const fm_rms_norm_args *args, fm_checker *checker,
                                fm_vector_dims *dims, fm_rms_norm_problem *p) {
  FM_TRY(
      fm_check_both_or_neither("residual", &args->residual, "residual_out", &args->residual_out));
  const uint32_t same = FM_TYPE(args->x.dtype);
  const uint32_t flags = FM_OPTIONAL | FM_DENSE_ROWS;
  const fm_tensor_rule in = {"residual", &args->residual, &p->residual, same, flags, {0}};
  const fm_tensor_rule out = {"residual_out", &args->residual_out, &p->residual_out,
                              same,           flags | FM_OUTPUT,   {0}};
  FM_TRY(fm_check_vectors(checker, in, dims, &dims->width));
  return fm_check_vectors(checker, out, dims, &dims->width);
}

/* Makes one dimension of the leading ones, if every tensor's rows are evenly spaced. */
static void merge_rows(fm_rms_norm_problem *p, const fm_vector_dims *dims) {
  fm_view *const views[] = {&p->x, &p->residual, &p->residual_out, &p->out.values, &p->out.scales};
  const int fastest = p->inner[1] > 1 ? 2 : p->inner[0] > 1;
  for (size_t i = 0; i < FM_COUNT(views); i++)
    for (int64_t d = fastest, rows = 1; d >= 0; rows *= dims->leading[d--].size)
      if (dims->leading[d].size > 1 &&
          (views[i]->stride[d] % rows || views[i]->stride[d] / rows != views[i]->stride[fastest]))
        return;
  for (size_t i = 0; i < FM_COUNT(views); i++) {
    views[i]->stride[0] = views[i]->stride[fastest];
    views[i]->stride[1] = views[i]->stride[2] = 0;
  }
  p->inner[0] = p->inner[1] = 1;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_rms_norm_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_rms_norm_args, power_of_two)));
  fm_rms_norm_problem *p = problem;
  FM_TRY(fm_read_f32("epsilon", args.epsilon, true, 1e-6f, &p->epsilon));
  if (args.x.ndim > FM_VIEW_DIMS)
    return fm_fail(FM_UNSUPPORTED, "x: expected 1 to 4 dimensions, got %d", args.x.ndim);
  fm_vector_dims dims = {
      {FM_DIM("A", 0, FM_MAX_ROWS), FM_DIM("B", 0, FM_MAX_ROWS), FM_DIM("C", 0, FM_MAX_ROWS)},
      FM_DIM("D", 1, FM_LAYER_MAX_DIM),
      (int)fm_max(args.x.ndim, 1) - 1,
      0};
  const fm_tensor_rule x = {"x", &args.x, &p->x, FM_WIDE_FLOATS, FM_DENSE_ROWS, {0}};
  FM_TRY(fm_check_vectors(checker, x, &dims, &dims.width));
  const double rows =
      (double)dims.leading[0].size * (double)dims.leading[1].size * (double)dims.leading[2].size;
  if (rows > FM_MAX_ROWS)
    return fm_fail(FM_UNSUPPORTED, "x: expected at most 2^30 rows, got %.0f", rows);
  const fm_tensor_rule weight = {"weight",       &args.weight, &p->weight,
                                 FM_WIDE_FLOATS, FM_OPTIONAL,  {&dims.width}};
  FM_TRY(fm_check_tensors(checker, &weight, 1));
  FM_TRY(check_residual(&args, checker, &dims, p));
  const fm_output_args output = {&args.out, &args.scales, args.block_size, args.power_of_two};
  FM_TRY(fm_check_output(checker, output, args.x.dtype, &dims, &p->out));
  const fm_view *const outputs[] = {&p->out.values, &p->residual_out};
  for (size_t i = 0; i < FM_COUNT(outputs); i++) {
    fm_allow_in_place(checker, "x", &p->x, outputs[i]);
    fm_allow_in_place(checker, "residual", &p->residual, outputs[i]);
  }
  p->rows = (int32_t)rows;
  p->dim = (int32_t)dims.width.size;
  p->inner[0] = (int32_t)dims.leading[1].size;
  p->inner[1] = (int32_t)dims.leading[2].size;
  if (p->rows)
    merge_rows(p, &dims);
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_rms_norm_gpu) FM_CPU_KERNELS(fm_rms_norm) & fm_rms_norm_reference, NULL};
static const fm_operation rms_norm = {"fm_rms_norm", check, kernels};

fm_status fm_rms_norm(const fm_rms_norm_args *args, const fm_context *context) {
  fm_rms_norm_problem problem;
  return fm_dispatch_run(&rms_norm, args, context, &problem);
}

fm_status fm_rms_norm_workspace(const fm_rms_norm_args *args, const fm_context *context,
                                size_t *bytes) {
  fm_rms_norm_problem problem;
  return fm_dispatch_workspace(&rms_norm, args, context, &problem, bytes);
}

fm_status fm_rms_norm_kernel(const fm_rms_norm_args *args, const fm_context *context,
                             const char **name) {
  fm_rms_norm_problem problem;
  return fm_dispatch_kernel(&rms_norm, args, context, &problem, name);
}
