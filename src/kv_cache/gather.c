#include "kv_cache/gather.h"

#include <fulmen/kv_cache.h>

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_kv_gather_args args;
  FM_TRY(
      fm_read_struct("args", given, &args, sizeof args, FM_SIZE_THROUGH(fm_kv_gather_args, out)));
  fm_gather_problem *p = problem;
  fm_dim n = FM_DIM("N", 0, FM_MAX_ROWS);
  fm_dim d = FM_DIM("D", 1, FM_KV_MAX_DIM);
  const fm_kv_argument cache = {"cache", &args.cache, "format", args.format};
  FM_TRY(fm_check_kv_cache(checker, cache, 0, &d, &p->cache, NULL));
  FM_TRY(fm_check_kv_scale(checker, "scale", &args.scale, 0, &p->cache, &p->scale));
  const uint32_t rows = FM_SPLIT_ROWS | FM_DENSE_ROWS;
  const fm_tensor_rule rules[] = {
      {"slots", &args.slots, &p->slots, FM_INDICES, FM_SPLIT_ROWS, {&n}},
      {"out", &args.out, &p->out, FM_TYPE(FM_BF16), FM_OUTPUT | rows, {&n, &d}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->rows = (int32_t)n.size;
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_kv_gather_gpu)      //
        FM_CPU_KERNELS(fm_kv_gather) //
        & fm_kv_gather_reference,
    NULL,
};
static const fm_operation gather = {"fm_kv_gather", check, kernels};

fm_status fm_kv_gather(const fm_kv_gather_args *args, const fm_context *context) {
  fm_gather_problem problem;
  return fm_dispatch_run(&gather, args, context, &problem);
}

fm_status fm_kv_gather_workspace(const fm_kv_gather_args *args, const fm_context *context,
                                 size_t *bytes) {
  fm_gather_problem problem;
  return fm_dispatch_workspace(&gather, args, context, &problem, bytes);
}

fm_status fm_kv_gather_kernel(const fm_kv_gather_args *args, const fm_context *context,
                              const char **name) {
  fm_gather_problem problem;
  return fm_dispatch_kernel(&gather, args, context, &problem, name);
}
