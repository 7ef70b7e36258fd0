#include "moe/swiglu.h"

#include "core/numbers.h"
#include "quant/operand.h"

static fm_status check_gating(const fm_swiglu_args *args, fm_gating *gating) {
  const double limit = args->limit == INFINITY ? 0 : args->limit;
  FM_TRY(fm_read_f32("limit", limit, true, INFINITY, &gating->limit));
  FM_TRY(fm_read_f32("alpha", args->alpha, true, 1, &gating->alpha));
  FM_TRY(fm_read_f32("up_offset", args->up_offset, false, 0, &gating->up_offset));
  gating->exponent = (float)fmax(gating->alpha * -1.4426950408889634, -FLT_MAX);
  return FM_OK;
}

static fm_status check_counts(fm_checker *checker, const fm_swiglu_args *args, fm_dim *g,
                              fm_swiglu_problem *p) {
  if (g && fm_is_given(&args->group_ends))
    return fm_fail(FM_INVALID_ARGUMENT, "group_ends: expected none %s",
                   fm_is_given(&args->group_counts) ? "with group_counts" : "if x has G");
  fm_dim ends = FM_DIM("any", 1, FM_MAX_ROWS);
  const fm_tensor_rule rule = {g ? "group_counts" : "group_ends",
                               g ? &args->group_counts : &args->group_ends,
                               &p->counts,
                               FM_INDICES,
                               FM_OPTIONAL,
                               {g ? g : &ends}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  p->ends = (int32_t)ends.size;
  return FM_OK;
}

fm_status fm_check_swiglu(const fm_swiglu_args *given, fm_checker *checker, fm_swiglu_problem *p) {
  fm_swiglu_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_swiglu_args, power_of_two)));
  FM_TRY(check_gating(&args, &p->gating));
  fm_dim groups = FM_DIM("G", 0, FM_MAX_ROWS);
  fm_dim *g = args.x.ndim == 3 || fm_is_given(&args.group_counts) ? &groups : NULL;
  fm_dim m = FM_DIM("M", 0, FM_MAX_ROWS);
  fm_dim both = FM_DIM("2 I", 2, FM_MAX_ROWS);
  const fm_tensor_rule x = {"x", &args.x, &p->x, FM_WIDE_FLOATS, FM_DENSE_ROWS, {&m, &both}};
  FM_TRY(fm_check_grouped(checker, g, x));
  if (both.size % 2)
    return fm_fail(FM_INVALID_ARGUMENT, "x: expected rows of even length, got %" PRId64, both.size);
  FM_TRY(fm_check_group_total(&groups, &m));

  fm_dim width = {.name = "I", .size = both.size / 2, .source = "x"};
  fm_dim blocks = fm_activation_blocks(&width);
  const bool quantizes = args.out.dtype == FM_E4M3;
  const fm_tensor_rule out = {
      "out",       &args.out, &p->out, FM_WIDE_FLOATS | FM_TYPE(FM_E4M3), FM_OUTPUT | FM_DENSE_ROWS,
      {&m, &width}};
  const fm_tensor_rule scales = {"scales",
                                 &args.scales,
                                 &p->scales,
                                 FM_TYPE(FM_F32),
                                 FM_OUTPUT | (quantizes ? 0 : FM_OPTIONAL),
                                 {&m, &blocks}};
  FM_TRY(fm_check_grouped(checker, g, out));
  if (!quantizes && fm_is_given(&args.scales))
    return fm_fail(FM_INVALID_ARGUMENT, "scales: expected none, as out is not e4m3");
  FM_TRY(fm_check_grouped(checker, g, scales));
  p->groups = g ? (int32_t)groups.size : 1;
  p->rows = (int32_t)m.size;
  p->width = (int32_t)width.size;
  p->interleaved = args.interleaved != 0;
  p->power_of_two = args.power_of_two != 0;
  return check_counts(checker, &args, g, p);
}

static fm_status check(const void *args, fm_checker *checker, void *problem) {
  return fm_check_swiglu(args, checker, problem);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_swiglu_gpu)      //
        FM_CPU_KERNELS(fm_swiglu) //
        & fm_swiglu_reference,
    NULL,
};
static const fm_operation swiglu = {"fm_swiglu", check, kernels};

fm_status fm_swiglu(const fm_swiglu_args *args, const fm_context *context) {
  fm_swiglu_problem problem;
  return fm_dispatch_run(&swiglu, args, context, &problem);
}

fm_status fm_swiglu_workspace(const fm_swiglu_args *args, const fm_context *context,
                              size_t *bytes) {
  fm_swiglu_problem problem;
  return fm_dispatch_workspace(&swiglu, args, context, &problem, bytes);
}

fm_status fm_swiglu_kernel(const fm_swiglu_args *args, const fm_context *context,
                           const char **name) {
  fm_swiglu_problem problem;
  return fm_dispatch_kernel(&swiglu, args, context, &problem, name);
}
