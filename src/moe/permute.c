#include "moe/permute.h"

#include "core/numbers.h"

#include <fulmen/moe.h>

/* `needed` is the most rows that the ids can ask for. */
static fm_status check_copy(fm_checker *checker, const fm_moe_permute_args *args, fm_dim *t,
                            int64_t needed, fm_permute_problem *p) {
  p->quantizes = FM_TYPE(args->x.dtype) & FM_HALVES && args->out.dtype == FM_E4M3;
  if (p->quantizes && fm_is_given(&args->x_scales))
    return fm_fail(FM_INVALID_ARGUMENT, "x_scales: expected none, as x is being quantized");
  const bool has_scales = fm_is_given(&args->x_scales) || fm_is_given(&args->out_scales);
  const bool has_rows = has_scales || fm_is_given(&args->x) || fm_is_given(&args->out);
  const uint32_t with_rows = FM_DENSE_ROWS | (has_rows ? 0 : FM_OPTIONAL);
  const uint32_t out_types =
      FM_TYPE(args->x.dtype) | (FM_TYPE(args->x.dtype) & FM_HALVES ? FM_TYPE(FM_E4M3) : 0);
  fm_dim m = FM_DIM("M", needed, FM_MAX_ROWS);
  fm_dim d = FM_DIM("D", 1, FM_MAX_ROWS);
  const fm_tensor_rule values[] = {
      {"x", &args->x, &p->x, ~(FM_TYPE(FM_DTYPE_NONE) | FM_TYPE(FM_I32)), with_rows, {t, &d}},
      {"out", &args->out, &p->out, out_types, with_rows | FM_OUTPUT, {&m, &d}},
  };
  FM_TRY(fm_check_tensors(checker, values, FM_COUNT(values)));
  p->width = (int32_t)d.size;

  fm_dim s = p->quantizes ? fm_activation_blocks(&d) : FM_DIM("S", 1, FM_MAX_ROWS);
  const uint32_t given_types = FM_TYPE(FM_F32) | FM_TYPE(FM_U8);
  const uint32_t scale_type = FM_TYPE(p->quantizes ? FM_F32 : args->x_scales.dtype);
  const uint32_t with_input = has_scales && !p->quantizes ? 0 : FM_OPTIONAL;
  const uint32_t with_output = has_scales || p->quantizes ? 0 : FM_OPTIONAL;
  const fm_tensor_rule scales[] = {
      {"x_scales", &args->x_scales, &p->x_scales, given_types, with_input, {t, &s}},
      {"out_scales",
       &args->out_scales,
       &p->out_scales,
       scale_type,
       with_output | FM_OUTPUT,
       {&m, &s}},
  };
  FM_TRY(fm_check_tensors(checker, scales, FM_COUNT(scales)));
  p->scales = (int32_t)s.size;
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_moe_permute_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_moe_permute_args, power_of_two)));
  FM_TRY(fm_check_count("first_expert", args.first_expert, 0, FM_MAX_ROWS));
  FM_TRY(fm_check_count("alignment", args.alignment, 0, FM_MAX_ROWS));
  fm_permute_problem *p = problem;
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim k = FM_DIM("k", 0, FM_MAX_ROWS);
  fm_dim g = FM_DIM("G", 1, FM_PERMUTE_MAX_GROUPS);
  const uint32_t i32 = FM_TYPE(FM_I32);
  const fm_tensor_rule rules[] = {
      {"ids", &args.ids, &p->ids, FM_INDICES, 0, {&t, &k}},
      {"rows", &args.rows, &p->rows, i32, FM_OUTPUT, {&t, &k}},
      {"group_ends", &args.group_ends, &p->group_ends, i32, FM_OUTPUT, {&g}},
      {"group_counts", &args.group_counts, &p->group_counts, i32, FM_OUTPUT | FM_OPTIONAL, {&g}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->tokens = (int32_t)t.size;
  p->choices = (int32_t)k.size;
  p->groups = (int32_t)g.size;
  p->first_expert = (int32_t)args.first_expert;
  p->alignment = (int32_t)fm_max(args.alignment, 1);
  p->power_of_two = args.power_of_two != 0;
  const int64_t needed = t.size * k.size + g.size * (p->alignment - 1);
  if (needed > FM_MAX_ROWS)
    return fm_fail(FM_UNSUPPORTED, "%s: expected at most 2^30 rows in all, got %" PRId64,
                   p->alignment > 1 ? "ids, alignment" : "ids", needed);
  return check_copy(checker, &args, &t, needed, p);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_moe_permute_gpu)      //
        FM_CPU_KERNELS(fm_moe_permute) //
        & fm_moe_permute_reference,
    NULL,
};
static const fm_operation permute = {"fm_moe_permute", check, kernels};

fm_status fm_moe_permute(const fm_moe_permute_args *args, const fm_context *context) {
  fm_permute_problem problem;
  return fm_dispatch_run(&permute, args, context, &problem);
}

fm_status fm_moe_permute_workspace(const fm_moe_permute_args *args, const fm_context *context,
                                   size_t *bytes) {
  fm_permute_problem problem;
  return fm_dispatch_workspace(&permute, args, context, &problem, bytes);
}

fm_status fm_moe_permute_kernel(const fm_moe_permute_args *args, const fm_context *context,
                                const char **name) {
  fm_permute_problem problem;
  return fm_dispatch_kernel(&permute, args, context, &problem, name);
}
