#include "indexer/prepare.h"

#include <float.h>
#include <inttypes.h>

/* The arguments of either operation: q's are k's without a cache, and with heads. */
typedef fm_indexer_prepare_k_args arguments;

static bool is_power_of_two(int64_t x) { return (x & (x - 1)) == 0; }

static fm_status expect_none(const fm_tensor *tensor, const char *name, const char *when) {
  if (!fm_is_given(tensor))
    return FM_OK;
  return fm_fail(FM_INVALID_ARGUMENT, "%s: expected none %s, got a tensor", name, when);
}

/* The dimensions that count vectors: T, and for q then H. */
typedef struct leading {
  fm_dim t, h;
  bool has_heads;
} leading;

/* Checks a tensor with `last`, if any, after the leading dimensions, and views it with heads. */
static fm_status check_vectors(fm_checker *checker, fm_tensor_rule rule, leading *dims,
                               fm_dim *last) {
  rule.flags |= FM_SPLIT_ROWS;
  rule.dims[0] = &dims->t;
  rule.dims[1] = &dims->h;
  rule.dims[dims->has_heads ? 2 : 1] = last;
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  if (!dims->has_heads) {
    rule.view->stride[2] = rule.view->stride[1];
    rule.view->stride[1] = 0;
  }
  return FM_OK;
}

static fm_status check_x(const arguments *args, fm_checker *checker, fm_prepare_problem *p,
                         leading *dims) {
  fm_dim d = FM_DIM("D", 1, FM_PREPARE_MAX_DIM);
  const fm_tensor_rule x = {"x", &args->x, &p->x, FM_WIDE_FLOATS, FM_DENSE_ROWS, {0}};
  FM_TRY(check_vectors(checker, x, dims, &d));
  if (d.size < 32 || !is_power_of_two(d.size))
    return fm_fail(FM_UNSUPPORTED, "x: expected D of 32, 64, 128 or 256, got %" PRId64, d.size);
  p->tokens = (int32_t)dims->t.size;
  p->heads = dims->has_heads ? (int32_t)dims->h.size : 1;
  p->dim = (int32_t)d.size;
  return FM_OK;
}

/* The last dimension of a tensor that has one element for every `divisor` of x. */
static fm_dim fraction_of_dim(const fm_prepare_problem *p, const char *name, int32_t divisor) {
  return (fm_dim){.name = name, .size = p->dim / divisor, .source = "x"};
}

static fm_status check_norm(const arguments *args, fm_checker *checker, fm_prepare_problem *p) {
  if (args->norm < FM_NORM_NONE || args->norm > FM_NORM_RMS)
    return fm_fail(FM_INVALID_ARGUMENT, "norm: expected an FM_NORM_ value, got %d", args->norm);
  if (!(args->epsilon >= 0 && args->epsilon <= FLT_MAX))
    return fm_fail(FM_INVALID_ARGUMENT, "epsilon: expected 0 or more, finite in fp32, got %g",
                   args->epsilon);
  p->norm = args->norm;
  p->epsilon = args->epsilon == 0 ? 1e-6f : (float)args->epsilon;
  if (p->norm == FM_NORM_NONE) {
    FM_TRY(expect_none(&args->norm_weight, "norm_weight", "without a norm"));
    return expect_none(&args->norm_bias, "norm_bias", "without a norm");
  }
  fm_dim d = fraction_of_dim(p, "D", 1);
  const fm_tensor_rule rules[] = {
      {"norm_weight", &args->norm_weight, &p->norm_weight, FM_WIDE_FLOATS, FM_OPTIONAL, {&d}},
      {"norm_bias", &args->norm_bias, &p->norm_bias, FM_WIDE_FLOATS, FM_OPTIONAL, {&d}},
  };
  return fm_check_tensors(checker, rules, FM_COUNT(rules));
}

static fm_status check_rope(const arguments *args, fm_checker *checker, fm_prepare_problem *p,
                            fm_dim *t) {
  if (!fm_is_given(&args->cos)) {
    FM_TRY(expect_none(&args->sin, "sin", "without cos"));
    return expect_none(&args->positions, "positions", "without cos");
  }
  const fm_rope_rule tables = {&args->cos, &args->sin,     p->dim,      &p->cos,
                               &p->sin,    &p->table_rows, &p->rope_dim};
  FM_TRY(fm_check_rope_tables(checker, &tables));
  if (p->rope_dim < 16 || !is_power_of_two(p->rope_dim))
    return fm_fail(
        FM_UNSUPPORTED,
        "cos: expected shape [P, R / 2] with R a power of two from 16 to D = %d, got R = %d",
        p->dim, p->rope_dim);
  FM_TRY(fm_check_rope_positions(checker, &args->positions, t, p->table_rows, &p->positions));
  p->rope_start = args->flags & FM_PREPARE_ROPE_TRAILING ? p->dim - p->rope_dim : 0;
  p->interleaved = args->flags & FM_PREPARE_ROPE_INTERLEAVED;
  return FM_OK;
}

