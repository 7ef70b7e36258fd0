/* What the kernels of the block-scaled matrix product share. */
#ifndef FM_GEMM_GEMM_H
#define FM_GEMM_GEMM_H

#include "core/dispatch.h"
#include "gemm/chunks.h"
#include "quant/operand.h"

FM_BEGIN_C

typedef enum fm_gemm_grouping {
  FM_GEMM_UNGROUPED,
  FM_GEMM_ROW_GROUPS,
  FM_GEMM_GROUP_ENDS,
  FM_GEMM_GROUP_COUNTS
} fm_gemm_grouping;

/* Kernels see m, n and groups of at least 1. k may be 0, and then `values` is NULL. */
typedef struct fm_gemm_problem {
  fm_operand_view a, b;
  fm_view bias;        /* [G, N]; dtype FM_DTYPE_NONE if absent */
  fm_view group_table; /* whichever of row_groups, group_ends and group_counts came */
  fm_view out;         /* [G, M, N]; stride[0] is 0 unless the grouping is by counts */
  fm_gemm_grouping grouping;
  int32_t groups, m, n, k;
  int32_t expected_rows; /* from 1 to m */
  bool accumulate, batch_invariant, zero_skipped;
  fm_gemm_chunks chunks;
} fm_gemm_problem;

/* Entry `group` of group_ends or group_counts, clamped; 0 for the end of group -1. */
FM_INLINE int32_t fm_gemm_group_limit(const fm_gemm_problem *p, int64_t group) {
  return group < 0 ? 0 : (int32_t)fm_length_or(&p->group_table, group, p->m, p->m);
}

/* How many matrices a and out have. */
FM_INLINE int32_t fm_gemm_slabs(const fm_gemm_problem *p) {
  return p->grouping == FM_GEMM_GROUP_COUNTS ? p->groups : 1;
}

/* The group that a row of matrix `slab` of a takes, or -1. */
FM_INLINE int32_t fm_gemm_group_of(const fm_gemm_problem *p, int32_t slab, int64_t row) {
  if (p->grouping == FM_GEMM_UNGROUPED)
    return 0;
  if (p->grouping == FM_GEMM_GROUP_COUNTS)
    return row < fm_gemm_group_limit(p, slab) ? slab : -1;
  if (p->grouping == FM_GEMM_ROW_GROUPS) {
    const int32_t id = fm_index_at(&p->group_table, row, 0);
    return id >= 0 && id < p->groups ? id : -1;
  }
  int32_t first = -1; /* that ends past the row; ends need not rise, so no bisection finds it */
#ifdef __CUDA_ARCH__
#pragma unroll 1 /* less code to fetch for the short kernels that hold it */
#endif
  for (int32_t group = p->groups - 1; group >= 0; group--)
    first = fm_gemm_group_limit(p, group) > row ? group : first;
  return first;
}

/* 0 without a bias. */
FM_INLINE float fm_gemm_bias(const fm_gemm_problem *p, int64_t group, int64_t column) {
  return fm_float_or(&p->bias, group, column, 0);
}

/* The start of a row of out; `group` may be the group that it takes, whatever the grouping. */
FM_INLINE void *fm_gemm_out_row(const fm_gemm_problem *p, int64_t group, int64_t row) {
  return fm_at(&p->out, group, row);
}

/* Adds the bias, then what out holds if the call accumulates, and stores the result. */
FM_INLINE void fm_gemm_epilogue(const fm_gemm_problem *p, int64_t group, int64_t row,
                                int64_t column, float sum) {
  void *out = fm_gemm_out_row(p, group, row);
  sum += fm_gemm_bias(p, group, column);
  if (p->accumulate)
    sum += fm_load_wide(out, p->out.dtype, column);
  fm_store_float(out, p->out.dtype, column, sum);
}

/* Writes NaN to columns `first`, `first` + `step` and so on of a row, counted through all slabs.
 * All results are poisoned so once a chunk is late. */
FM_INLINE void fm_gemm_poison_row(const fm_gemm_problem *p, int64_t number, int first, int step) {
  const int32_t group = fm_gemm_group_of(p, (int32_t)(number / p->m), number % p->m);
  for (int64_t column = first; group >= 0 && column < p->n; column += step)
    fm_store_float(fm_gemm_out_row(p, group, number % p->m), p->out.dtype, column, NAN);
}

/* A row of out, counted through all slabs, if it takes no matrix; otherwise NULL. */
FM_INLINE void *fm_gemm_skipped_row(const fm_gemm_problem *p, int64_t number) {
  const int32_t slab = (int32_t)fm_quotient(number, p->m);
  const int64_t row = number - (int64_t)slab * p->m;
  return fm_gemm_group_of(p, slab, row) < 0 ? fm_gemm_out_row(p, slab, row) : NULL;
}

static inline void fm_gemm_poison_if_late(const fm_gemm_problem *p) {
  if (p->chunks.late && *p->chunks.late)
    for (int64_t number = 0; number < (int64_t)fm_gemm_slabs(p) * p->m; number++)
      fm_gemm_poison_row(p, number, 0, 1);
}

/* For an operation that holds a product. The public functions size and run one. */
fm_status fm_check_gemm(const fm_gemm_args *given, fm_checker *checker, fm_gemm_problem *p);

extern const fm_kernel fm_gemm_reference, fm_gemm_gpu, fm_gemm_sm90, fm_gemm_sm90_usual,
    fm_gemm_fine_sm90, fm_gemm_mixed_sm90, fm_gemm_fp4_rows_sm90, fm_gemm_cublaslt,
    fm_zero_skipped_gpu;
FM_DECLARE_CPU_KERNELS(fm_gemm);

FM_END_C

#endif
