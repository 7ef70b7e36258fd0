#include "exchange/checks.h"

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_all_to_all_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_all_to_all_args, out_counts)));
  fm_all_to_all_problem *p = problem;
  fm_exchange *e = &p->exchange;
  FM_TRY(fm_begin_exchange(args.group, args.phases, 0, args.capacity, e));
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim m = FM_DIM("M", 0, FM_MAX_ROWS);
  fm_dim d = FM_DIM("D", 1, FM_MAX_ROWS);
  fm_dim s = FM_DIM("S", 1, FM_MAX_ROWS);
  fm_dim r = fm_group_dim("R", e->round.mail.ranks);
  fm_dim n = FM_DIM("n", 1, e->round.mail.local_experts);
  const uint32_t i32 = FM_TYPE(FM_I32);
  const uint32_t output = fm_output_of(e, FM_PHASE_RECEIVE);
  const uint32_t with_input = fm_is_given(&args.out_scales) ? 0 : FM_OPTIONAL;
  const uint32_t with_output = output | (fm_is_given(&args.x_scales) ? 0 : FM_OPTIONAL);
  const fm_tensor_rule rules[] = {
      {"x", &args.x, &p->x, FM_ANY_TYPE, FM_DENSE_ROWS, {&t, &d}},
      {"x_scales", &args.x_scales, &p->x_scales, FM_SCALE_TYPES, with_input, {&t, &s}},
      {"counts", &args.counts, &p->counts, FM_INDICES, 0, {&r, &n}},
      {"out", &args.out, &p->out, FM_TYPE(args.x.dtype), output | FM_DENSE_ROWS, {&m, &d}},
      {"out_scales",
       &args.out_scales,
       &p->out_scales,
       FM_TYPE(args.x_scales.dtype),
       with_output,
       {&m, &s}},
      {"out_counts", &args.out_counts, &p->out_counts, i32, output, {&r, &n}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  e->kind = FM_EXCHANGE_ALL_TO_ALL;
  e->tokens = (int32_t)t.size;
  e->choices = (int32_t)n.size;
  e->width = (int32_t)d.size;
  e->scales = (int32_t)s.size;
  p->out_rows = (int32_t)m.size;
  const fm_payload payload = {.values = args.x.dtype,
                              .scales = args.x_scales.dtype,
                              .table_words = n.size,
                              .slots = e->capacity,
                              .most_packed = e->capacity};
  return fm_end_exchange(checker, payload, e);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_all_to_all_gpu)      //
        FM_CPU_KERNELS(fm_all_to_all) //
        & fm_all_to_all_reference,
    NULL,
};
static const fm_operation operation = {"fm_all_to_all", check, kernels};

fm_status fm_all_to_all(const fm_all_to_all_args *args, const fm_context *context) {
  fm_all_to_all_problem problem;
  return fm_run_exchange(&operation, args, context, &problem);
}

fm_status fm_all_to_all_workspace(const fm_all_to_all_args *args, const fm_context *context,
                                  size_t *bytes) {
  fm_all_to_all_problem problem;
  return fm_dispatch_workspace(&operation, args, context, &problem, bytes);
}

fm_status fm_all_to_all_kernel(const fm_all_to_all_args *args, const fm_context *context,
                               const char **name) {
  fm_all_to_all_problem problem;
  return fm_dispatch_kernel(&operation, args, context, &problem, name);
}
