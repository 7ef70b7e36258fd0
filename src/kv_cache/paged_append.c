#include "kv_cache/paged_append.h"

#include <fulmen/paged_append.h>
#include <inttypes.h>

enum { MAX_HEADS = 4096, MAX_WIDTH = 1024 };
#define MAX_TOKEN_HEADS ((int64_t)1 << 32)

/* Of the two caches. */
typedef struct extent {
  fm_dim pages, page_size, heads;
} extent;

static fm_status check_cache(fm_checker *checker, const char *name, const fm_tensor *tensor,
                             uint32_t dtypes, uint32_t flags, bool flat, extent *e, fm_dim *width,
                             fm_view *cache) {
  const fm_tensor_rule rule = {
      name,
      tensor,
      cache,
      dtypes,
      flags | FM_DENSE_ROWS,
      {&e->pages, flat ? &e->heads : &e->page_size, flat ? width : &e->heads, flat ? NULL : width}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  if (flat) {
    cache->stride[2] = cache->stride[1];
    cache->stride[1] = 0;
  }
  if (e->pages.size * e->page_size.size > FM_MAX_ROWS)
    return fm_fail(FM_UNSUPPORTED,
                   "%s: expected at most 2^30 rows, got %" PRId64 " pages of %" PRId64, name,
                   e->pages.size, e->page_size.size);
  return FM_OK;
}

static fm_status check_scales(const fm_paged_append_args *args, fm_checker *checker, extent *e,
                              fm_paged_append_problem *p) {
  const bool given = fm_is_given(&args->kv_scales);
  if (given && !fm_is_fp8(args->k_cache.dtype))
    return fm_fail(FM_INVALID_ARGUMENT, "kv_scales: expected none for caches of %s, got a tensor",
                   fm_dtype_name(args->k_cache.dtype));
  if (given && !args->fixed_scales && args->k_cache.dtype == FM_E5M2)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "fixed_scales: expected to be set for caches of e5m2, got 0");
  p->maintains_scales = given && !args->fixed_scales && p->tokens > 0;
  fm_dim pair = {.name = "2", .size = 2, .source = "k and v"};
  fm_view scales;
  const fm_tensor_rule rules[] = {
      {"kv_scales",
       &args->kv_scales,
       &scales,
       args->fixed_scales ? FM_WIDE_FLOATS : FM_TYPE(FM_F32),
       FM_OPTIONAL | (p->maintains_scales ? FM_OUTPUT : 0),
       {&e->pages, &e->heads, &pair}},
      {"live_rows", &args->live_rows, &p->live_rows, FM_INDICES, FM_OPTIONAL, {&e->pages}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  if (given && !args->fixed_scales && p->page_size > 1 && !fm_is_given(&args->live_rows))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "live_rows: expected a tensor [pages] with kv_scales that are not fixed, to say "
                   "how many rows of each page must keep their values, got none");
  p->sides[0].scales = p->sides[1].scales = scales;
  if (scales.data)
    p->sides[1].scales.data = (char *)scales.data + scales.stride[2] * scales.element_size;
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_paged_append_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_paged_append_args, fixed_scales)));
  fm_paged_append_problem *p = problem;
  fm_append_side *k = &p->sides[0];
  fm_append_side *v = &p->sides[1];
  const bool flat = args.k_cache.ndim == 3;
  extent e = {FM_DIM(flat ? "S" : "pages", 0, FM_MAX_ROWS),
              {.name = "page_size", .most = FM_MAX_ROWS, .size = 1},
              FM_DIM("Hkv", 1, MAX_HEADS)};
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim k_width = FM_DIM("D", 1, MAX_WIDTH);
  fm_dim v_width = FM_DIM("V", 1, MAX_WIDTH);
  const uint32_t rows = FM_SPLIT_ROWS | FM_DENSE_ROWS;
  const fm_tensor_rule rules[] = {
      {"k", &args.k, &k->x, FM_WIDE_FLOATS, rows, {&t, &e.heads, &k_width}},
      {"v", &args.v, &v->x, FM_TYPE(args.k.dtype), rows, {&t, &e.heads, &v_width}},
      {"slots", &args.slots, &p->slots, FM_INDICES, FM_SPLIT_ROWS, {&t}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  if (t.size * e.heads.size > MAX_TOKEN_HEADS)
    return fm_fail(FM_UNSUPPORTED, "k: expected T * Hkv at most 2^32, got %" PRId64 " * %" PRId64,
                   t.size, e.heads.size);
  /* With no tokens the caches are no outputs, so that no kernel runs. */
  const uint32_t written = t.size ? FM_OUTPUT : 0;
  FM_TRY(check_cache(checker, "k_cache", &args.k_cache,
                     FM_TYPE(FM_BF16) | FM_TYPE(FM_F16) | FM_TYPE(FM_E4M3) | FM_TYPE(FM_E5M2),
                     written, flat, &e, &k_width, &k->cache));
  FM_TRY(check_cache(checker, "v_cache", &args.v_cache, FM_TYPE(args.k_cache.dtype), written, flat,
                     &e, &v_width, &v->cache));
  k->width = (int32_t)k_width.size;
  v->width = (int32_t)v_width.size;
  p->tokens = (int32_t)t.size;
  p->heads = (int32_t)e.heads.size;
  p->pages = (int32_t)e.pages.size;
  p->page_size = (int32_t)e.page_size.size;
  return check_scales(&args, checker, &e, p);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_paged_append_gpu)      //
        FM_CPU_KERNELS(fm_paged_append) //
        & fm_paged_append_reference,
    NULL,
};
static const fm_operation append = {"fm_paged_append", check, kernels};

fm_status fm_paged_append(const fm_paged_append_args *args, const fm_context *context) {
  fm_paged_append_problem problem;
  return fm_dispatch_run(&append, args, context, &problem);
}

fm_status fm_paged_append_workspace(const fm_paged_append_args *args, const fm_context *context,
                                    size_t *bytes) {
  fm_paged_append_problem problem;
  return fm_dispatch_workspace(&append, args, context, &problem, bytes);
}

fm_status fm_paged_append_kernel(const fm_paged_append_args *args, const fm_context *context,
                                 const char **name) {
  fm_paged_append_problem problem;
  return fm_dispatch_kernel(&append, args, context, &problem, name);
}
