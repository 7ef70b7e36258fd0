#include "layer/mhc.h"

#include "core/numbers.h"

#include <fulmen/mhc.h>

enum {
  F32 = FM_TYPE(FM_F32),
  VECTORS = FM_SPLIT_ROWS | FM_DENSE_ROWS,
  RESULTS = FM_SPLIT_ROWS | FM_OUTPUT
};

static fm_status check_numbers(const fm_mhc_pre_args *args, fm_mhc_problem *p) {
  FM_TRY(fm_read_f32("norm_epsilon", args->norm_epsilon, true, 1e-6f, &p->norm_epsilon));
  FM_TRY(fm_read_f32("epsilon", args->epsilon, true, 1e-6f, &p->epsilon));
  const int64_t iterations = args->iterations ? args->iterations : 20;
  FM_TRY(fm_check_count("iterations", iterations, 1, 1000));
  p->iterations = (int32_t)iterations;
  return FM_OK;
}

static fm_status check_pre(const void *given, fm_checker *checker, void *problem) {
  fm_mhc_pre_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_mhc_pre_args, iterations)));
  fm_mhc_problem *p = problem;
  *p = (fm_mhc_problem){0};
  FM_TRY(check_numbers(&args, p));
  FM_TRY(fm_check_both_or_neither("post", &args.post, "comb", &args.comb));
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim s = FM_DIM("S", 1, FM_MHC_MAX_STREAMS);
  fm_dim d = FM_DIM("D", 1, FM_LAYER_MAX_DIM);
  const fm_tensor_rule streams = {"streams",      &args.streams, &p->streams,
                                  FM_WIDE_FLOATS, VECTORS,       {&t, &s, &d}};
  FM_TRY(fm_check_tensors(checker, &streams, 1));
  const bool is_head = !fm_is_given(&args.post);
  fm_dim n = {.name = is_head ? "S" : "2 S + S * S",
              .size = is_head ? s.size : (2 + s.size) * s.size,
              .source = "streams"};
  fm_dim k = {.name = "S * D", .size = s.size * d.size, .source = "streams"};
  fm_dim parts = {.name = "parts", .size = is_head ? 1 : 3, .source = "fn"};
  const uint32_t same = FM_TYPE(args.streams.dtype);
  const fm_tensor_rule rules[] = {
      {"fn", &args.fn, &p->fn, F32, FM_DENSE_ROWS, {&n, &k}},
      {"scale", &args.scale, &p->scale, FM_WIDE_FLOATS, 0, {&parts}},
      {"base", &args.base, &p->base, FM_WIDE_FLOATS, 0, {&n}},
      {"previous_pre",
       &args.previous_pre,
       &p->previous_pre,
       F32,
       FM_SPLIT_ROWS | FM_OPTIONAL,
       {&t, &s}},
      {"out", &args.out, &p->out, same, VECTORS | FM_OUTPUT, {&t, &d}},
      {"pre", &args.pre, &p->pre, F32, RESULTS, {&t, &s}},
      {"post", &args.post, &p->post, F32, RESULTS | FM_OPTIONAL, {&t, &s}},
      {"comb", &args.comb, &p->comb, F32, RESULTS | FM_OPTIONAL, {&t, &s, &s}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->tokens = (int32_t)t.size;
  p->count = (int32_t)s.size;
  p->dim = (int32_t)d.size;
  p->columns = (int32_t)n.size;
  return FM_OK;
}

static fm_status check_project(const void *given, fm_checker *checker, void *problem) {
  fm_mhc_project_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_mhc_project_args, squares)));
  fm_mhc_problem *p = problem;
  *p = (fm_mhc_problem){.count = 1, .only_projects = true};
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim n = FM_DIM("N", 1, FM_MHC_MAX_COLUMNS);
  fm_dim k = FM_DIM("K", 1, FM_MHC_MAX_STREAMS * FM_LAYER_MAX_DIM);
  const fm_tensor_rule rules[] = {
      {"x", &args.x, &p->streams, FM_WIDE_FLOATS, VECTORS, {&t, &k}},
      {"fn", &args.fn, &p->fn, F32, FM_DENSE_ROWS, {&n, &k}},
      {"out", &args.out, &p->projected, F32, RESULTS | FM_DENSE_ROWS, {&t, &n}},
      {"squares", &args.squares, &p->squares, F32, RESULTS, {&t}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->streams.stride[1] = 0;
  p->tokens = (int32_t)t.size;
  p->dim = (int32_t)k.size;
  p->columns = (int32_t)n.size;
  return FM_OK;
}

static fm_status check_mix(const void *given, fm_checker *checker, void *problem) {
  fm_mhc_mix_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args, FM_SIZE_THROUGH(fm_mhc_mix_args, out)));
  FM_TRY(fm_check_both_or_neither("x", &args.x, "post", &args.post));
  fm_mix_problem *p = problem;
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim s = FM_DIM("S", 1, FM_MHC_MAX_STREAMS);
  fm_dim j = FM_DIM("J", 1, FM_MHC_MAX_STREAMS);
  fm_dim d = FM_DIM("D", 1, FM_LAYER_MAX_DIM);
  const uint32_t same = FM_TYPE(args.streams.dtype);
  const fm_tensor_rule rules[] = {
      {"streams", &args.streams, &p->streams, FM_WIDE_FLOATS, VECTORS, {&t, &s, &d}},
      {"comb", &args.comb, &p->comb, F32, FM_SPLIT_ROWS, {&t, &s, &j}},
      {"x", &args.x, &p->x, same, VECTORS | FM_OPTIONAL, {&t, &d}},
      {"post", &args.post, &p->post, F32, FM_SPLIT_ROWS | FM_OPTIONAL, {&t, &j}},
      {"out", &args.out, &p->out, same, VECTORS | FM_OUTPUT, {&t, &j, &d}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  if (j.size == s.size)
    fm_allow_in_place(checker, "streams", &p->streams, &p->out);
  p->tokens = (int32_t)t.size;
  p->dim = (int32_t)d.size;
  p->sources = (int32_t)s.size;
  p->targets = (int32_t)j.size;
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_mhc_gpu) FM_CPU_KERNELS(fm_mhc) & fm_mhc_reference, NULL};
static const fm_kernel *const mix_kernels[] = {
    FM_IF_GPU(fm_mhc_mix_gpu) FM_CPU_KERNELS(fm_mhc_mix) & fm_mhc_mix_reference, NULL};
