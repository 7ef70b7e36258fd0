/* A matrix with its scales: its formats and layouts, and checking an fm_operand. */
#ifndef FM_QUANT_OPERAND_H
#define FM_QUANT_OPERAND_H

#include "core/convert.h"
#include "core/dispatch.h"

#include <fulmen/gemm.h>

FM_BEGIN_C

#define FM_GEMM_MAX_GROUPS 65536
/* Every block of scales starts at a multiple of this many elements, except in NVFP4. */
#define FM_GEMM_BLOCK_STEP 32
#define FM_NVFP4_BLOCK 16
#define FM_NVFP4_RUN 16 /* blocks in a row of a tile */
/* The tiles of FM_LAYOUT_TILES_1. */
#define FM_GEMM_TILE_ROWS 64
#define FM_GEMM_TILE_ROW_BYTES 128
#define FM_GEMM_TILE_BYTES 8192

/* NVFP4's e4m3 scales, once they count as part of the values. Strides are as in fm_operand_view. */
typedef struct fm_fine_scales {
  const uint8_t *data;
  int64_t group_stride, row_stride, k_stride;
} fm_fine_scales;

/* A checked fm_operand. The stride of a dimension that is absent or of size 1 is 0, so a's group
 * strides are 0 unless the grouping is by counts. */
typedef struct fm_operand_view {
  const uint8_t *values;
  int64_t group_stride, row_stride; /* in bytes; if `tiled`, row_stride steps a row of tiles */
  const void *scales;
  /* In elements. If `tiled`, the last two step a row of tiles and a run of blocks. */
  int64_t scale_group_stride, scale_row_stride, scale_k_stride;
  fm_dtype scale_dtype;        /* FM_DTYPE_NONE without scales */
  int32_t block_rows, block_k; /* FM_MAX_ROWS for all, and without scales */
  fm_format format;
  bool tiled;
  /* If `tiled`: whether each row of a tile has its own scales, and log2 of the blocks in a run. */
  bool scales_by_row;
  uint8_t run_shift;
  bool nvfp4; /* these two are set by fm_fold_fine_scales */
  fm_fine_scales fine;
  fm_view zero_points; /* [G, R / 8, blocks], set by fm_check_zero_points */
} fm_operand_view;

FM_INLINE bool fm_has_zero_points(const fm_operand_view *x) {
  return x->zero_points.dtype != FM_DTYPE_NONE;
}

/* Whether a value depends on more than its code. */
FM_INLINE bool fm_is_adjusted(const fm_operand_view *x) {
  return x->nvfp4 || fm_has_zero_points(x);
}

/* The code of int4's zero. */
FM_INLINE int fm_zero_point(const fm_operand_view *x, int64_t group, int64_t row, int64_t block) {
  if (!fm_has_zero_points(x))
    return 8;
  const uint32_t *words = (const uint32_t *)fm_at(&x->zero_points, group, row >> 3);
  return (int)(words[block * x->zero_points.stride[2]] >> (row & 7) * 4 & 15);
}

/* Byte `byte` of a row, in either layout. The bytes after it are the row's next ones at least up to
 * a multiple of FM_GEMM_TILE_ROW_BYTES. */
FM_INLINE const uint8_t *fm_operand_values_at(const fm_operand_view *x, int64_t group, int64_t row,
                                              int64_t byte) {
  const uint8_t *matrix = x->values + group * x->group_stride;
  if (!x->tiled)
    return matrix + row * x->row_stride + byte;
  return matrix + (row >> 6) * x->row_stride + (byte >> 7) * FM_GEMM_TILE_BYTES +
         (row & 63) * FM_GEMM_TILE_ROW_BYTES + (byte & 127);
}

FM_INLINE const uint8_t *fm_fine_scale_at(const fm_operand_view *x, int64_t group, int64_t row,
                                          int64_t block) {
  const fm_fine_scales *fine = &x->fine;
  const uint8_t *matrix = fine->data + group * fine->group_stride;
  if (!x->tiled)
    return matrix + row * fine->row_stride + block * fine->k_stride;
  return matrix + (row >> 6) * fine->row_stride + (block >> 4) * fine->k_stride +
         (row & 63) * FM_NVFP4_RUN + (block & 15);
}

