#include "quant/operand.h"

#include <inttypes.h>
#include <stdio.h>

#define SCALE_TYPES (FM_WIDE_FLOATS | FM_TYPE(FM_U8) | FM_TYPE(FM_E4M3))

typedef struct text {
  char chars[24 * FM_MAX_DIMS];
} text;

static text shape_text(const fm_tensor *tensor) {
  text list = {""};
  size_t used = 0;
  for (int d = 0; d < tensor->ndim; d++)
    used += (size_t)snprintf(list.chars + used, sizeof list.chars - used, "%s%" PRId64,
                             d ? ", " : "", tensor->shape[d]);
  return list;
}

static fm_format format_of(fm_dtype dtype) {
  switch (dtype) {
  case FM_E5M2:
    return FM_FORMAT_E5M2;
  case FM_BF16:
    return FM_FORMAT_BF16;
  case FM_F16:
    return FM_FORMAT_F16;
  case FM_U8:
    return FM_FORMAT_FP4;
  case FM_I32:
    return FM_FORMAT_INT4;
  default:
    return FM_FORMAT_E4M3;
  }
}

/* Gives the tensor the `count` sizes, after `groups` unless that is negative. */
static void set_shape(fm_tensor *tensor, int64_t groups, const int64_t *sizes, int count) {
  tensor->ndim = 0;
  if (groups >= 0)
    tensor->shape[tensor->ndim++] = groups;
  for (int d = 0; d < count; d++)
    tensor->shape[tensor->ndim++] = sizes[d];
}

static bool has_scales_by_row(const fm_operand_view *x) {
  return x->block_rows % FM_GEMM_TILE_ROWS != 0;
}

static uint8_t run_shift_of(const fm_operand_view *x) {
  const int tile_k = FM_GEMM_TILE_ROW_BYTES * 8 / fm_format_bits(x->format);
  return tile_k % x->block_k ? 0 : (uint8_t)__builtin_ctz((unsigned)(tile_k / x->block_k));
}

/* A block of "all" exists even in an empty dimension. */
static int64_t blocks_in(int64_t size, int64_t given_block) {
  return given_block ? fm_ceil_div(size, fm_min(given_block, FM_MAX_ROWS)) : 1;
}

void fm_set_tiled_shapes(fm_operand *tiled, const fm_operand_view *x, int64_t groups, int64_t rows,
                         int64_t k) {
  const int64_t down = fm_ceil_div(rows, FM_GEMM_TILE_ROWS);
  const int64_t across = fm_ceil_div(fm_format_bytes(x->format, k), FM_GEMM_TILE_ROW_BYTES);
  const int64_t element_size = fm_max((int64_t)fm_dtype_size(tiled->values.dtype), 1);
  const int64_t run = (int64_t)1 << run_shift_of(x);
  const int64_t values[] = {down, across, FM_GEMM_TILE_BYTES / element_size};
  const int64_t scales[] = {down, fm_ceil_div(fm_ceil_div(k, x->block_k), run),
                            has_scales_by_row(x) ? FM_GEMM_TILE_ROWS * run : run};
  set_shape(&tiled->values, groups, values, 3);
  if (x->scale_dtype != FM_DTYPE_NONE)
    set_shape(&tiled->scales, groups, scales, 3);
}

static fm_status check_nvfp4(const fm_operand_rule *rule) {
  const fm_operand *given = rule->operand;
  if (given->values.dtype == FM_U8 && given->block_rows == 1 && given->block_k == FM_NVFP4_BLOCK)
    return FM_OK;
  return fm_fail(
      FM_INVALID_ARGUMENT,
      "%s: expected e4m3 only in NVFP4, which is FP4 in blocks of 1 x 16, got blocks of %" PRId64
      " x %" PRId64 "%s",
      rule->scales_name, given->block_rows, given->block_k,
      given->values.dtype == FM_U8 ? "" : " of other values");
}