static const fm_operation pre = {"fm_mhc_pre", check_pre, kernels};
static const fm_operation project = {"fm_mhc_project", check_project, kernels};
static const fm_operation mix = {"fm_mhc_mix", check_mix, mix_kernels};

fm_status fm_mhc_pre(const fm_mhc_pre_args *args, const fm_context *context) {
  fm_mhc_problem problem;
  return fm_dispatch_run(&pre, args, context, &problem);
}

fm_status fm_mhc_pre_workspace(const fm_mhc_pre_args *args, const fm_context *context,
                               size_t *bytes) {
  fm_mhc_problem problem;
  return fm_dispatch_workspace(&pre, args, context, &problem, bytes);
}

fm_status fm_mhc_pre_kernel(const fm_mhc_pre_args *args, const fm_context *context,
                            const char **name) {
  fm_mhc_problem problem;
  return fm_dispatch_kernel(&pre, args, context, &problem, name);
}

fm_status fm_mhc_project(const fm_mhc_project_args *args, const fm_context *context) {
  fm_mhc_problem problem;
  return fm_dispatch_run(&project, args, context, &problem);
}

fm_status fm_mhc_project_workspace(const fm_mhc_project_args *args, const fm_context *context,
                                   size_t *bytes) {
  fm_mhc_problem problem;
  return fm_dispatch_workspace(&project, args, context, &problem, bytes);
}

fm_status fm_mhc_project_kernel(const fm_mhc_project_args *args, const fm_context *context,
                                const char **name) {
  fm_mhc_problem problem;
  return fm_dispatch_kernel(&project, args, context, &problem, name);
}

fm_status fm_mhc_mix(const fm_mhc_mix_args *args, const fm_context *context) {
  fm_mix_problem problem;
  return fm_dispatch_run(&mix, args, context, &problem);
}

fm_status fm_mhc_mix_workspace(const fm_mhc_mix_args *args, const fm_context *context,
                               size_t *bytes) {
  fm_mix_problem problem;
  return fm_dispatch_workspace(&mix, args, context, &problem, bytes);
}

fm_status fm_mhc_mix_kernel(const fm_mhc_mix_args *args, const fm_context *context,
                            const char **name) {
  fm_mix_problem problem;
  return fm_dispatch_kernel(&mix, args, context, &problem, name);
}
