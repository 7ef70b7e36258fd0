#include "layer/rope_append.h"

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_rope_and_append_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_rope_and_append_args, epsilon)));
  fm_rope_append_problem *p = problem;
  const fm_rope_args queries = {.x = args.q,
                                .cos = args.cos,
                                .sin = args.sin,
                                .positions = args.positions,
                                .out = args.out,
                                .flags = FM_ROPE_INTERLEAVED | FM_ROPE_TRAILING |
                                         (args.normalize ? FM_ROPE_NORMALIZE : 0),
                                .epsilon = args.epsilon};
  if (args.out.dtype == FM_E4M3)
    return fm_fail(FM_INVALID_ARGUMENT, "out: expected q's dtype, got e4m3");
  fm_vector_dims dims = {{FM_DIM("T", 0, FM_MAX_ROWS), FM_DIM("H", 1, FM_ROPE_MAX_HEADS)},
                         FM_DIM("D", 1, FM_ROPE_MAX_DIM),
                         2,
                         FM_SPLIT_ROWS};
  FM_TRY(fm_check_rope(checker, "q", &queries, &dims, &p->q));
  if (p->q.dim % 2)
    return fm_fail(FM_INVALID_ARGUMENT, "q: expected an even D, got %d", p->q.dim);
  fm_dim *t = &dims.leading[0];
  fm_dim *d = &dims.width;
  const fm_tensor_rule rules[] = {
      {"kv", &args.kv, &p->kv, FM_TYPE(args.q.dtype), FM_SPLIT_ROWS | FM_DENSE_ROWS, {t, d}},
      {"kv_weight", &args.kv_weight, &p->kv_weight, FM_WIDE_FLOATS, FM_OPTIONAL, {d}},
      {"slots", &args.slots, &p->slots, FM_INDICES, FM_SPLIT_ROWS, {t}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  /* With no tokens the cache is no output, so that no kernel runs. */
  const fm_kv_argument cache = {"cache", &args.cache, "format", args.format};
  FM_TRY(fm_check_kv_cache(checker, cache, p->q.tokens ? FM_OUTPUT : 0, d, &p->cache, NULL));
  return fm_check_kv_scale(checker, "scale", &args.scale, 0, &p->cache, &p->scale);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_rope_and_append_gpu)      //
        FM_CPU_KERNELS(fm_rope_and_append) //
        & fm_rope_and_append_reference,
    NULL,
};
static const fm_operation operation = {"fm_rope_and_append", check, kernels};

fm_status fm_rope_and_append(const fm_rope_and_append_args *args, const fm_context *context) {
  fm_rope_append_problem problem;
  return fm_dispatch_run(&operation, args, context, &problem);
}

fm_status fm_rope_and_append_workspace(const fm_rope_and_append_args *args,
                                       const fm_context *context, size_t *bytes) {
  fm_rope_append_problem problem;
  return fm_dispatch_workspace(&operation, args, context, &problem, bytes);
}

fm_status fm_rope_and_append_kernel(const fm_rope_and_append_args *args, const fm_context *context,
                                    const char **name) {
  fm_rope_append_problem problem;
  return fm_dispatch_kernel(&operation, args, context, &problem, name);
}
