#include "gemm/gemm.h"

#include "cpu/parallel.h"
#include "gemm/matmul.h"

#include <inttypes.h>

typedef struct sizes {
  fm_dim g, m, n, k;
} sizes;

static fm_status choose_grouping(const fm_gemm_args *args, fm_gemm_grouping *grouping) {
  const fm_tensor *const tables[] = {&args->row_groups, &args->group_ends, &args->group_counts};
  const fm_gemm_grouping kinds[] = {FM_GEMM_ROW_GROUPS, FM_GEMM_GROUP_ENDS, FM_GEMM_GROUP_COUNTS};
  int given = 0;
  for (size_t i = 0; i < FM_COUNT(tables); i++)
    if (fm_is_given(tables[i])) {
      *grouping = kinds[i];
      given++;
    }
  const int matrix_dims = args->b.layout == FM_LAYOUT_PLAIN ? 2 : 3;
  const bool known = args->b.layout == FM_LAYOUT_PLAIN || args->b.layout == FM_LAYOUT_TILES_1;
  if (given > 1 || (given == 0 && known && args->b.values.ndim == matrix_dims + 1))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "row_groups, group_ends, group_counts: expected one of them if b.values has "
                   "groups and otherwise none, got %d",
                   given);
  return FM_OK;
}

/* Makes a [B, T, K] that is no stack of groups [B * T, K]. Its matrices must not share a block. */
static fm_status fold_batch(fm_operand *a, fm_dim *m) {
  const int64_t rows = a->values.shape[1];
  FM_TRY(fm_blame(fm_fold_rows(&a->values, "a.values", m), "a.values"));
  if (a->scales.ndim != 3)
    return FM_OK;
  if (a->block_rows == 0 && a->scales.shape[0] > 1 && rows > 0)
    a->block_rows = rows;
  if (a->block_rows > 0 && rows % a->block_rows && m->groups > 1)
    return fm_fail(FM_UNSUPPORTED,
                   "a.block_rows: expected one that divides the %" PRId64
                   " rows of each matrix of the batch, got %" PRId64,
                   rows, a->block_rows);
  return fm_blame(fm_fold_rows(&a->scales, "a.scales", m), "a.scales");
}

static fm_status check_global_scale(fm_checker *checker, const fm_operand_rule *rule,
                                    const char *name, const fm_tensor *tensor) {
  fm_view global;
  FM_TRY(fm_check_global_scale(checker, rule, name, tensor, &global));
  fm_fold_fine_scales(rule->checked, &global);
  return FM_OK;
}

/* out comes before b, whose tiles do not tell N. */
static fm_status check_tensors(const fm_gemm_args *args, fm_checker *checker, sizes *s,
                               fm_gemm_problem *p) {
  const bool grouped = p->grouping != FM_GEMM_UNGROUPED;
  const bool by_counts = p->grouping == FM_GEMM_GROUP_COUNTS;
  const fm_operand_rule a = {
      FM_OPERAND_OF(args, a), &p->a, FM_GEMM_A_TYPES, 0, by_counts ? &s->g : NULL, &s->m, &s->k};
  const fm_operand_rule b = {
      FM_OPERAND_OF(args, b), &p->b, FM_GEMM_B_TYPES, 0, grouped ? &s->g : NULL, &s->n, &s->k};
  const fm_tensor_rule out = {"out",
                              &args->out,
                              &p->out,
                              FM_WIDE_FLOATS,
                              FM_OUTPUT | FM_DENSE_ROWS | (by_counts ? 0 : FM_SPLIT_ROWS),
                              {&s->m, &s->n}};
  const fm_tensor_rule bias = {"bias", &args->bias, &p->bias, FM_WIDE_FLOATS, FM_OPTIONAL, {&s->n}};
  const fm_tensor_rule tables[] = {
      [FM_GEMM_ROW_GROUPS] =
          {"row_groups", &args->row_groups, &p->group_table, FM_INDICES, FM_SPLIT_ROWS, {&s->m}},
      [FM_GEMM_GROUP_ENDS] =
          {"group_ends", &args->group_ends, &p->group_table, FM_INDICES, 0, {&s->g}},
      [FM_GEMM_GROUP_COUNTS] =
          {"group_counts", &args->group_counts, &p->group_table, FM_INDICES, 0, {&s->g}},
  };
  FM_TRY(fm_check_operand(checker, &a));
  FM_TRY(fm_check_grouped(checker, a.groups, out));
  FM_TRY(fm_check_operand(checker, &b));
  FM_TRY(check_global_scale(checker, &a, "a_global_scale", &args->a_global_scale));
  FM_TRY(check_global_scale(checker, &b, "b_global_scale", &args->b_global_scale));
  FM_TRY(fm_check_zero_points(checker, &b, "b_zero_points", &args->b_zero_points));
  FM_TRY(fm_check_grouped(checker, b.groups, bias));
  return grouped ? fm_check_tensors(checker, &tables[p->grouping], 1) : FM_OK;
}

