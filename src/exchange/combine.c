#include "exchange/checks.h"

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_moe_combine_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_moe_combine_args, prereduce)));
  fm_combine_problem *p = problem;
  fm_exchange *e = &p->exchange;
  FM_TRY(fm_begin_exchange(args.group, args.phases, 0, 0, e));
  FM_TRY(fm_check_has_experts(args.group));
  p->prereduces = args.prereduce != 0;
  if (fm_is_given(p->prereduces ? &args.weights : &args.row_weights))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected none %s prereduce",
                   p->prereduces ? "weights" : "row_weights", p->prereduces ? "with" : "without");
  fm_dim m = FM_DIM("M", 0, FM_MAX_ROWS);
  fm_dim d = FM_DIM("D", 1, FM_MAX_ROWS);
  fm_dim r = fm_group_dim("R", e->round.mail.ranks);
  fm_dim c = FM_DIM("C", 1, e->capacity);
  fm_dim k = FM_DIM("k", 1, e->group->args.max_choices);
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  const uint32_t output = fm_output_of(e, FM_PHASE_RECEIVE);
  const fm_tensor_rule rules[] = {
      {"x", &args.x, &p->x, FM_WIDE_FLOATS, FM_DENSE_ROWS | FM_SPLIT_ROWS, {&m, &d}},
      {"rows", &args.rows, &p->rows, FM_INDICES, 0, {&r, &c, &k}},
      {"row_weights",
       &args.row_weights,
       &p->row_weights,
       FM_WIDE_FLOATS,
       FM_OPTIONAL,
       {&r, &c, &k}},
      {"ids", &args.ids, &p->ids, FM_INDICES, 0, {&t, &k}},
      {"weights", &args.weights, &p->weights, FM_WIDE_FLOATS, FM_OPTIONAL, {&t, &k}},
      {"addend", &args.addend, &p->addend, FM_WIDE_FLOATS, FM_DENSE_ROWS | FM_OPTIONAL, {&t, &d}},
      {"out", &args.out, &p->out, FM_WIDE_FLOATS, FM_DENSE_ROWS | output, {&t, &d}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  FM_TRY(fm_check_ticket(checker, &args.ticket, 0, &p->ticket));
  e->kind = FM_EXCHANGE_COMBINE;
  e->tokens = (int32_t)t.size;
  e->capacity = (int32_t)c.size;
  e->choices = (int32_t)k.size;
  e->width = (int32_t)d.size;
  p->x_rows = (int32_t)m.size;
  const int64_t each = p->prereduces ? 1 : fm_min(k.size, e->round.mail.local_experts);
  const fm_payload payload = {.values = args.x.dtype,
                              .slots = c.size * k.size,
                              .most_packed = c.size * each,
                              .options = p->prereduces + 2 * fm_is_given(&args.ticket)};
  return fm_end_exchange(checker, payload, e);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_moe_combine_gpu)      //
        FM_CPU_KERNELS(fm_moe_combine) //
        & fm_moe_combine_reference,
    NULL,
};
static const fm_operation operation = {"fm_moe_combine", check, kernels};

fm_status fm_moe_combine(const fm_moe_combine_args *args, const fm_context *context) {
  fm_combine_problem problem;
  return fm_run_exchange(&operation, args, context, &problem);
}

fm_status fm_moe_combine_workspace(const fm_moe_combine_args *args, const fm_context *context,
                                   size_t *bytes) {
  fm_combine_problem problem;
  return fm_dispatch_workspace(&operation, args, context, &problem, bytes);
}

fm_status fm_moe_combine_kernel(const fm_moe_combine_args *args, const fm_context *context,
                                const char **name) {
  fm_combine_problem problem;
  return fm_dispatch_kernel(&operation, args, context, &problem, name);
}
