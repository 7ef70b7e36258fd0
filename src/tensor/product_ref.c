/* The definition of a product of tensors. */
#include "tensor/product.h"

static float element_or(const fm_strided *x, int64_t offset, float absent) {
  return x->data ? fm_load_element(x->data, x->dtype, offset) : absent;
}

/* `index` has an element's index in each group. */
static float element_at(const fm_tensor_product *p, int tensor, const int64_t *index,
                        int64_t offset, float absent) {
  for (int group = 0; group < FM_MODE_GROUPS; group++)
    offset += fm_offset_in(&p->modes, group, &p->tensors[tensor], index[group]);
  return element_or(&p->tensors[tensor], offset, absent);
}

static double operand_at(const fm_tensor_product *p, int first, const int64_t *index,
                         int64_t offset) {
  const float x = element_at(p, first, index, offset, 0);
  if (!p->tensors[first + 1].data && !p->tensors[first + 2].data)
    return x;
  const float combined =
      (x + element_at(p, first + 1, index, 0, 0)) * element_at(p, first + 2, index, 0, 1);
  if (p->type == FM_BF16)
    return fm_bf16_to_float(fm_float_to_bf16(combined));
  return p->type == FM_F16 ? fm_f16_to_float(fm_float_to_f16(combined)) : combined;
}

static double sum_at(const fm_tensor_product *p, int64_t *index) {
  const int64_t depth = fm_group_size(&p->modes, FM_DEPTH);
  double sum = 0;
  for (index[FM_DEPTH] = 0; index[FM_DEPTH] < depth;
       index[FM_DEPTH]++, fm_checkpoint_at(index[FM_DEPTH])) {
    int64_t offset = 0;
    const bool inside =
        !p->window.exists ||
        fm_locate_tap(p, index[FM_ROWS], index[FM_DEPTH] / fm_inner_size(&p->modes, FM_DEPTH),
                      &offset);
    sum += (inside ? operand_at(p, FM_LEFT, index, offset) : 0) * operand_at(p, FM_RIGHT, index, 0);
  }
  index[FM_DEPTH] = 0;
  return sum;
}

static double scale_at(const fm_tensor_product *p, int tensor, const int64_t *index) {
  const double scale = element_at(p, tensor, index, 0, 1);
  return p->invert_scales ? 1 / scale : scale;
}

static void finish(const fm_tensor_product *p, const int64_t *index, double sum) {
  const double y =
      sum * p->scale * scale_at(p, FM_INPUT_SCALE, index) * scale_at(p, FM_WEIGHT_SCALE, index) +
      (double)p->addend_scale * element_at(p, FM_ADDEND, index, 0, 0) +
      element_at(p, FM_BIAS, index, 0, 0);
  const double result = (double)fm_activate(p->activator, (float)y) *
                        element_at(p, FM_MULTIPLIER, index, 0, 1) *
                        scale_at(p, FM_OUT_SCALE, index);
  const fm_strided *out = &p->tensors[FM_OUT];
  fm_store_element(
      out->data, out->dtype,
      fm_result_offset(&p->modes, out, index[FM_BATCH], index[FM_ROWS], index[FM_COLUMNS]),
      (float)result);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_tensor_product *p = problem;
  for (int64_t batch = 0; batch < fm_group_size(&p->modes, FM_BATCH); batch++)
    for (int64_t row = 0; row < fm_group_size(&p->modes, FM_ROWS); row++)
      for (int64_t column = 0; column < fm_group_size(&p->modes, FM_COLUMNS);
           column++, fm_checkpoint()) {
        int64_t index[] = {batch, row, column, 0};
        finish(p, index, sum_at(p, index));
      }
  return FM_OK;
}

const fm_kernel fm_tensor_product_reference = {
    .name = "tensor_product.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