static fm_status check_scalars(const fm_operand_rule *rule) {
  const fm_operand *given = rule->operand;
  const bool may_be_tiled = rule->rows->source && rule->k->source;
  if (given->layout != FM_LAYOUT_PLAIN && !(may_be_tiled && given->layout == FM_LAYOUT_TILES_1))
    return fm_fail(FM_UNSUPPORTED, "%s.layout: expected FM_LAYOUT_PLAIN%s, got version %" PRId64,
                   rule->name, may_be_tiled ? " or FM_LAYOUT_TILES_1" : "", given->layout);
  if (given->block_rows < 0)
    return fm_fail(FM_INVALID_ARGUMENT, "%s.block_rows: expected 0 or more, got %" PRId64,
                   rule->name, given->block_rows);
  if (given->scales.dtype == FM_E4M3)
    return check_nvfp4(rule);
  if (given->block_k < 0 || given->block_k % FM_GEMM_BLOCK_STEP)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s.block_k: expected 0 or a positive multiple of %d, or else NVFP4's e4m3 "
                   "scales, got %" PRId64,
                   rule->name, FM_GEMM_BLOCK_STEP, given->block_k);
  if (!fm_is_given(&given->scales) && (given->block_rows || given->block_k))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected a tensor for blocks of %" PRId64 " x %" PRId64 ", got none",
                   rule->scales_name, given->block_rows, given->block_k);
  return FM_OK;
}

fm_status fm_check_grouped(fm_checker *checker, fm_dim *groups, fm_tensor_rule rule) {
  for (int d = FM_VIEW_DIMS - 1; groups && d >= 0; d--)
    rule.dims[d] = d ? rule.dims[d - 1] : groups;
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  for (int d = FM_VIEW_DIMS - 1; !groups && d >= 0; d--)
    rule.view->stride[d] = d ? rule.view->stride[d - 1] : 0;
  return FM_OK;
}

static fm_status check_plain_values(fm_checker *checker, const fm_operand_rule *rule,
                                    fm_view *view) {
  const fm_tensor *values = &rule->operand->values;
  int64_t each = 1;
  fm_dim width = FM_DIM("K", 0, FM_MAX_ROWS);
  if (fm_format_bits(rule->checked->format) == 4) {
    each = 2 * (int64_t)fm_dtype_size(values->dtype);
    width = FM_DIM(each == 2 ? "K / 2" : "K / 8", 0, FM_MAX_ROWS / each);
  }
  FM_TRY(fm_check_grouped(checker, rule->groups,
                          (fm_tensor_rule){rule->values_name,
                                           values,
                                           view,
                                           rule->value_types,
                                           rule->flags | FM_DENSE_ROWS,
                                           {rule->rows, &width}}));
  fm_dim *k = rule->k;
  if (k->source && width.size * each != k->size)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected K = %" PRId64 " from %s, got %s [%s], which has K = %" PRId64,
                   rule->values_name, k->size, k->source, fm_dtype_name(values->dtype),
                   shape_text(values).chars, width.size * each);
  k->size = width.size * each;
  k->source = k->source ? k->source : rule->values_name;
  return FM_OK;
}

static bool has_other_shape(const fm_tensor *tensor, const fm_tensor *expected) {
  if (tensor->ndim < 0 || tensor->ndim > FM_MAX_DIMS) /* fm_check_tensors has words for that */
    return false;
  return tensor->ndim != expected->ndim ||
         memcmp(tensor->shape, expected->shape, (size_t)tensor->ndim * sizeof(int64_t)) != 0;
}

static fm_status check_tiles(fm_checker *checker, const fm_operand_rule *rule,
                             fm_tensor_rule tensor) {
  fm_dim dims[] = {FM_DIM("tiles down", 0, FM_MAX_ROWS), FM_DIM("tiles across", 0, FM_MAX_ROWS),
                   FM_DIM("tile", 0, FM_MAX_ROWS)};
  for (int d = 0; d < 3; d++)
    tensor.dims[d] = &dims[d];
  FM_TRY(fm_check_grouped(checker, rule->groups, tensor));
  if (!dims[0].size || !dims[1].size || (rule->groups && !rule->groups->size))
    return FM_OK;
  int64_t dense = 1;
  for (int d = 2; d >= 0; dense *= dims[d--].size)
    if (dims[d].size > 1 && tensor.view->stride[d + 1] != dense)
      return fm_fail(FM_INVALID_ARGUMENT,
                     "%s: expected contiguous tiles, got a stride of %" PRId64 " for %" PRId64,
                     tensor.name, tensor.view->stride[d + 1], dense);
  return FM_OK;
}

static int64_t groups_of(const fm_operand_rule *rule) {
  return rule->groups ? rule->groups->size : -1;
}

