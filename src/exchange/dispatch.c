#include "core/numbers.h"
#include "exchange/checks.h"
#include "moe/swiglu.h"

static fm_status check_choices(fm_checker *checker, const fm_moe_dispatch_args *args, fm_dim *t,
                               fm_dispatch_problem *p) {
  fm_exchange *e = &p->exchange;
  fm_dim k = FM_DIM("k", 1, e->group->args.max_choices);
  fm_dim r = fm_group_dim("R", e->round.mail.ranks);
  fm_dim g = fm_group_dim("G", e->round.mail.local_experts);
  fm_dim c = {.name = "C", .size = e->capacity, .source = "capacity"};
  const uint32_t i32 = FM_TYPE(FM_I32);
  const uint32_t f32 = FM_TYPE(FM_F32);
  const bool weighs = fm_is_given(&args->weights);
  const uint32_t received = fm_output_of(e, FM_PHASE_RECEIVE);
  const uint32_t counted = fm_output_of(e, FM_PHASE_COUNT | FM_PHASE_RECEIVE);
  const uint32_t with_input = fm_is_given(&args->out_weights) ? 0 : FM_OPTIONAL;
  const uint32_t with_output = received | (weighs ? 0 : FM_OPTIONAL);
  const fm_tensor_rule rules[] = {
      {"ids", &args->ids, &p->ids, FM_INDICES, 0, {t, &k}},
      {"weights", &args->weights, &p->weights, FM_WIDE_FLOATS, with_input, {t, &k}},
      {"scatter", &args->scatter, &p->scatter, FM_INDICES, FM_OPTIONAL, {t, &k}},
      {"rows", &args->rows, &p->rows, i32, received, {&r, &c, &k}},
      {"out_weights", &args->out_weights, &p->out_weights, f32, with_output, {&r, &c, &k}},
      {"group_counts", &args->group_counts, &p->group_counts, i32, counted, {&g}},
      {"group_ends", &args->group_ends, &p->group_ends, i32, FM_OUTPUT | FM_OPTIONAL, {&g}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  e->tokens = (int32_t)t->size;
  e->choices = (int32_t)k.size;
  const int64_t table = c.size * k.size;
  if (table > FM_MAX_ROWS / 2)
    return fm_fail(FM_UNSUPPORTED, "capacity: expected C * k of at most 2^29, got %" PRId64, table);
  p->weights_at = weighs ? (int32_t)table : 0;
  p->scatter_at = fm_is_given(&args->scatter) ? p->weights_at + (int32_t)table : 0;
  return FM_OK;
}

/* Checks out or out_scales, and views it as [G, M, last] in both modes. */
static fm_status check_output(fm_checker *checker, fm_tensor_rule rule,
                              const fm_dispatch_problem *p) {
  fm_dim g = fm_group_dim("G", p->exchange.round.mail.local_experts);
  if (p->low_latency) {
    memmove(rule.dims + 1, rule.dims, 2 * sizeof(fm_dim *));
    rule.dims[0] = &g;
  }
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  if (!p->low_latency) {
    memmove(rule.view->stride + 1, rule.view->stride, 2 * sizeof *rule.view->stride);
    rule.view->stride[0] = 0;
  }
  return FM_OK;
}

static fm_status check_rows(fm_checker *checker, const fm_moe_dispatch_args *args, fm_dim *t,
                            fm_payload payload, fm_dispatch_problem *p) {
  fm_exchange *e = &p->exchange;
  if (p->quantizes && fm_is_given(&args->x_scales))
    return fm_fail(FM_INVALID_ARGUMENT, "x_scales: expected none, as x is being quantized");
  fm_dim d = FM_DIM("D", 1, FM_MAX_ROWS);
  fm_dim s = FM_DIM("S", 1, FM_MAX_ROWS);
  const uint32_t x_types = p->quantizes ? FM_HALVES : FM_ANY_TYPE;
  const uint32_t with_input = fm_is_given(&args->out_scales) && !p->quantizes ? 0 : FM_OPTIONAL;
  const fm_tensor_rule inputs[] = {
      {"x", &args->x, &p->x, x_types, FM_DENSE_ROWS, {t, &d}},
      {"x_scales", &args->x_scales, &p->x_scales, FM_SCALE_TYPES, with_input, {t, &s}},
  };
  FM_TRY(fm_check_tensors(checker, inputs, FM_COUNT(inputs)));
  s = p->quantizes ? fm_activation_blocks(&d) : s;

  fm_dim m = FM_DIM("M", 0, FM_MAX_ROWS / (p->low_latency ? e->round.mail.local_experts : 1));
  const uint32_t output = fm_output_of(e, FM_PHASE_RECEIVE);
  const uint32_t with_output = output | (payload.scales ? 0 : FM_OPTIONAL);
  const fm_tensor_rule outputs[] = {
      {"out", &args->out, &p->out, FM_TYPE(payload.values), output | FM_DENSE_ROWS, {&m, &d}},
      {"out_scales",
       &args->out_scales,
       &p->out_scales,
       FM_TYPE(payload.scales),
       with_output,
       {&m, &s}},
  };
  FM_TRY(check_output(checker, outputs[0], p));
  FM_TRY(check_output(checker, outputs[1], p));
  e->width = (int32_t)d.size;
  e->scales = (int32_t)s.size;
  p->out_rows = (int32_t)m.size;
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_moe_dispatch_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_moe_dispatch_args, power_of_two)));
  fm_dispatch_problem *p = problem;
  fm_exchange *e = &p->exchange;
  FM_TRY(fm_begin_exchange(args.group, args.phases, FM_PHASE_COUNT, args.capacity, e));
  FM_TRY(fm_check_has_experts(args.group));
  FM_TRY(fm_check_count("alignment", args.alignment, 0, FM_MAX_ROWS));
  e->kind = FM_EXCHANGE_DISPATCH;
  p->alignment = (int32_t)fm_max(args.alignment, 1);
  p->low_latency = args.out.ndim == 3;
  p->quantizes = args.quantize != 0;
  p->power_of_two = args.power_of_two != 0;
  if (p->low_latency && (p->alignment > 1 || fm_is_given(&args.group_ends)))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected none, as out is [G, M, D]",
                   p->alignment > 1 ? "alignment" : "group_ends");
  fm_payload payload = {.values = p->quantizes ? FM_E4M3 : args.x.dtype,
                        .scales = p->quantizes ? FM_F32 : args.x_scales.dtype,
                        .slots = e->capacity,
                        .most_packed = e->capacity};
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  FM_TRY(check_rows(checker, &args, &t, payload, p));
  FM_TRY(check_choices(checker, &args, &t, p));
  FM_TRY(fm_check_ticket(checker, &args.ticket, FM_OUTPUT, &p->ticket));
  payload.table_words = fm_max(p->weights_at, p->scatter_at) + (int64_t)e->capacity * e->choices;
  payload.options = (p->weights_at != 0) + 2 * (p->scatter_at != 0);
  return fm_end_exchange(checker, payload, e);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_moe_dispatch_gpu)      //
        FM_CPU_KERNELS(fm_moe_dispatch) //
        & fm_moe_dispatch_reference,
    NULL,
};
static const fm_operation operation = {"fm_moe_dispatch", check, kernels};

fm_status fm_moe_dispatch(const fm_moe_dispatch_args *args, const fm_context *context) {
  fm_dispatch_problem problem;
  return fm_run_exchange(&operation, args, context, &problem);
}

fm_status fm_moe_dispatch_workspace(const fm_moe_dispatch_args *args, const fm_context *context,
                                    size_t *bytes) {
  fm_dispatch_problem problem;
  return fm_dispatch_workspace(&operation, args, context, &problem, bytes);
}

fm_status fm_moe_dispatch_kernel(const fm_moe_dispatch_args *args, const fm_context *context,
                                 const char **name) {
  fm_dispatch_problem problem;
  return fm_dispatch_kernel(&operation, args, context, &problem, name);
}