fm_status fm_check_gemm(const fm_gemm_args *given, fm_checker *checker, fm_gemm_problem *p) {
  fm_gemm_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_gemm_args, batch_invariant)));
  *p = (fm_gemm_problem){.accumulate = args.accumulate != 0,
                         .batch_invariant = args.batch_invariant != 0,
                         .zero_skipped = args.zero_skipped != 0};
  sizes s = {FM_DIM("G", 0, FM_GEMM_MAX_GROUPS), FM_DIM("M", 0, FM_MAX_ROWS),
             FM_DIM("N", 0, FM_MAX_ROWS), FM_DIM("K", 0, FM_MAX_ROWS)};
  s.g.size = 1;
  FM_TRY(choose_grouping(&args, &p->grouping));
  if (p->grouping != FM_GEMM_GROUP_COUNTS && args.a.values.ndim == 3 && !args.a.layout)
    FM_TRY(fold_batch(&args.a, &s.m));
  FM_TRY(check_tensors(&args, checker, &s, p));
  if ((FM_TYPE(args.a.values.dtype) | FM_TYPE(args.b.values.dtype)) == FM_HALVES)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "b.values: expected a's dtype, %s, or a narrower one, got %s",
                   fm_dtype_name(args.a.values.dtype), fm_dtype_name(args.b.values.dtype));
  FM_TRY(fm_check_group_total(&s.g, &s.m));
  FM_TRY(fm_check_group_total(&s.g, &s.n));
  if (args.expected_rows < 0)
    return fm_fail(FM_INVALID_ARGUMENT, "expected_rows: expected 0 or more, got %" PRId64,
                   args.expected_rows);
  if (p->zero_skipped && (p->accumulate || !s.g.size))
    return fm_fail(FM_INVALID_ARGUMENT, "zero_skipped: expected 0 with %s",
                   p->accumulate ? "accumulate" : "a G of 0");
  const int64_t rows = (p->grouping == FM_GEMM_GROUP_COUNTS ? s.g.size : 1) * s.m.size;
  FM_TRY(fm_check_chunks(&args, checker, rows, p->grouping != FM_GEMM_UNGROUPED, &p->chunks));
  const bool only_waits = fm_is_given(&args.late_chunk) && (!rows || !s.n.size);
  if (s.g.size == 0 || only_waits) /* no result is written, so no kernel runs */
    checker->count = 0;
  p->groups = (int32_t)s.g.size;
  p->m = (int32_t)s.m.size;
  p->n = (int32_t)s.n.size;
  p->k = (int32_t)s.k.size;
  const int64_t usual = p->grouping == FM_GEMM_GROUP_COUNTS ? p->m : p->m / fm_max(p->groups, 1);
  p->expected_rows =
      (int32_t)fm_max(fm_min(args.expected_rows ? args.expected_rows : usual, p->m), 1);
  return FM_OK;
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  return fm_check_gemm(given, checker, problem);
}

static const fm_kernel *const kernels[] = {
    &fm_gemm_cublaslt,                    //
    FM_IF_SM90(fm_gemm_sm90_usual)        //
        FM_IF_SM90(fm_gemm_mixed_sm90)    //
        FM_IF_SM90(fm_gemm_fine_sm90)     //
        FM_IF_SM90(fm_gemm_fp4_rows_sm90) //
        FM_IF_SM90(fm_gemm_sm90)          //
        FM_IF_GPU(fm_gemm_gpu)            //
        FM_CPU_KERNELS(fm_gemm)           //
        & fm_gemm_reference,
    NULL,
};

/* cuBLASLt knows no budget of SMs. */
static const fm_operation *gemm_for(const fm_context *context) {
  static const fm_operation automatic = {"fm_gemm", check, kernels};
  static const fm_operation own = {"fm_gemm", check, kernels + 1};
  const bool has_budget =
      context && context->struct_size >= FM_SIZE_THROUGH(fm_context, max_sms) && context->max_sms;
  return fm_forces_backend(context) || has_budget ? &own : &automatic;
}

enum { ZEROED_ROWS = 256 }; /* in a task */

static void zero_rows(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_gemm_problem *p = problem;
  const int64_t end = fm_min((task + 1) * ZEROED_ROWS, (int64_t)fm_gemm_slabs(p) * p->m);
  for (int64_t number = task * ZEROED_ROWS; number < end; number++) {
    void *row = fm_gemm_skipped_row(p, number);
    if (row)
      memset(row, 0, (size_t)p->n * p->out.element_size);
  }
}

static fm_status zero_skipped(const void *problem, const fm_exec *exec) {
  static const fm_kernel *const on_gpu[] = {FM_IF_GPU(fm_zero_skipped_gpu) NULL};
  const fm_gemm_problem *p = problem;
  if (on_gpu[0] && exec->context.device_type != FM_DEVICE_CPU)
    return on_gpu[0]->run(p, exec);
  fm_parallel_for(exec, fm_ceil_div((int64_t)fm_gemm_slabs(p) * p->m, ZEROED_ROWS), zero_rows, p);
  return FM_OK;
}

static const fm_kernel *const zeroing_kernels[] =
    FM_COMPOSED_KERNELS("zero_skipped", NULL, NULL, zero_skipped);
static const fm_operation zeroing = {"fm_gemm", check, zeroing_kernels};

fm_status fm_gemm(const fm_gemm_args *args, const fm_context *context) {
  fm_gemm_problem problem;
  FM_TRY(fm_dispatch_run(gemm_for(context), args, context, &problem));
  return problem.zero_skipped ? fm_dispatch_run(&zeroing, args, context, &problem) : FM_OK;
}

fm_status fm_gemm_workspace(const fm_gemm_args *args, const fm_context *context, size_t *bytes) {
  fm_gemm_problem problem;
  return fm_dispatch_workspace(gemm_for(context), args, context, &problem, bytes);
}

fm_status fm_gemm_kernel(const fm_gemm_args *args, const fm_context *context, const char **name) {
  fm_gemm_problem problem;
  return fm_dispatch_kernel(gemm_for(context), args, context, &problem, name);
}
