/* The layer calls its steps through their public functions. Their queries come first: once those
 * pass, only the first step can refuse, and so a refused call has taken no part in a round. */
#include "core/numbers.h"
#include "exchange/checks.h"
#include "moe/experts.h"

static const char operation[] = "fm_moe_parallel_layer";

typedef struct plan {
  fm_exec exec;
  fm_checker checker;
  fm_moe_parallel_layer_args args;
  fm_exchange exchange;
  fm_layer_problem layer;
  fm_moe_dispatch_args dispatch;
  fm_experts experts;
  fm_moe_combine_args combine;
  fm_context products, others; /* only the first have a workspace */
  size_t workspace_bytes;
} plan;

static fm_tensor take_choices(const plan *call, fm_arena *arena, fm_dtype dtype) {
  const int64_t ranks = call->exchange.round.mail.ranks;
  const int64_t capacity = call->exchange.capacity;
  const int64_t k = call->layer.choices;
  return (fm_tensor){.data = fm_take_table(arena, dtype, 1, ranks * capacity * k).data,
                     .dtype = dtype,
                     .ndim = 3,
                     .shape = {ranks, capacity, k}};
}

static void connect_steps(plan *call, fm_arena *arena) {
  const fm_layer_problem *p = &call->layer;
  const fm_moe_layer_args *layer = &p->args;
  const bool prereduce = call->args.prereduce != 0;
  const fm_tensor none = {0};
  const fm_tensor rows = take_choices(call, arena, FM_I32);
  const fm_tensor row_weights = prereduce ? take_choices(call, arena, FM_F32) : none;
  fm_tensor counts = fm_take_table(arena, FM_I32, p->groups, 1);
  counts.ndim = 1;
  call->experts =
      fm_plan_experts(p, call->args.max_rows, call->exchange.capacity * p->choices, arena);
  call->dispatch = (fm_moe_dispatch_args){.struct_size = sizeof call->dispatch,
                                          .group = call->args.group,
                                          .capacity = call->args.capacity,
                                          .x = layer->x,
                                          .x_scales = layer->x_scales,
                                          .ids = layer->ids,
                                          .weights = prereduce ? layer->weights : none,
                                          .out = call->experts.tokens.values,
                                          .out_scales = call->experts.tokens.scales,
                                          .out_weights = row_weights,
                                          .rows = rows,
                                          .group_counts = counts,
                                          .group_ends = call->experts.ends,
                                          .quantize = layer->x.dtype != p->activations,
                                          .power_of_two = layer->power_of_two};
  call->combine = (fm_moe_combine_args){.struct_size = sizeof call->combine,
                                        .group = call->args.group,
                                        .x = call->experts.results,
                                        .rows = rows,
                                        .row_weights = row_weights,
                                        .ids = layer->ids,
                                        .weights = prereduce ? none : layer->weights,
                                        .addend = layer->addend,
                                        .out = layer->out,
                                        .prereduce = prereduce};
}

static fm_status check(const fm_moe_parallel_layer_args *given, plan *call) {
  fm_moe_parallel_layer_args *args = &call->args;
  FM_TRY(fm_read_struct("args", given, args, sizeof *args,
                        FM_SIZE_THROUGH(fm_moe_parallel_layer_args, prereduce)));
  fm_exchange *e = &call->exchange;
  FM_TRY(fm_begin_exchange(args->group, args->phases, FM_PHASE_EXPERTS, args->capacity, e));
  if (e->phases == (FM_PHASE_SEND | FM_PHASE_RECEIVE))
    return fm_fail(FM_INVALID_ARGUMENT, "phases: expected FM_PHASE_EXPERTS between these two");
  FM_TRY(fm_check_has_experts(args->group));
  FM_TRY(fm_check_count("max_rows", args->max_rows, 0, FM_MAX_ROWS));
  const fm_layer_problem *p = &call->layer;
  FM_TRY(fm_blame(fm_check_layer(args->layer, &call->checker, &call->layer), "layer"));
  if (p->groups != e->round.mail.local_experts)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "layer: gate_up: expected this rank's %d experts, got %" PRId64,
                   e->round.mail.local_experts, p->groups);
  if (p->args.first_expert)
    return fm_fail(FM_INVALID_ARGUMENT, "layer: first_expert: expected 0, got %" PRId64,
                   p->args.first_expert);
  FM_TRY(fm_check_count("layer: ids: k", p->choices, 1, args->group->args.max_choices));
  if (!args->max_rows)
    args->max_rows = (int64_t)e->round.mail.ranks * e->capacity * fm_min(p->choices, p->groups);
  return FM_OK;
}

