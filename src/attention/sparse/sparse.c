#include "attention/sparse/sparse_f32.h"
#include "core/numbers.h"

#include <fulmen/attention.h>

typedef struct list_args {
  fm_kv_argument kv;
  const char *indices_name, *lengths_name;
  const fm_tensor *indices, *lengths;
} list_args;

static fm_status check_f32_rows(fm_kv_argument in, fm_checker *checker, fm_dim *d,
                                fm_kv_cache *cache) {
  if (in.format != FM_KV_AUTO)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected none with an f32 q", in.format_name);
  fm_dim s = FM_DIM("S", 0, FM_MAX_ROWS);
  fm_view view;
  const fm_tensor_rule rule = {in.name, in.tensor, &view, FM_TYPE(FM_F32), FM_DENSE_ROWS, {&s, d}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  *cache = (fm_kv_cache){.data = view.data,
                         .page_bytes = view.stride[0] * view.element_size,
                         .slots = (int32_t)s.size,
                         .page_size = 1,
                         .dim = (int32_t)d->size};
  return FM_OK;
}

static fm_status check_list(list_args in, fm_dtype q, fm_checker *checker, fm_dim *t, fm_dim *d,
                            fm_sparse_list *list) {
  FM_TRY(q == FM_F32 ? check_f32_rows(in.kv, checker, d, &list->cache)
                     : fm_check_kv_cache(checker, in.kv, 0, d, &list->cache, NULL));
  if (q == FM_E4M3 && !fm_kv_is_e4m3(&list->cache))
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected dtype e4m3, as q has, got %s", in.kv.name,
                   fm_dtype_name(in.kv.tensor->dtype));
  fm_dim n = FM_DIM("n", 0, FM_MAX_ROWS);
  const fm_tensor_rule rules[] = {
      {in.indices_name, in.indices, &list->indices, FM_INDICES, FM_SPLIT_ROWS, {t, &n}},
      {in.lengths_name, in.lengths, &list->lengths, FM_INDICES, FM_SPLIT_ROWS | FM_OPTIONAL, {t}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  list->entries = (int32_t)n.size;
  return FM_OK;
}

static fm_status check_lists(const fm_sparse_attention_args *args, fm_checker *checker, fm_dim *t,
                             fm_dim *d, fm_sparse_problem *p) {
  const list_args first = {{"kv", &args->kv, "format", args->format},
                           "indices",
                           "lengths",
                           &args->indices,
                           &args->lengths};
  const list_args extra = {{"extra_kv", &args->extra_kv, "extra_format", args->extra_format},
                           "extra_indices",
                           "extra_lengths",
                           &args->extra_indices,
                           &args->extra_lengths};
  FM_TRY(check_list(first, args->q.dtype, checker, t, d, &p->lists[0]));
  if (!fm_is_given(&args->extra_kv) && !fm_is_given(extra.indices) && !fm_is_given(extra.lengths) &&
      args->extra_format == FM_KV_AUTO)
    return FM_OK;
  FM_TRY(check_list(extra, args->q.dtype, checker, t, d, &p->lists[1]));
  if (fm_kv_is_e4m3(&p->lists[0].cache) != fm_kv_is_e4m3(&p->lists[1].cache))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "extra_kv: expected dtype e4m3 if and only if kv has it, got %s beside %s",
                   fm_dtype_name(args->extra_kv.dtype), fm_dtype_name(args->kv.dtype));
  return FM_OK;
}

static fm_status check_fp8_options(const fm_sparse_problem *p) {
  const char *given = p->q_scale.dtype != FM_DTYPE_NONE ? "q_scale"
                      : p->fp8_probabilities            ? "fp8_probabilities"
                                                        : NULL;
  if (given && p->q.dtype != FM_E4M3)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected a q of e4m3, got %s", given,
                   fm_dtype_name(p->q.dtype));
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_sparse_attention_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_sparse_attention_args, scale)));
  fm_sparse_problem *p = problem;
  *p = (fm_sparse_problem){.batch_invariant = args.batch_invariant != 0,
                           .fp8_probabilities = args.fp8_probabilities != 0};
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim h = FM_DIM("H", 0, 4096);
  fm_dim d = FM_DIM("D", 1, FM_KV_MAX_DIM);
  fm_dim v = FM_DIM("value_dim", 1, INT32_MAX);
  fm_dim one = {.name = "1", .size = 1, .source = "its one scale"};
  const uint32_t f32 = FM_TYPE(FM_F32);
  const uint32_t bf16 = FM_TYPE(FM_BF16);
  const uint32_t number = FM_OPTIONAL | FM_MAY_BE_SCALAR;
  const uint32_t rows = FM_SPLIT_ROWS | FM_DENSE_ROWS;
  const uint32_t per_head = FM_OUTPUT | FM_OPTIONAL | FM_SPLIT_ROWS;
  const fm_tensor_rule q = {"q", &args.q, &p->q, bf16 | FM_TYPE(FM_E4M3) | f32, rows, {&t, &h, &d}};
  FM_TRY(fm_check_tensors(checker, &q, 1));
  FM_TRY(check_lists(&args, checker, &t, &d, p));
  const fm_tensor_rule rules[] = {
      {"sink", &args.sink, &p->sink, FM_WIDE_FLOATS, FM_OPTIONAL, {&h}},
      {"q_scale", &args.q_scale, &p->q_scale, FM_WIDE_FLOATS, number, {&one}},
      {"out",
       &args.out,
       &p->out,
       args.q.dtype == FM_F32 ? f32 : bf16,
       FM_OUTPUT | rows,
       {&t, &h, &v}},
      {"lse", &args.lse, &p->lse, f32, per_head, {&t, &h}},
      {"max_logits", &args.max_logits, &p->max_logits, f32, per_head, {&t, &h}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  FM_TRY(fm_check_kv_scale(checker, "kv_scale", &args.kv_scale, FM_OPTIONAL, &p->lists[0].cache,
                           &p->kv_scale));
  FM_TRY(check_fp8_options(p));
  p->queries = (int32_t)t.size;
  p->heads = (int32_t)h.size;
  p->dim = (int32_t)d.size;
  p->value_dim = (int32_t)v.size;
  if (p->value_dim > p->dim)
    return fm_fail(FM_INVALID_ARGUMENT, "out: expected value_dim at most D = %d from q, got %d",
                   p->dim, p->value_dim);
  return fm_check_logit_scale("scale", args.scale, &p->scale);
}

static const fm_kernel *const kernels[] = {
    FM_IF_SM90(fm_sparse_attention_codes_sm90)     //
        FM_IF_SM90(fm_sparse_attention_sm90_usual) //
        FM_IF_SM90(fm_sparse_attention_sm90)       //
        FM_IF_GPU(fm_sparse_attention_gpu)         //
        FM_CPU_KERNELS(fm_sparse_attention)        //
        & fm_sparse_attention_reference,
    NULL,
};
static const fm_kernel *const e4m3_kernels[] = {
    FM_IF_SM90(fm_sparse_attention_fp8_sm90) //
        FM_IF_GPU(fm_sparse_attention_gpu)   //
        FM_CPU_KERNELS(fm_sparse_attention)  //
        & fm_sparse_attention_reference,
    NULL,
};
static const fm_kernel *const f32_kernels[] = {
    FM_IF_GPU(fm_sparse_attention_f32_gpu)      //
        FM_CPU_KERNELS(fm_sparse_attention_f32) //
        & fm_sparse_attention_reference,
    NULL,
};

/* The three share a check, which also refuses a struct that is absent or too short. */
static const fm_operation *operation_for(const fm_sparse_attention_args *args) {
  static const fm_operation bf16 = {"fm_sparse_attention", check, kernels};
  static const fm_operation e4m3 = {"fm_sparse_attention", check, e4m3_kernels};
  static const fm_operation f32 = {"fm_sparse_attention", check, f32_kernels};
  const bool has_q = args && args->struct_size >= FM_SIZE_THROUGH(fm_sparse_attention_args, q);
  const fm_dtype q = has_q ? args->q.dtype : FM_BF16;
  return q == FM_F32 ? &f32 : q == FM_E4M3 ? &e4m3 : &bf16;
}

fm_status fm_sparse_attention(const fm_sparse_attention_args *args, const fm_context *context) {
  fm_sparse_problem problem;
  return fm_dispatch_run(operation_for(args), args, context, &problem);
}

fm_status fm_sparse_attention_workspace(const fm_sparse_attention_args *args,
                                        const fm_context *context, size_t *bytes) {
  fm_sparse_problem problem;
  return fm_dispatch_workspace(operation_for(args), args, context, &problem, bytes);
}

fm_status fm_sparse_attention_kernel(const fm_sparse_attention_args *args,
                                     const fm_context *context, const char **name) {
  fm_sparse_problem problem;
  return fm_dispatch_kernel(operation_for(args), args, context, &problem, name);
}
