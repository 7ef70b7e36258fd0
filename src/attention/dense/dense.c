#include "attention/dense/dense.h"

#include <float.h>
#include <fulmen/paged_attention.h>
#include <inttypes.h>

typedef fm_paged_attention_args arguments;

static fm_status check_head_sizes(const fm_dense_problem *p) {
  const bool takes_keys = p->dim % FM_DENSE_DIM_STEP == 0 && p->dim <= FM_DENSE_MAX_DIM;
  if (takes_keys && p->value_dim % FM_DENSE_DIM_STEP == 0 && p->value_dim <= FM_DENSE_MAX_VALUE_DIM)
    return FM_OK;
  return fm_fail(
      FM_UNSUPPORTED,
      "%s: expected head sizes (D, V) that are multiples of 8, up to (576, 512), got (%d, %d)",
      takes_keys ? "v" : "q", p->dim, p->value_dim);
}

static fm_status check_dtypes(const fm_dense_problem *p) {
  const char *q = fm_dtype_name(p->q.dtype);
  const char *k = fm_dtype_name(p->k.dtype);
  if (p->k.dtype != p->q.dtype && (p->q.dtype == FM_E4M3 || !fm_is_fp8(p->k.dtype)))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "k: expected the dtype of q, %s, or FP8 under a 16-bit q, got %s", q, k);
  if (p->v.dtype != p->k.dtype)
    return fm_fail(FM_INVALID_ARGUMENT, "v: expected the dtype of k, %s, got %s", k,
                   fm_dtype_name(p->v.dtype));
  if (p->out.dtype != p->q.dtype && p->q.dtype != FM_E4M3)
    return fm_fail(FM_INVALID_ARGUMENT, "out: expected the dtype of q, %s, got %s", q,
                   fm_dtype_name(p->out.dtype));
  if (p->q_scale.dtype != FM_DTYPE_NONE && p->q.dtype != FM_E4M3)
    return fm_fail(FM_INVALID_ARGUMENT, "q_scale: expected none for a q of %s, got a tensor", q);
  if (p->fp8_probabilities && p->q.dtype != FM_E4M3)
    return fm_fail(FM_INVALID_ARGUMENT, "fp8_probabilities: expected a q of e4m3, got %s", q);
  if (p->kv_scales.dtype != FM_DTYPE_NONE && !fm_is_fp8(p->k.dtype))
    return fm_fail(FM_INVALID_ARGUMENT, "kv_scales: expected none for a k of %s, got a tensor", k);
  return FM_OK;
}

/* Gives [S, Hkv, D] the strides of S pages of one key. */
static void add_page_dimension(fm_view *cache) {
  cache->stride[3] = cache->stride[2];
  cache->stride[2] = cache->stride[1];
  cache->stride[1] = 0;
}

/* All the tensors but those that divide the rows and the keys among the sequences. */
static fm_status check_operands(const arguments *args, fm_checker *checker, fm_dim *t,
                                fm_dense_problem *p) {
  const bool flat = args->k.ndim == 3;
  fm_dim h = FM_DIM("Hq", 0, 4096);
  fm_dim kv_h = FM_DIM("Hkv", 1, 4096);
  fm_dim d = FM_DIM("D", 1, INT32_MAX);
  fm_dim v = FM_DIM("V", 1, INT32_MAX);
  fm_dim pages = FM_DIM(flat ? "S" : "pages", 0, FM_MAX_ROWS);
  fm_dim page_size = FM_DIM("page_size", 0, FM_MAX_ROWS);
  fm_dim one = {.name = "1", .size = 1, .source = "its one scale"};
  fm_dim pair = {.name = "2", .size = 2, .source = "k and v"};
  const uint32_t any = FM_HALVES | FM_TYPE(FM_E4M3);
  const uint32_t cached = any | FM_TYPE(FM_E5M2);
  const uint32_t f32 = FM_TYPE(FM_F32);
  const uint32_t rows = FM_SPLIT_ROWS | FM_DENSE_ROWS;
  fm_tensor_rule rules[] = {
      {"q", &args->q, &p->q, any, rows, {t, &h, &d}},
      {"k", &args->k, &p->k, cached, FM_DENSE_ROWS, {&pages, &page_size, &kv_h, &d}},
      {"v", &args->v, &p->v, cached, FM_DENSE_ROWS, {&pages, &page_size, &kv_h, &v}},
      {"q_scale",
       &args->q_scale,
       &p->q_scale,
       FM_WIDE_FLOATS,
       FM_OPTIONAL | FM_MAY_BE_SCALAR,
       {&one}},
      {"kv_scales",
       &args->kv_scales,
       &p->kv_scales,
       FM_WIDE_FLOATS,
       FM_OPTIONAL,
       {&pages, &kv_h, &pair}},
      {"sink", &args->sink, &p->sink, FM_WIDE_FLOATS, FM_OPTIONAL, {&h}},
      {"out", &args->out, &p->out, FM_HALVES, FM_OUTPUT | rows, {t, &h, &v}},
      {"lse", &args->lse, &p->lse, f32, FM_OUTPUT | FM_OPTIONAL | FM_SPLIT_ROWS, {t, &h}},
  };
  if (flat) {
    rules[1] = (fm_tensor_rule){"k", &args->k, &p->k, cached, FM_DENSE_ROWS, {&pages, &kv_h, &d}};
    rules[2] = (fm_tensor_rule){"v", &args->v, &p->v, cached, FM_DENSE_ROWS, {&pages, &kv_h, &v}};
    page_size.size = 1;
  }
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  if (flat) {
    add_page_dimension(&p->k);
    add_page_dimension(&p->v);
  }
  p->queries = (int32_t)t->size;
  p->heads = (int32_t)h.size;
  p->kv_heads = (int32_t)kv_h.size;
  p->dim = (int32_t)d.size;
  p->value_dim = (int32_t)v.size;
  p->pages = (int32_t)pages.size;
  p->page_size = (int32_t)page_size.size;
  if (p->heads % p->kv_heads)
    return fm_fail(FM_INVALID_ARGUMENT, "k: expected an Hkv that divides Hq = %d from q, got %d",
                   p->heads, p->kv_heads);
  FM_TRY(check_dtypes(p));
  return check_head_sizes(p);
}