static fm_status make_plan(const fm_moe_parallel_layer_args *args, const fm_context *context,
                           bool needs_data, plan *call) {
  FM_TRY(fm_exec_from(context, &call->exec));
  call->checker = (fm_checker){.needs_data = needs_data};
  FM_TRY(check(args, call));
  call->exec.context.struct_size = sizeof(fm_context);
  call->products = call->exec.context;
  call->others = fm_without_sm90(call->products);

  fm_arena counting = {0};
  connect_steps(call, &counting);
  size_t unused = 0;
  FM_TRY(fm_moe_dispatch_workspace(&call->dispatch, &call->others, &unused));
  FM_TRY(fm_moe_combine_workspace(&call->combine, &call->others, &unused));
  FM_TRY(
      fm_experts_workspace(&call->experts, &call->exec.context, &call->products.workspace_bytes));
  fm_arena_take(&counting, (int64_t)call->products.workspace_bytes, 1);
  call->workspace_bytes = fm_arena_bytes(&counting);
  return FM_OK;
}

/* A group that has failed goes on with no rows, so that the peers learn of it and out is NaN. */
static fm_status unless_group_failed(fm_status status) {
  return status == FM_TIMEOUT || status == FM_OVERFLOW || status == FM_MISMATCH ? FM_OK : status;
}

static fm_status run(const fm_moe_parallel_layer_args *args, const fm_context *context) {
  plan call;
  FM_TRY(make_plan(args, context, true, &call));
  FM_TRY(fm_check_memory(&call.checker, &call.exec, call.workspace_bytes));
  fm_arena arena = fm_arena_of(&call.exec);
  connect_steps(&call, &arena);
  call.products.workspace = fm_arena_take(&arena, (int64_t)call.products.workspace_bytes, 1);
  const int32_t phases = call.exchange.phases;
  const bool experts = phases & FM_PHASE_EXPERTS;
  call.dispatch.phases = (phases & FM_PHASE_SEND) | (experts ? FM_PHASE_RECEIVE : 0);
  call.combine.phases = (experts ? FM_PHASE_SEND : 0) | (phases & FM_PHASE_RECEIVE);
  if (call.dispatch.phases)
    FM_TRY(unless_group_failed(fm_moe_dispatch(&call.dispatch, &call.others)));
  if (experts)
    FM_TRY(fm_run_experts(&call.experts, &call.exec, &call.products));
  if (call.combine.phases)
    FM_TRY(unless_group_failed(fm_moe_combine(&call.combine, &call.others)));
  return fm_group_report(call.args.group, NULL);
}

fm_status fm_moe_parallel_layer(const fm_moe_parallel_layer_args *args, const fm_context *context) {
  return fm_blame(run(args, context), operation);
}

fm_status fm_moe_parallel_layer_workspace(const fm_moe_parallel_layer_args *args,
                                          const fm_context *context, size_t *bytes) {
  if (!bytes)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: bytes: expected a pointer, got NULL", operation);
  plan query;
  FM_TRY(fm_blame(make_plan(args, context, false, &query), operation));
  *bytes = query.workspace_bytes;
  return FM_OK;
}

/* Named after the lower of the two products' back ends. Kernels are named "operation.backend". */
fm_status fm_moe_parallel_layer_kernel(const fm_moe_parallel_layer_args *args,
                                       const fm_context *context, const char **name) {
  static const char *const names[] = FM_KERNEL_NAMES("moe_parallel_layer");
  if (!name)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: name: expected a pointer, got NULL", operation);
  plan query;
  FM_TRY(fm_blame(make_plan(args, context, false, &query), operation));
  const char *products[2] = {"", ""};
  FM_TRY(fm_gemm_kernel(&query.experts.gate_up, &query.products, &products[0]));
  FM_TRY(fm_gemm_kernel(&query.experts.down, &query.products, &products[1]));
  for (size_t i = FM_COUNT(names); i-- > 0;)
    for (int j = 0; j < 2; j++)
      if (strcmp(names[i] + strcspn(names[i], "."), products[j] + strcspn(products[j], ".")) == 0)
        *name = names[i];
  return FM_OK;
}