/* The operand with the shapes that it should have, if tiled; otherwise only for its scales. */
static fm_operand fitted(const fm_operand_rule *rule) {
  fm_operand fit = *rule->operand;
  const int64_t blocks[] = {blocks_in(rule->rows->size, fit.block_rows),
                            blocks_in(rule->k->size, fit.block_k)};
  if (rule->checked->tiled)
    fm_set_tiled_shapes(&fit, rule->checked, groups_of(rule), rule->rows->size, rule->k->size);
  else
    set_shape(&fit.scales, groups_of(rule), blocks, 2);
  return fit;
}

static fm_status check_tiled_values(fm_checker *checker, const fm_operand_rule *rule,
                                    fm_view *view) {
  const fm_tensor *values = &rule->operand->values;
  FM_TRY(check_tiles(
      checker, rule,
      (fm_tensor_rule){rule->values_name, values, view, rule->value_types, rule->flags, {0}}));
  const fm_operand fit = fitted(rule);
  if (has_other_shape(values, &fit.values))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected shape [%s] for %s = %" PRId64 " from %s and K = %" PRId64
                   " from %s, got [%s]",
                   rule->values_name, shape_text(&fit.values).chars, rule->rows->name,
                   rule->rows->size, rule->rows->source, rule->k->size, rule->k->source,
                   shape_text(values).chars);
  return FM_OK;
}

/* Scales may lack a dimension whose block is "all", and one scale may serve all the matrices. This
 * gives them the dimensions of `fit` if that is all that differs. */
static fm_tensor completed(const fm_operand_rule *rule, const fm_tensor *fit) {
  const fm_operand *given = rule->operand;
  const fm_tensor *scales = &given->scales;
  if (rule->checked->tiled || scales->ndim < 0 || scales->ndim >= fit->ndim)
    return *scales;
  const bool whole[] = {false, !given->block_rows, !given->block_k};
  bool is_one = whole[1] && whole[2] && !(rule->flags & FM_OUTPUT);
  for (int d = 0; d < scales->ndim; d++)
    is_one &= scales->shape[d] == 1;
  fm_tensor full = *fit;
  memset(full.strides, 0, sizeof full.strides);
  if (is_one) {
    full.flags |= FM_TENSOR_EXACT_STRIDES;
    return full;
  }
  int left = scales->ndim;
  for (int d = fit->ndim - 1; d >= 0; d--) {
    if (left <= d && whole[d + 3 - fit->ndim])
      continue;
    if (left == 0 || scales->shape[left - 1] != fit->shape[d])
      return *scales;
    full.strides[d] = scales->strides[--left];
  }
  return full;
}

static fm_status check_scales(fm_checker *checker, const fm_operand_rule *rule, fm_view *view) {
  const fm_operand *given = rule->operand;
  const fm_operand fit = fitted(rule);
  const fm_tensor full = completed(rule, &fit.scales);
  if (has_other_shape(&full, &fit.scales))
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected shape [%s] for %s of shape [%s] in blocks of %" PRId64
                   " x %" PRId64 ", got [%s]",
                   rule->scales_name, shape_text(&fit.scales).chars, rule->values_name,
                   shape_text(&given->values).chars, given->block_rows, given->block_k,
                   shape_text(&given->scales).chars);
  fm_dim down = FM_DIM("blocks down", 0, FM_MAX_ROWS);
  fm_dim across = FM_DIM("blocks across", 0, FM_MAX_ROWS);
  const fm_tensor_rule scales = {rule->scales_name, &full,       view,
                                 SCALE_TYPES,       rule->flags, {&down, &across}};
  return rule->checked->tiled ? check_tiles(checker, rule, scales)
                              : fm_check_grouped(checker, rule->groups, scales);
}

static int32_t block_size(int64_t given) {
  return (int32_t)(given ? fm_min(given, FM_MAX_ROWS) : FM_MAX_ROWS);
}