static fm_status choose_paging(const arguments *args, fm_paging *paging) {
  const char *lists = fm_is_given(&args->page_indptr)         ? "page_indptr"
                      : fm_is_given(&args->page_indices)      ? "page_indices"
                      : fm_is_given(&args->last_page_lengths) ? "last_page_lengths"
                                                              : NULL;
  const char *lengths = fm_is_given(&args->block_table)  ? "block_table"
                        : fm_is_given(&args->kv_lengths) ? "kv_lengths"
                                                         : NULL;
  const char *offsets = fm_is_given(&args->kv_offsets) ? "kv_offsets" : NULL;
  if ((lengths != NULL) + (lists != NULL) + (offsets != NULL) > 1)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected one way of finding keys, got %s as well",
                   offsets ? offsets : lists, lengths ? lengths : lists);
  *paging = lists                             ? FM_PAGES_BY_LISTS
            : offsets                         ? FM_PAGES_BY_OFFSETS
            : fm_is_given(&args->block_table) ? FM_PAGES_BY_TABLE
                                              : FM_PAGES_IN_ORDER;
  return FM_OK;
}

/* Sets `b` if any of these tensors has it. */
static fm_status check_tables(const arguments *args, fm_checker *checker, fm_dim *b,
                              fm_dense_problem *p) {
  const bool lists = p->paging == FM_PAGES_BY_LISTS;
  const bool table = p->paging == FM_PAGES_BY_TABLE;
  fm_dim ends = FM_DIM("B + 1", 1, FM_MAX_ROWS + 1);
  fm_dim most = FM_DIM(lists ? "entries" : "max_pages", 0, FM_MAX_ROWS);
  const fm_tensor_rule offsets[] = {
      {"q_offsets", &args->q_offsets, &p->q_offsets, FM_INDICES, FM_OPTIONAL, {&ends}},
      {lists ? "page_indptr" : "kv_offsets",
       lists ? &args->page_indptr : &args->kv_offsets,
       &p->key_offsets,
       FM_INDICES,
       lists ? 0 : FM_OPTIONAL,
       {&ends}},
  };
  FM_TRY(fm_check_tensors(checker, offsets, FM_COUNT(offsets)));
  b->size = ends.size - 1;
  b->source = ends.source;
  const fm_tensor_rule of_lists[] = {
      {"page_indices", &args->page_indices, &p->page_numbers, FM_INDICES, 0, {&most}},
      {"last_page_lengths", &args->last_page_lengths, &p->key_lengths, FM_INDICES, 0, {b}},
  };
  const fm_tensor_rule of_table[] = {
      {"block_table", &args->block_table, &p->page_numbers, FM_INDICES, FM_OPTIONAL, {b, &most}},
      {"kv_lengths", &args->kv_lengths, &p->key_lengths, FM_INDICES, table ? 0 : FM_OPTIONAL, {b}},
  };
  FM_TRY(fm_check_tensors(checker, lists ? of_lists : of_table, FM_COUNT(of_table)));
  p->most_pages = most.source ? (int32_t)most.size : p->pages;
  if (fm_max(p->pages, most.size) * p->page_size > FM_MAX_ROWS)
    return fm_fail(FM_UNSUPPORTED, "%s: expected at most 2^30 keys, got %" PRId64 " pages of %d",
                   most.size > p->pages ? most.source : "k", fm_max(p->pages, most.size),
                   p->page_size);
  return FM_OK;
}

