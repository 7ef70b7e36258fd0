#include "kv_cache/append.h"

#include <fulmen/kv_cache.h>
#include <inttypes.h>

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_kv_append_args args;
  FM_TRY(
      fm_read_struct("args", given, &args, sizeof args, FM_SIZE_THROUGH(fm_kv_append_args, cache)));
  fm_append_problem *p = problem;
  const bool has_tail = fm_is_given(&args.tail);
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim front = FM_DIM(has_tail ? "D - R" : "D", 1, FM_KV_MAX_DIM);
  fm_dim r = FM_DIM("R", 0, FM_KV_MAX_DIM);
  const uint32_t rows = FM_SPLIT_ROWS | FM_DENSE_ROWS;
  const fm_tensor_rule rules[] = {
      {"x", &args.x, &p->x, FM_WIDE_FLOATS, rows, {&t, &front}},
      {"tail", &args.tail, &p->tail, FM_TYPE(args.x.dtype), FM_OPTIONAL | rows, {&t, &r}},
      {"slots", &args.slots, &p->slots, FM_INDICES, FM_SPLIT_ROWS, {&t}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  fm_dim d = {.name = "D", .size = front.size + r.size, .source = has_tail ? "x and tail" : "x"};
  if (d.size > FM_KV_MAX_DIM)
    return fm_fail(FM_UNSUPPORTED,
                   "tail: expected D at most %d, got %" PRId64 " after the %" PRId64 " of x",
                   FM_KV_MAX_DIM, r.size, front.size);
  p->tokens = (int32_t)t.size;
  p->tail_start = (int32_t)front.size;
  /* With no tokens the cache is no output, so that no kernel runs. */
  const fm_kv_argument cache = {"cache", &args.cache, "format", args.format};
  FM_TRY(fm_check_kv_cache(checker, cache, p->tokens ? FM_OUTPUT : 0, &d, &p->cache, NULL));
  return fm_check_kv_scale(checker, "scale", &args.scale, 0, &p->cache, &p->scale);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_kv_append_gpu)      //
        FM_CPU_KERNELS(fm_kv_append) //
        & fm_kv_append_reference,
    NULL,
};
static const fm_operation append = {"fm_kv_append", check, kernels};

fm_status fm_kv_append(const fm_kv_append_args *args, const fm_context *context) {
  fm_append_problem problem;
  return fm_dispatch_run(&append, args, context, &problem);
}

fm_status fm_kv_append_workspace(const fm_kv_append_args *args, const fm_context *context,
                                 size_t *bytes) {
  fm_append_problem problem;
  return fm_dispatch_workspace(&append, args, context, &problem, bytes);
}

fm_status fm_kv_append_kernel(const fm_kv_append_args *args, const fm_context *context,
                              const char **name) {
  fm_append_problem problem;
  return fm_dispatch_kernel(&append, args, context, &problem, name);
}