static fm_status check_out(const arguments *args, fm_checker *checker, fm_prepare_problem *p,
                           leading *dims) {
  FM_TRY(expect_none(&args->slots, "slots", "without cache"));
  const bool fp4 = args->out.dtype == FM_U8;
  const uint32_t types = FM_TYPE(FM_E4M3) | FM_TYPE(FM_BF16) | FM_TYPE(FM_U8);
  const fm_tensor_rule out = {"out", &args->out, &p->out, types, FM_OUTPUT | FM_DENSE_ROWS, {0}};
  fm_dim width = fp4 ? fraction_of_dim(p, "D / 2", 2) : fraction_of_dim(p, "D", 1);
  FM_TRY(check_vectors(checker, out, dims, &width));
  if (args->out.dtype == FM_BF16) {
    p->format = FM_KEYS_BF16;
    return expect_none(&args->scales, "scales", "with a bf16 out");
  }
  p->format = fp4 ? FM_KEYS_FP4 : FM_KEYS_FP8;
  const fm_tensor_rule scales = {
      "scales", &args->scales, &p->scales, FM_TYPE(fp4 ? FM_U8 : FM_F32), FM_OUTPUT, {0}};
  fm_dim blocks = fraction_of_dim(p, "D / 32", FM_FP4_BLOCK);
  return check_vectors(checker, scales, dims, fp4 ? &blocks : NULL);
}

static fm_status check_cache(const arguments *args, fm_checker *checker, fm_prepare_problem *p,
                             fm_dim *t) {
  FM_TRY(expect_none(&args->out, "out", "with cache"));
  FM_TRY(expect_none(&args->scales, "scales", "with cache"));
  /* With no tokens the cache is no output, so that no kernel runs. */
  FM_TRY(fm_check_key_cache(checker, &args->cache, p->tokens ? FM_OUTPUT : 0, p->dim, &p->cache));
  p->format = p->cache.format;
  const fm_tensor_rule slots = {"slots", &args->slots, &p->slots, FM_INDICES, FM_SPLIT_ROWS, {t}};
  return fm_check_tensors(checker, &slots, 1);
}

static fm_status check(const arguments *args, bool has_heads, fm_checker *checker,
                       fm_prepare_problem *p) {
  const uint32_t known = FM_PREPARE_ROPE_INTERLEAVED | FM_PREPARE_ROPE_TRAILING |
                         FM_PREPARE_HADAMARD | FM_PREPARE_POWER_OF_TWO;
  if (args->flags & ~known)
    return fm_fail(FM_UNSUPPORTED, "flags: expected FM_PREPARE_ flags, got %#" PRIx32, args->flags);
  leading dims = {FM_DIM("T", 0, FM_MAX_ROWS), FM_DIM("H", 1, 4096), has_heads};
  *p = (fm_prepare_problem){.power_of_two = args->flags & FM_PREPARE_POWER_OF_TWO};
  FM_TRY(check_x(args, checker, p, &dims));
  FM_TRY(check_norm(args, checker, p));
  FM_TRY(check_rope(args, checker, p, &dims.t));
  if (args->flags & FM_PREPARE_HADAMARD)
    p->hadamard_scale = (float)(1 / sqrt(p->dim));
  return fm_is_given(&args->cache) ? check_cache(args, checker, p, &dims.t)
                                   : check_out(args, checker, p, &dims);
}

static fm_status check_q(const void *given, fm_checker *checker, void *problem) {
  fm_indexer_prepare_q_args q;
  FM_TRY(fm_read_struct("args", given, &q, sizeof q,
                        FM_SIZE_THROUGH(fm_indexer_prepare_q_args, flags)));
  const arguments args = {.x = q.x,
                          .norm_weight = q.norm_weight,
                          .norm_bias = q.norm_bias,
                          .cos = q.cos,
                          .sin = q.sin,
                          .positions = q.positions,
                          .out = q.out,
                          .scales = q.scales,
                          .epsilon = q.epsilon,
                          .norm = q.norm,
                          .flags = q.flags};
  return check(&args, true, checker, problem);
}

static fm_status check_k(const void *given, fm_checker *checker, void *problem) {
  arguments args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args, FM_SIZE_THROUGH(arguments, flags)));
  return check(&args, false, checker, problem);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_indexer_prepare_gpu)      //
        FM_CPU_KERNELS(fm_indexer_prepare) //
        & fm_indexer_prepare_reference,
    NULL,
};
static const fm_operation prepare_q = {"fm_indexer_prepare_q", check_q, kernels};
static const fm_operation prepare_k = {"fm_indexer_prepare_k", check_k, kernels};

fm_status fm_indexer_prepare_q(const fm_indexer_prepare_q_args *args, const fm_context *context) {
  fm_prepare_problem problem;
  return fm_dispatch_run(&prepare_q, args, context, &problem);
}

fm_status fm_indexer_prepare_q_workspace(const fm_indexer_prepare_q_args *args,
                                         const fm_context *context, size_t *bytes) {
  fm_prepare_problem problem;
  return fm_dispatch_workspace(&prepare_q, args, context, &problem, bytes);
}

fm_status fm_indexer_prepare_q_kernel(const fm_indexer_prepare_q_args *args,
                                      const fm_context *context, const char **name) {
  fm_prepare_problem problem;
  return fm_dispatch_kernel(&prepare_q, args, context, &problem, name);
}

fm_status fm_indexer_prepare_k(const fm_indexer_prepare_k_args *args, const fm_context *context) {
  fm_prepare_problem problem;
  return fm_dispatch_run(&prepare_k, args, context, &problem);
}

fm_status fm_indexer_prepare_k_workspace(const fm_indexer_prepare_k_args *args,
                                         const fm_context *context, size_t *bytes) {
  fm_prepare_problem problem;
  return fm_dispatch_workspace(&prepare_k, args, context, &problem, bytes);
}

fm_status fm_indexer_prepare_k_kernel(const fm_indexer_prepare_k_args *args,
                                      const fm_context *context, const char **name) {
  fm_prepare_problem problem;
  return fm_dispatch_kernel(&prepare_k, args, context, &problem, name);
}