fm_status fm_check_operand(fm_checker *checker, const fm_operand_rule *rule) {
  FM_TRY(check_scalars(rule));
  const fm_operand *given = rule->operand;
  fm_operand_view *x = rule->checked;
  *x = (fm_operand_view){.scale_dtype = given->scales.dtype,
                         .block_rows = block_size(given->block_rows),
                         .block_k = block_size(given->block_k),
                         .format = format_of(given->values.dtype),
                         .tiled = given->layout == FM_LAYOUT_TILES_1};
  x->scales_by_row = x->tiled && has_scales_by_row(x);
  x->run_shift = x->tiled ? run_shift_of(x) : 0;

  fm_view view = {0};
  FM_TRY((x->tiled ? check_tiled_values : check_plain_values)(checker, rule, &view));
  x->values = view.data;
  x->group_stride = view.stride[0] * view.element_size;
  x->row_stride = view.stride[1] * view.element_size;
  if (!fm_is_given(&given->scales))
    return FM_OK;
  FM_TRY(check_scales(checker, rule, &view));
  x->scales = view.data;
  x->scale_group_stride = view.stride[0];
  x->scale_row_stride = view.stride[1];
  x->scale_k_stride = view.stride[2];
  return FM_OK;
}

fm_status fm_check_global_scale(fm_checker *checker, const fm_operand_rule *rule, const char *name,
                                const fm_tensor *tensor, fm_view *global) {
  *global = (fm_view){0};
  if (!fm_is_given(tensor))
    return FM_OK;
  if (rule->operand->scales.dtype != FM_E4M3)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected none, since %s is not in NVFP4", name,
                   rule->name);
  fm_tensor checked;
  FM_TRY(fm_check_any_shape(checker, name, tensor, FM_WIDE_FLOATS, 0, &checked));
  fm_tensor full = {0};
  set_shape(&full, groups_of(rule), &rule->rows->size, 1);
  *global = (fm_view){checked.data, {0}, checked.dtype, (int32_t)fm_dtype_size(checked.dtype)};
  for (int d = 0; d < checked.ndim; d++) {
    if (d >= full.ndim || (checked.shape[d] != 1 && checked.shape[d] != full.shape[d]))
      return fm_fail(FM_INVALID_ARGUMENT,
                     "%s: expected the first dimensions of [%s], or 1 for each, got [%s]", name,
                     shape_text(&full).chars, shape_text(tensor).chars);
    global->stride[d + !rule->groups] = checked.shape[d] > 1 ? checked.strides[d] : 0;
  }
  if (global->stride[1] != 0 && global->stride[1] != 1)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected a stride of 1 between rows, got %" PRId64,
                   name, global->stride[1]);
  return FM_OK;
}

fm_status fm_check_zero_points(fm_checker *checker, const fm_operand_rule *rule, const char *name,
                               const fm_tensor *tensor) {
  fm_operand_view *x = rule->checked;
  if (!fm_is_given(tensor))
    return FM_OK;
  if (x->format != FM_FORMAT_INT4 || rule->operand->block_rows != 1)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected none, since %s is not int4 in blocks of one row", name,
                   rule->name);
  fm_dim words = {
      .name = "ceil(R / 8)", .size = fm_ceil_div(rule->rows->size, 8), .source = rule->values_name};
  fm_dim blocks = {.name = "blocks",
                   .size = rule->operand->block_k ? fm_ceil_div(rule->k->size, x->block_k) : 1,
                   .source = rule->scales_name};
  return fm_check_grouped(
      checker, rule->groups,
      (fm_tensor_rule){name, tensor, &x->zero_points, FM_TYPE(FM_I32), 0, {&words, &blocks}});
}

void fm_fold_fine_scales(fm_operand_view *x, const fm_view *global) {
  if (x->scale_dtype != FM_E4M3)
    return;
  x->nvfp4 = true;
  x->fine =
      (fm_fine_scales){x->scales, x->scale_group_stride, x->scale_row_stride, x->scale_k_stride};
  const bool by_row = global->stride[1] != 0;
  x->scales = global->data;
  x->scale_dtype = global->dtype;
  x->scale_group_stride = global->stride[0];
  x->scale_row_stride = global->stride[1] * (x->tiled ? FM_GEMM_TILE_ROWS : 1);
  x->scale_k_stride = 0;
  x->block_rows = by_row ? 1 : FM_MAX_ROWS;
  x->block_k = FM_MAX_ROWS;
  x->scales_by_row = x->tiled && by_row;
  x->run_shift = 0;
}

fm_status fm_check_group_total(const fm_dim *groups, const fm_dim *each) {
  if (groups->size * each->size <= FM_MAX_ROWS)
    return FM_OK;
  return fm_fail(FM_UNSUPPORTED, "%s: expected G * %s of at most 2^30, got %" PRId64 " * %" PRId64,
                 each->source, each->name, groups->size, each->size);
}
