/* The block-scaled product and its packing, as the harness sees them. */
#include "fixture.h"

static bool is_all_or_power_from(int64_t block, int64_t least) {
  return block == 0 || block >= 1 << 30 || (block >= least && (block & (block - 1)) == 0);
}

static bool has_whole_blocks(const fm_operand *x, int64_t least_rows) {
  return x->scales.dtype != FM_F16 && is_all_or_power_from(x->block_rows, least_rows) &&
         is_all_or_power_from(x->block_k, 128);
}

static bool has_power_blocks(const fm_operand *x) {
  return is_all_or_power_from(x->block_rows, 1) && is_all_or_power_from(x->block_k, 32);
}

static bool has_ascending_aligned_rows(const fm_tensor *values) {
  for (int d = 0; d < values->ndim && element_count(values); d++)
    if (values->shape[d] > 1 && values->strides[d] < 0)
      return false;
  return rows_are_aligned(values, 16);
}

static bool is_mxfp4(const fm_operand *x) {
  return x->values.dtype == FM_U8 && x->scales.dtype == FM_U8 && x->block_rows == 1 &&
         x->block_k == 32;
}

static bool takes_fp4_rows(const fm_gemm_args *args) {
  const fm_operand *a = &args->a, *b = &args->b;
  const bool formats = a->scales.dtype == FM_E4M3
                           ? b->scales.dtype == FM_E4M3
                           : is_mxfp4(a) && is_mxfp4(b) && operand_depth(a) <= 1 << 15;
  return formats && operand_depth(a) % 8 == 0 && !args->chunk_signals.dtype;
}

static bool sm90_takes(const void *any) {
  const fm_gemm_args *args = any;
  const fm_operand *a = &args->a, *b = &args->b;
  const bool fp8 = b->values.dtype == FM_E4M3 && has_power_blocks(b);
  const bool mxfp4 = is_mxfp4(b);
  const bool nvfp4 = b->scales.dtype == FM_E4M3;
  const bool has_halves = b->scales.dtype == FM_BF16 || b->scales.dtype == FM_F16;
  const bool int4 = b->values.dtype == FM_I32 && b->block_rows == 1 && has_power_blocks(b) &&
                    (has_halves || (b->scales.dtype == FM_F32 && has_whole_blocks(b, 1)));
  const fm_dtype type = a->values.dtype;
  const bool formats =
      type == FM_U8 ? takes_fp4_rows(args)
      : type == FM_BF16 || type == FM_F16
          ? has_whole_blocks(a, 1) && (int4 || (type == FM_BF16 && (mxfp4 || nvfp4)))
          : has_power_blocks(a) && (type == FM_E4M3 ? fp8 || mxfp4 : type == FM_E5M2 && fp8);
  return formats && operand_depth(a) > 0 && has_ascending_aligned_rows(&a->values) &&
         has_ascending_aligned_rows(&b->values);
}

/* Few rows and a long K, which a GPU splits. */
static void *example(operand_kind b, grouping by, int64_t m) {
  const fm_gemm_args args = gemm_inputs((gemm_case){FP8_ACTIVATIONS, b, m, 24, 1024, .bias = FM_F32,
                                                    .by = by, .groups = 2, .random_groups = true});
  return scope_copy(&args, sizeof args);
}

static void *ids_example(void) { return example(FP8_WEIGHTS, BY_IDS, 8); }
static void *counts_example(void) { return example(MXFP4, BY_COUNTS, 6); }

#define GEMM_FIELD(name, flags) FIELD(fm_gemm_args, name, flags)
#define COMMON_FIELDS                                                                    \
  GEMM_FIELD(a.values, DENSE_ROWS), GEMM_FIELD(a.scales, 0), GEMM_FIELD(bias, OPTIONAL), \
      GEMM_FIELD(out, OUTPUT | DENSE_ROWS)
#define PLAIN_FIELDS COMMON_FIELDS, GEMM_FIELD(b.values, DENSE_ROWS), GEMM_FIELD(b.scales, 0)
#define TABLE_FIELDS \
  GEMM_FIELD(row_groups, 0), GEMM_FIELD(group_ends, 0), GEMM_FIELD(group_counts, 0)

WRAP_ENTRY_POINTS(fm_gemm)
#define GEMM                                                                       \
  ENTRY_POINTS(fm_gemm), .first_args_size = offsetof(fm_gemm_args, chunk_signals), \
      .sm90_takes = sm90_takes

#define GLOBAL_FIELDS                                                             \
  GEMM_FIELD(a_global_scale, DENSE_ROWS), GEMM_FIELD(b_global_scale, DENSE_ROWS), \
      GEMM_FIELD(b_zero_points, ONLY_I32)

const operation gemm_op = {GEMM, .fields = {PLAIN_FIELDS, TABLE_FIELDS, GLOBAL_FIELDS}};
const operation gemm_tiled_op = {GEMM, .fields = {COMMON_FIELDS, GEMM_FIELD(b.values, PAGES),
                                                  GEMM_FIELD(b.scales, PAGES), TABLE_FIELDS,
                                                  GLOBAL_FIELDS}};
const operation gemm_chunked_op = {GEMM, .fields = {PLAIN_FIELDS, TABLE_FIELDS,
                                                    GEMM_FIELD(chunk_signals, ONLY_I32),
                                                    GEMM_FIELD(late_chunk, 0)}};
const operation gemm_by_ids_op = {GEMM, .example = ids_example,
                                  .fields = {PLAIN_FIELDS, GEMM_FIELD(row_groups, 0)}};
const operation gemm_by_counts_op = {GEMM, .example = counts_example,
                                     .fields = {PLAIN_FIELDS, GEMM_FIELD(group_counts, 0)}};

static void *pack_example(void) {
  fm_gemm_pack_args args = {sizeof args, .weights = random_operand(MXFP4, 2, 70, 288, false)};
  args.packed = tiled_copy(&args.weights);
  return scope_copy(&args, sizeof args);
}

WRAP_ENTRY_POINTS(fm_gemm_pack)
const operation gemm_pack_op = {
    ENTRY_POINTS(fm_gemm_pack),
    .example = pack_example,
    .fields = {FIELD(fm_gemm_pack_args, weights.values, DENSE_ROWS),
               FIELD(fm_gemm_pack_args, weights.scales, 0),
               FIELD(fm_gemm_pack_args, packed.values, OUTPUT | PAGES),
               FIELD(fm_gemm_pack_args, packed.scales, OUTPUT | PAGES)},
};
