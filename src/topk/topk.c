#include "topk/topk.h"

#include "core/batch.h"

#include <fulmen/topk.h>
#include <inttypes.h>

#define MATRIX_OUTPUT (FM_OUTPUT | FM_DENSE_ROWS)

typedef struct sizes {
  fm_dim r, n, k;
} sizes;

/* Starts the problem from the matrix to select in, which sets R and N. */
static fm_status check_matrix(const char *name, const fm_tensor *x, fm_checker *checker,
                              fm_topk_problem *p, sizes *s) {
  *s = (sizes){FM_DIM("R", 0, FM_MAX_ROWS), FM_DIM("N", 0, FM_MAX_ROWS),
               FM_DIM("k", 0, FM_MAX_ROWS)};
  *p = (fm_topk_problem){.temperature = 1};
  const fm_tensor_rule rule = {name, x, &p->x, FM_WIDE_FLOATS, FM_DENSE_ROWS, {&s->r, &s->n}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  p->rows = (int32_t)s->r.size;
  p->width = p->longest = (int32_t)s->n.size;
  return FM_OK;
}

/* Also sets k. */
static fm_status check_selection(const fm_tensor *lengths, const fm_tensor *indices,
                                 fm_checker *checker, fm_topk_problem *p, sizes *s) {
  const fm_tensor_rule rules[] = {
      {"lengths", lengths, &p->lengths, FM_INDICES, FM_OPTIONAL, {&s->r}},
      {"indices", indices, &p->indices, FM_TYPE(FM_I32), MATRIX_OUTPUT, {&s->r, &s->k}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  p->k = (int32_t)s->k.size;
  return FM_OK;
}

static fm_status check_table(const fm_topk_args *args, fm_checker *checker, fm_topk_problem *p,
                             sizes *s) {
  if (!fm_is_given(&args->block_table) && !fm_is_given(&args->sequences) && !args->page_size)
    return FM_OK;
  if (args->page_size < 1 || args->page_size > FM_MAX_ROWS)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "page_size: expected from 1 to 2^30 with a block table, got %" PRId64,
                   args->page_size);
  fm_page_table *table = &p->table;
  fm_dim b = FM_DIM("B", 0, FM_MAX_ROWS);
  int32_t capacity;
  FM_TRY(fm_check_block_table(checker, "block_table", &args->block_table, &b,
                              (int32_t)args->page_size, table, &capacity));
  const fm_tensor_rule rule = {"sequences", &args->sequences, &table->sequences,
                               FM_INDICES,  FM_OPTIONAL,      {&s->r}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  p->longest = (int32_t)fm_min(p->width, capacity);
  p->slots = true;
  return fm_check_grouping("block_table", b.size, &s->r, table);
}

static fm_status check_topk(const void *given, fm_checker *checker, void *problem) {
  fm_topk_args args;
  FM_TRY(
      fm_read_struct("args", given, &args, sizeof args, FM_SIZE_THROUGH(fm_topk_args, smallest)));
  fm_topk_problem *p = problem;
  sizes s;
  FM_TRY(check_matrix("x", &args.x, checker, p, &s));
  FM_TRY(check_selection(&args.lengths, &args.indices, checker, p, &s));
  p->sorted = args.sorted != 0;
  p->smallest = args.smallest != 0;
  p->relative = args.relative != 0;
  const uint32_t dtype = FM_TYPE(args.x.dtype);
  const fm_tensor_rule rules[] = {
      {"values", &args.values, &p->values, dtype, MATRIX_OUTPUT | FM_OPTIONAL, {&s.r, &s.k}},
      {"starts", &args.starts, &p->starts, FM_INDICES, FM_OPTIONAL, {&s.r}},
      {"ends", &args.ends, &p->ends, FM_INDICES, FM_OPTIONAL, {&s.r}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  return check_table(&args, checker, p, &s);
}

static fm_status check_logprobs(const void *given, fm_checker *checker, void *problem) {
  fm_topk_logprobs_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_topk_logprobs_args, sorted)));
  fm_topk_problem *p = problem;
  sizes s;
  FM_TRY(check_matrix("logits", &args.logits, checker, p, &s));
  FM_TRY(check_selection(&args.lengths, &args.indices, checker, p, &s));
  if (fm_usable_temperature(args.temperature))
    p->temperature = (float)args.temperature;
  else if (args.temperature != 0)
    return fm_fail(FM_INVALID_ARGUMENT, "temperature: expected 0 or from 2^-64 to 2^64, got %g",
                   args.temperature);
  p->sorted = args.sorted != 0;
  p->logprobs = true;
  const uint32_t f32 = FM_TYPE(FM_F32);
  const fm_tensor_rule rules[] = {
      {"temperatures", &args.temperatures, &p->temperatures, FM_WIDE_FLOATS, FM_OPTIONAL, {&s.r}},
      {"logprobs", &args.logprobs, &p->values, f32, MATRIX_OUTPUT, {&s.r, &s.k}},
      {"lse", &args.lse, &p->lse, f32, FM_OUTPUT | FM_OPTIONAL, {&s.r}},
  };
  return fm_check_tensors(checker, rules, FM_COUNT(rules));
}

static fm_status check_argsort(const void *given, fm_checker *checker, void *problem) {
  fm_argsort_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_argsort_args, descending)));
  fm_topk_problem *p = problem;
  sizes s;
  FM_TRY(check_matrix("x", &args.x, checker, p, &s));
  p->k = p->width;
  p->sorted = true;
  p->smallest = !args.descending;
  const fm_tensor_rule rules[] = {
      {"indices", &args.indices, &p->indices, FM_TYPE(FM_I32), MATRIX_OUTPUT, {&s.r, &s.n}},
  };
  return fm_check_tensors(checker, rules, FM_COUNT(rules));
}