/* An element without its scale. */
FM_INLINE float fm_operand_value(const fm_operand_view *x, int64_t group, int64_t row, int64_t k) {
  const uint8_t *at = fm_operand_values_at(x, group, row, fm_format_bytes(x->format, k));
  switch (x->format) {
  case FM_FORMAT_E4M3:
    return fm_e4m3_to_float(*at);
  case FM_FORMAT_E5M2:
    return fm_e5m2_to_float(*at);
  case FM_FORMAT_BF16:
    return fm_bf16_to_float(*(const uint16_t *)at);
  case FM_FORMAT_F16:
    return fm_f16_to_float(*(const uint16_t *)at);
  case FM_FORMAT_FP4:
    return fm_e2m1_to_float((uint32_t)*at >> (k & 1) * 4) *
           (x->nvfp4 ? fm_e4m3_to_float(*fm_fine_scale_at(x, group, row, k / FM_NVFP4_BLOCK)) : 1);
  default:
    return (float)((*at >> (k & 1) * 4 & 15) -
                   fm_zero_point(x, group, row, fm_quotient(k, x->block_k)));
  }
}

/* A scale's offset is the sum of a part for its row and a part for its block, k / block_k. */
FM_INLINE int64_t fm_operand_scale_row_offset(const fm_operand_view *x, int64_t group,
                                              int64_t row) {
  const int64_t matrix = group * x->scale_group_stride;
  if (!x->tiled)
    return matrix + fm_quotient(row, x->block_rows) * x->scale_row_stride;
  return matrix + (row >> 6) * x->scale_row_stride +
         (x->scales_by_row ? (row & 63) << x->run_shift : 0);
}

FM_INLINE int64_t fm_operand_scale_block_offset(const fm_operand_view *x, int64_t block) {
  return (block >> x->run_shift) * x->scale_k_stride + (block & ((1 << x->run_shift) - 1));
}

/* 1 without scales. */
FM_INLINE float fm_operand_scale_at(const fm_operand_view *x, int64_t offset) {
  if (x->scale_dtype == FM_DTYPE_NONE)
    return 1;
  if (x->scale_dtype == FM_U8)
    return fm_ue8m0_to_float(((const uint8_t *)x->scales)[offset]);
  return fm_load_float(x->scales, x->scale_dtype, offset);
}

/* The scale of element k of a row. */
FM_INLINE float fm_operand_scale(const fm_operand_view *x, int64_t group, int64_t row, int64_t k) {
  return fm_operand_scale_at(x, fm_operand_scale_row_offset(x, group, row) +
                                    fm_operand_scale_block_offset(x, fm_quotient(k, x->block_k)));
}

#define FM_GEMM_A_TYPES (FM_TYPE(FM_E4M3) | FM_TYPE(FM_E5M2) | FM_HALVES | FM_TYPE(FM_U8))
#define FM_GEMM_B_TYPES (FM_GEMM_A_TYPES | FM_TYPE(FM_I32))

typedef struct fm_operand_rule {
  const char *name, *values_name, *scales_name;
  const fm_operand *operand;
  fm_operand_view *checked;
  uint32_t value_types;
  uint32_t flags; /* FM_OUTPUT or 0 */
  fm_dim *groups; /* NULL for one matrix */
  /* Tiles do not tell these sizes, so an operand may be tiled only if both are known already. */
  fm_dim *rows, *k;
} fm_operand_rule;

/* The first four members of a rule. */
#define FM_OPERAND_OF(args, member) #member, #member ".values", #member ".scales", &(args)->member

fm_status fm_check_operand(fm_checker *checker, const fm_operand_rule *rule);

/* Checks the global scale of an operand that has passed `rule`, as a view of [G, R]. */
fm_status fm_check_global_scale(fm_checker *checker, const fm_operand_rule *rule, const char *name,
                                const fm_tensor *tensor, fm_view *global);

/* Checks the zero points of such an operand, and adds them to its view. */
fm_status fm_check_zero_points(fm_checker *checker, const fm_operand_rule *rule, const char *name,
                               const fm_tensor *tensor);

/* Makes NVFP4's e4m3 scales part of its values, and its global scale its only one. */
void fm_fold_fine_scales(fm_operand_view *x, const fm_view *global);

/* Checks a tensor that has `groups`, unless NULL, before the rule's dimensions. Its view has that
 * dimension in any case. */
fm_status fm_check_grouped(fm_checker *checker, fm_dim *groups, fm_tensor_rule rule);

/* The limit on the rows of all groups together. */
fm_status fm_check_group_total(const fm_dim *groups, const fm_dim *each);

/* Sets the shapes in `tiled` to those that FM_LAYOUT_TILES_1 gives a checked operand. `groups` is
 * negative for one matrix. */
void fm_set_tiled_shapes(fm_operand *tiled, const fm_operand_view *x, int64_t groups, int64_t rows,
                         int64_t k);

FM_END_C

#endif
