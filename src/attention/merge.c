#include "attention/merge.h"

#include <fulmen/merge.h>

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_merge_attention_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_merge_attention_args, lse)));
  fm_merge_problem *p = problem;
  fm_dim parts = FM_DIM("P", 0, FM_MAX_ROWS);
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim h = FM_DIM("H", 0, 4096);
  fm_dim v = FM_DIM("V", 1, 65536);
  const uint32_t f32 = FM_TYPE(FM_F32);
  const fm_tensor_rule rules[] = {
      {"parts", &args.parts, &p->parts, FM_WIDE_FLOATS, FM_DENSE_ROWS, {&parts, &t, &h, &v}},
      {"parts_lse", &args.parts_lse, &p->parts_lse, f32, 0, {&parts, &t, &h}},
      {"sink", &args.sink, &p->sink, FM_WIDE_FLOATS, FM_OPTIONAL, {&h}},
      {"out",
       &args.out,
       &p->out,
       FM_WIDE_FLOATS,
       FM_OUTPUT | FM_DENSE_ROWS | FM_SPLIT_ROWS,
       {&t, &h, &v}},
      {"lse", &args.lse, &p->lse, f32, FM_OUTPUT | FM_OPTIONAL | FM_SPLIT_ROWS, {&t, &h}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->part_count = (int32_t)parts.size;
  p->queries = (int32_t)t.size;
  p->heads = (int32_t)h.size;
  p->value_dim = (int32_t)v.size;
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_merge_attention_gpu)      //
        FM_CPU_KERNELS(fm_merge_attention) //
        & fm_merge_attention_reference,
    NULL,
};
static const fm_operation merge = {"fm_merge_attention", check, kernels};

fm_status fm_merge_attention(const fm_merge_attention_args *args, const fm_context *context) {
  fm_merge_problem problem;
  return fm_dispatch_run(&merge, args, context, &problem);
}

fm_status fm_merge_attention_workspace(const fm_merge_attention_args *args,
                                       const fm_context *context, size_t *bytes) {
  fm_merge_problem problem;
  return fm_dispatch_workspace(&merge, args, context, &problem, bytes);
}

fm_status fm_merge_attention_kernel(const fm_merge_attention_args *args, const fm_context *context,
                                    const char **name) {
  fm_merge_problem problem;
  return fm_dispatch_kernel(&merge, args, context, &problem, name);
}
