#include "moe/route.h"

#include "core/numbers.h"

static fm_status check_ranking(const fm_moe_route_args *args, fm_route_problem *p) {
  const int64_t groups = args->groups ? args->groups : 1;
  const int64_t kept = args->keep_groups ? args->keep_groups : groups;
  if (groups < 1 || p->experts % groups)
    return fm_fail(FM_INVALID_ARGUMENT, "groups: expected a divisor of E = %d, got %" PRId64,
                   p->experts, groups);
  if (kept < 1 || kept > groups)
    return fm_fail(FM_INVALID_ARGUMENT, "keep_groups: expected 1 to %" PRId64 ", got %" PRId64,
                   groups, kept);
  p->groups = (int32_t)groups;
  p->keep_groups = (int32_t)kept;
  if (p->has_table && (fm_is_given(&args->bias) || groups > 1))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected none with a table, which nothing ranks",
                   groups > 1 ? "groups" : "bias");
  const int32_t competing = p->experts / p->groups * p->keep_groups;
  if (!p->has_table && p->choices > competing)
    return fm_fail(FM_INVALID_ARGUMENT, "ids: expected k of at most the %d experts in %s, got %d",
                   competing, kept < groups ? "keep_groups" : "logits", p->choices);
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_moe_route_args args;
  FM_TRY(
      fm_read_struct("args", given, &args, sizeof args, FM_SIZE_THROUGH(fm_moe_route_args, scale)));
  if (args.score < FM_SCORE_SIGMOID || args.score > FM_SCORE_SOFTMAX)
    return fm_fail(FM_INVALID_ARGUMENT, "score: expected an FM_SCORE_ value, got %" PRId64,
                   args.score);
  fm_route_problem *p = problem;
  p->score = (int32_t)args.score;
  p->normalizes = !args.unnormalized;
  p->has_table = fm_is_given(&args.table) || fm_is_given(&args.tokens);
  FM_TRY(fm_read_f32("scale", args.scale, false, 1, &p->scale));

  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim e = FM_DIM("E", 1, FM_ROUTE_MAX_EXPERTS);
  fm_dim k = FM_DIM("k", 0, FM_ROUTE_MAX_CHOICES);
  fm_dim v = FM_DIM("V", 0, FM_MAX_ROWS);
  const uint32_t f32 = FM_TYPE(FM_F32);
  const uint32_t i32 = FM_TYPE(FM_I32);
  const uint32_t with_table = p->has_table ? 0 : FM_OPTIONAL;
  const fm_tensor_rule rules[] = {
      {"logits", &args.logits, &p->logits, FM_WIDE_FLOATS, FM_DENSE_ROWS | FM_SPLIT_ROWS, {&t, &e}},
      {"bias", &args.bias, &p->bias, FM_WIDE_FLOATS, FM_OPTIONAL, {&e}},
      {"ids", &args.ids, &p->ids, i32, FM_OUTPUT | FM_SPLIT_ROWS, {&t, &k}},
      {"weights", &args.weights, &p->weights, f32, FM_OUTPUT | FM_SPLIT_ROWS, {&t, &k}},
      {"table", &args.table, &p->table, FM_INDICES, with_table, {&v, &k}},
      {"tokens", &args.tokens, &p->token_ids, FM_INDICES, with_table | FM_SPLIT_ROWS, {&t}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->tokens = (int32_t)t.size;
  p->experts = (int32_t)e.size;
  p->choices = (int32_t)k.size;
  p->table_rows = (int32_t)v.size;
  return check_ranking(&args, p);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_moe_route_gpu)      //
        FM_CPU_KERNELS(fm_moe_route) //
        & fm_moe_route_reference,
    NULL,
};
static const fm_operation route = {"fm_moe_route", check, kernels};

fm_status fm_moe_route(const fm_moe_route_args *args, const fm_context *context) {
  fm_route_problem problem;
  return fm_dispatch_run(&route, args, context, &problem);
}

fm_status fm_moe_route_workspace(const fm_moe_route_args *args, const fm_context *context,
                                 size_t *bytes) {
  fm_route_problem problem;
  return fm_dispatch_workspace(&route, args, context, &problem, bytes);
}

fm_status fm_moe_route_kernel(const fm_moe_route_args *args, const fm_context *context,
                              const char **name) {
  fm_route_problem problem;
  return fm_dispatch_kernel(&route, args, context, &problem, name);
}