static fm_status check_sequences(const arguments *args, fm_checker *checker, const fm_dim *t,
                                 fm_dense_problem *p) {
  fm_dim b = FM_DIM("B", 0, FM_MAX_ROWS);
  FM_TRY(choose_paging(args, &p->paging));
  FM_TRY(check_tables(args, checker, &b, p));
  if (!b.source) {
    b.size = t->groups_source ? fm_min(t->groups, FM_MAX_ROWS) : 1;
    b.source = t->groups_source;
  }
  p->sequences = (int32_t)b.size;
  if (p->q_offsets.dtype == FM_DTYPE_NONE && t->size > 0) {
    if (t->groups_source && t->groups != b.size)
      return fm_fail(FM_INVALID_ARGUMENT, "%s: expected B = %" PRId64 " from %s, got B = %d",
                     b.source, t->groups, t->groups_source, p->sequences);
    if (b.size == 0 || t->size % b.size)
      return fm_fail(FM_INVALID_ARGUMENT,
                     "%s: expected a B that divides T = %d unless q_offsets is given, got B = %d",
                     b.source, p->queries, p->sequences);
  }
  if (p->paging == FM_PAGES_IN_ORDER && b.size > 0) {
    if (p->pages % b.size)
      return fm_fail(FM_INVALID_ARGUMENT,
                     "k: expected as many pages for each of the B = %d sequences of %s, got %d",
                     p->sequences, b.source, p->pages);
    p->most_pages = p->pages / p->sequences;
  }
  if (p->page_size == 0) { /* kernels divide by it */
    p->page_size = 1;
    p->pages = p->most_pages = 0;
  }
  return FM_OK;
}

/* Up to half of FLT_MAX, because kernels multiply it by log2(e). */
static fm_status check_factor(const char *name, double value) {
  if (value == 0 || (value >= FLT_MIN && value <= FLT_MAX / 2))
    return FM_OK;
  return fm_fail(FM_INVALID_ARGUMENT, "%s: expected 0 or a positive, finite fp32 number, got %g",
                 name, value);
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  arguments args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_paged_attention_args, batch_invariant)));
  fm_dense_problem *p = problem;
  *p = (fm_dense_problem){.causal = args.causal != 0,
                          .batch_invariant = args.batch_invariant != 0,
                          .fp8_probabilities = args.fp8_probabilities != 0};
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  FM_TRY(check_operands(&args, checker, &t, p));
  FM_TRY(check_sequences(&args, checker, &t, p));
  FM_TRY(check_factor("scale", args.scale));
  FM_TRY(check_factor("soft_cap", args.soft_cap));
  if (args.window < 0)
    return fm_fail(FM_INVALID_ARGUMENT, "window: expected 0 or more, got %" PRId64, args.window);
  if (args.window_after < 0 || (args.window_after && p->causal))
    return fm_fail(FM_INVALID_ARGUMENT, "window_after: expected 0%s, got %" PRId64,
                   p->causal ? " with causal" : " or more", args.window_after);
  p->window_after =
      args.window_after || p->causal ? (int32_t)fm_min(args.window_after, INT32_MAX) : INT32_MAX;
  p->scale = (float)(args.scale == 0 ? 1 / sqrt(p->dim) : args.scale);
  p->soft_cap = (float)args.soft_cap;
  p->window = args.window == 0 ? INT32_MAX : (int32_t)fm_min(args.window, INT32_MAX);
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_SM90(fm_latent_attention_sm90)    //
        FM_IF_SM90(fm_paged_attention_sm90) //
        FM_IF_GPU(fm_paged_attention_gpu)   //
        FM_CPU_KERNELS(fm_paged_attention)  //
        & fm_paged_attention_reference,
    NULL,
};
static const fm_operation attention = {"fm_paged_attention", check, kernels};

fm_status fm_paged_attention(const fm_paged_attention_args *args, const fm_context *context) {
  fm_dense_problem problem;
  return fm_dispatch_run(&attention, args, context, &problem);
}

fm_status fm_paged_attention_workspace(const fm_paged_attention_args *args,
                                       const fm_context *context, size_t *bytes) {
  fm_dense_problem problem;
  return fm_dispatch_workspace(&attention, args, context, &problem, bytes);
}

fm_status fm_paged_attention_kernel(const fm_paged_attention_args *args, const fm_context *context,
                                    const char **name) {
  fm_dense_problem problem;
  return fm_dispatch_kernel(&attention, args, context, &problem, name);
}
