/* The layer calls its steps through their public functions, so that it takes what they take and
 * runs the kernels that they would. Their queries come first: once those pass, no step refuses. */
#include "moe/layer.h"

#include "gemm/gemm.h"
#include "moe/experts.h"

typedef struct plan {
  const fm_layer_problem *layer;
  fm_moe_permute_args permute;
  fm_experts experts;
  fm_moe_unpermute_args unpermute;
} plan;

/* Fills in the steps' arguments, with the tensors that pass between them. */
static void connect_steps(plan *call, fm_arena *arena) {
  const fm_layer_problem *p = call->layer;
  const fm_moe_layer_args *args = &p->args;
  const int64_t m = p->tokens * p->choices;
  const fm_tensor rows = fm_take_table(arena, FM_I32, p->tokens, p->choices);
  call->experts = fm_plan_experts(p, m, m, arena);
  call->permute = (fm_moe_permute_args){.struct_size = sizeof call->permute,
                                        .ids = args->ids,
                                        .x = args->x,
                                        .x_scales = args->x_scales,
                                        .out = call->experts.tokens.values,
                                        .out_scales = call->experts.tokens.scales,
                                        .rows = rows,
                                        .group_ends = call->experts.ends,
                                        .first_expert = args->first_expert,
                                        .power_of_two = args->power_of_two};
  call->unpermute = (fm_moe_unpermute_args){.struct_size = sizeof call->unpermute,
                                            .x = call->experts.results,
                                            .rows = rows,
                                            .weights = args->weights,
                                            .addend = args->addend,
                                            .out = args->out};
}

static plan plan_of(const void *problem, fm_arena *arena) {
  plan call = {.layer = problem};
  connect_steps(&call, arena);
  return call;
}

static fm_status check(const void *args, fm_checker *checker, void *problem) {
  FM_TRY(fm_check_layer(args, checker, problem));
  const plan query = plan_of(problem, &(fm_arena){0});
  size_t unused = 0;
  FM_TRY(fm_moe_permute_workspace(&query.permute, NULL, &unused));
  FM_TRY(fm_experts_workspace(&query.experts, NULL, &unused));
  return fm_moe_unpermute_workspace(&query.unpermute, NULL, &unused);
}

/* Only the experts need a workspace. */
static fm_context take_context(const plan *call, const fm_exec *exec, fm_arena *arena) {
  fm_context context = exec->context;
  context.struct_size = sizeof context;
  fm_experts_workspace(&call->experts, &context, &context.workspace_bytes);
  context.workspace = fm_arena_take(arena, (int64_t)context.workspace_bytes, 1);
  return context;
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  fm_arena counting = {0};
  const plan query = plan_of(problem, &counting);
  take_context(&query, exec, &counting);
  return fm_arena_bytes(&counting);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const plan call = plan_of(problem, &arena);
  const fm_context products = take_context(&call, exec, &arena);
  const fm_context others = fm_without_sm90(products);
  FM_TRY(fm_moe_permute(&call.permute, &others));
  FM_TRY(fm_run_experts(&call.experts, exec, &products));
  return fm_moe_unpermute(&call.unpermute, &others);
}

/* The other back ends' products take every call. */
static const char *sm90_cannot_implement(const void *problem) {
  static const fm_kernel *const hopper[] = {
      FM_IF_SM90(fm_gemm_mixed_sm90) FM_IF_SM90(fm_gemm_fine_sm90) FM_IF_SM90(fm_gemm_sm90) NULL};
  const plan query = plan_of(problem, &(fm_arena){0});
  const fm_gemm_args *const products[] = {&query.experts.gate_up, &query.experts.down};
  const char *reason = hopper[0] ? NULL : "a build with CUDA";
  for (size_t i = 0; !reason && i < FM_COUNT(products); i++) {
    fm_gemm_problem checked;
    fm_check_gemm(products[i], &(fm_checker){0}, &checked);
    for (const fm_kernel *const *kernel = hopper; *kernel && (reason || kernel == hopper); kernel++)
      reason = (*kernel)->cannot_implement(&checked);
  }
  return reason;
}

static const fm_kernel *const kernels[] =
    FM_COMPOSED_KERNELS("moe_layer", sm90_cannot_implement, workspace, run);
static const fm_operation layer = {"fm_moe_layer", check, kernels};

fm_status fm_moe_layer(const fm_moe_layer_args *args, const fm_context *context) {
  fm_layer_problem problem;
  return fm_dispatch_run(&layer, args, context, &problem);
}

fm_status fm_moe_layer_workspace(const fm_moe_layer_args *args, const fm_context *context,
                                 size_t *bytes) {
  fm_layer_problem problem;
  return fm_dispatch_workspace(&layer, args, context, &problem, bytes);
}

fm_status fm_moe_layer_kernel(const fm_moe_layer_args *args, const fm_context *context,
                              const char **name) {
  fm_layer_problem problem;
  return fm_dispatch_kernel(&layer, args, context, &problem, name);
}
