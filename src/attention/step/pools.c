#include "attention/step/pools.h"

#include "core/numbers.h"

#include <fulmen/step.h>

static fm_status check_table(const fm_expand_pools_args *args, fm_checker *checker,
                             fm_pools_problem *p, fm_dim *t) {
  if (!fm_is_given(&args->block_table) && !fm_is_given(&args->sequences) && !args->page_size) {
    p->table = (fm_page_table){.sequence_count = 1, .queries_per_sequence = FM_MAX_ROWS};
    p->capacity = FM_MAX_ROWS;
    return FM_OK;
  }
  FM_TRY(fm_check_count("page_size", args->page_size, 1, FM_MAX_ROWS));
  fm_dim b = FM_DIM("B", 0, FM_MAX_ROWS);
  FM_TRY(fm_check_block_table(checker, "block_table", &args->block_table, &b,
                              (int32_t)args->page_size, &p->table, &p->capacity));
  const fm_tensor_rule rule = {
      "sequences", &args->sequences, &p->table.sequences, FM_INDICES, FM_SPLIT_ROWS | FM_OPTIONAL,
      {t}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  return fm_check_grouping("block_table", b.size, t, &p->table);
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_expand_pools_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_expand_pools_args, ratio)));
  FM_TRY(fm_check_count("ratio", args.ratio, 1, FM_MAX_ROWS));
  fm_pools_problem *p = problem;
  *p = (fm_pools_problem){.ratio = (int32_t)args.ratio};
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim n = FM_DIM("n", 0, FM_MAX_ROWS);
  fm_dim m = FM_DIM("m", 0, FM_MAX_ROWS);
  const fm_tensor_rule rules[] = {
      {"pools", &args.pools, &p->pools, FM_INDICES, FM_SPLIT_ROWS, {&t, &n}},
      {"positions", &args.positions, &p->positions, FM_INDICES, FM_SPLIT_ROWS, {&t}},
      {"indices",
       &args.indices,
       &p->indices,
       FM_TYPE(FM_I32),
       FM_SPLIT_ROWS | FM_OUTPUT | FM_DENSE_ROWS,
       {&t, &m}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  if (m.size / args.ratio != n.size)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "indices: expected m from %" PRId64 " to %" PRId64 " for %" PRId64
                   " pools, got %" PRId64,
                   n.size * args.ratio, (n.size + 1) * args.ratio - 1, n.size, m.size);
  p->tokens = (int32_t)t.size;
  p->count = (int32_t)n.size;
  p->width = (int32_t)m.size;
  return check_table(&args, checker, p, &t);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_expand_pools_gpu)      //
        FM_CPU_KERNELS(fm_expand_pools) //
        & fm_expand_pools_reference,
    NULL,
};
static const fm_operation expand_pools = {"fm_expand_pools", check, kernels};

fm_status fm_expand_pools(const fm_expand_pools_args *args, const fm_context *context) {
  fm_pools_problem problem;
  return fm_dispatch_run(&expand_pools, args, context, &problem);
}

fm_status fm_expand_pools_workspace(const fm_expand_pools_args *args, const fm_context *context,
                                    size_t *bytes) {
  fm_pools_problem problem;
  return fm_dispatch_workspace(&expand_pools, args, context, &problem, bytes);
}

fm_status fm_expand_pools_kernel(const fm_expand_pools_args *args, const fm_context *context,
                                 const char **name) {
  fm_pools_problem problem;
  return fm_dispatch_kernel(&expand_pools, args, context, &problem, name);
}
