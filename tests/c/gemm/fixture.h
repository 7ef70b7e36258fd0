#ifndef GEMM_FIXTURE_H
#define GEMM_FIXTURE_H

#include "harness/harness.h"

/* Examples for the tests in core/. */
extern const operation gemm_by_ids_op, gemm_by_counts_op, gemm_pack_op;
/* Both take any call. The second moves only whole matrices of b, as tiles require. */
extern const operation gemm_op, gemm_tiled_op;
extern const operation gemm_chunked_op; /* with signals */

typedef struct operand_kind {
  fm_dtype values, scales;
  int64_t block_rows, block_k;
} operand_kind;

#define FP8_ACTIVATIONS ((operand_kind){FM_E4M3, FM_F32, 1, 128})
#define FP8_WEIGHTS ((operand_kind){FM_E4M3, FM_F32, 128, 128})
#define MXFP4 ((operand_kind){FM_U8, FM_U8, 1, 32})
#define NVFP4 ((operand_kind){FM_U8, FM_E4M3, 1, 16})
#define INT4_WEIGHTS ((operand_kind){FM_I32, FM_BF16, 1, 128})
#define UNSCALED(dtype) ((operand_kind){.values = (dtype)})

typedef enum grouping { UNGROUPED, BY_IDS, BY_ENDS, BY_COUNTS } grouping;

enum { MOST_LISTED_GROUPS = 8 };

typedef struct gemm_case {
  operand_kind a, b;
  int64_t m, n, k;
  fm_dtype out, bias; /* out is bf16 unless given */
  grouping by;
  int64_t groups;
  /* Each group's rows, which follow each other from multiples of `alignment` on if it is given. */
  int64_t sizes[MOST_LISTED_GROUPS], alignment;
  bool random_groups; /* in place of `sizes`; some ids, counts and ends are then out of range */
  bool accumulate;
  /* Small integers under powers of two, so that no sum is rounded and one wrong term shows. */
  bool exact;
} gemm_case;

/* `groups` is negative for one matrix. */
fm_operand random_operand(operand_kind kind, int64_t groups, int64_t rows, int64_t k, bool exact);
operand_kind random_kind(bool weights);

/* Rows that take no group, and groups that no row takes, are full of NaN. */
fm_gemm_args gemm_inputs(gemm_case c);

/* What the header says, worked out apart from the library. Rows count through all groups. */
int64_t operand_rows(const fm_operand *x);
int64_t operand_depth(const fm_operand *x);
int64_t group_of_row(const fm_gemm_args *args, int64_t row);
double *elements_of(const fm_operand *x, const fm_tensor *global_scale,
                    const fm_tensor *zero_points);
fm_operand tiled_copy(const fm_operand *x);
truth exact_gemm(const fm_gemm_args *args);

typedef struct gemm_options {
  call_options call;
  bool tiled; /* passes tiled_copy(&args->b) */
  bool exact; /* allows the last rounding alone */
} gemm_options;

/* Runs on the current back end, from what args->out holds if the call accumulates, and returns the
 * result: absent if there is none to check. */
fm_tensor run_gemm(const fm_gemm_args *args, gemm_options options);

/* Both compare every back end with exact_gemm. */
void check_gemm(const fm_gemm_args *args, gemm_options options);
void check_gemm_case(gemm_case c, gemm_options options);

#endif