#define KERNELS(stem) {FM_IF_GPU(stem##_gpu) FM_CPU_KERNELS(stem) & stem##_reference, NULL}

static const fm_kernel *const topk_kernels[] = {
    FM_IF_SM90(fm_topk_sm90_if_faster) //
        FM_IF_GPU(fm_topk_gpu)         //
        FM_IF_SM90(fm_topk_sm90)       // only if forced
        FM_CPU_KERNELS(fm_topk)        //
        & fm_topk_reference,
    NULL,
};
static const fm_kernel *const logprobs_kernels[] = KERNELS(fm_topk_logprobs);
static const fm_kernel *const argsort_kernels[] = KERNELS(fm_argsort);
static const fm_operation topk = {"fm_topk", check_topk, topk_kernels};
static const fm_operation logprobs = {"fm_topk_logprobs", check_logprobs, logprobs_kernels};
static const fm_operation argsort = {"fm_argsort", check_argsort, argsort_kernels};

fm_status fm_topk(const fm_topk_args *args, const fm_context *context) {
  fm_topk_problem problem;
  return fm_dispatch_run(&topk, args, context, &problem);
}

fm_status fm_topk_workspace(const fm_topk_args *args, const fm_context *context, size_t *bytes) {
  fm_topk_problem problem;
  return fm_dispatch_workspace(&topk, args, context, &problem, bytes);
}

fm_status fm_topk_kernel(const fm_topk_args *args, const fm_context *context, const char **name) {
  fm_topk_problem problem;
  return fm_dispatch_kernel(&topk, args, context, &problem, name);
}

fm_status fm_topk_logprobs(const fm_topk_logprobs_args *args, const fm_context *context) {
  fm_topk_problem problem;
  return fm_dispatch_run(&logprobs, args, context, &problem);
}

fm_status fm_topk_logprobs_workspace(const fm_topk_logprobs_args *args, const fm_context *context,
                                     size_t *bytes) {
  fm_topk_problem problem;
  return fm_dispatch_workspace(&logprobs, args, context, &problem, bytes);
}

fm_status fm_topk_logprobs_kernel(const fm_topk_logprobs_args *args, const fm_context *context,
                                  const char **name) {
  fm_topk_problem problem;
  return fm_dispatch_kernel(&logprobs, args, context, &problem, name);
}

fm_status fm_argsort(const fm_argsort_args *args, const fm_context *context) {
  fm_topk_problem problem;
  return fm_dispatch_run(&argsort, args, context, &problem);
}

fm_status fm_argsort_workspace(const fm_argsort_args *args, const fm_context *context,
                               size_t *bytes) {
  fm_topk_problem problem;
  return fm_dispatch_workspace(&argsort, args, context, &problem, bytes);
}

fm_status fm_argsort_kernel(const fm_argsort_args *args, const fm_context *context,
                            const char **name) {
  fm_topk_problem problem;
  return fm_dispatch_kernel(&argsort, args, context, &problem, name);
}
