/* The definition of dequantization. */
#include "quant/dequantize.h"

static void dequantize_element(const fm_dequantize_problem *p, int64_t group, int64_t row,
                               int64_t k) {
  const float x = fm_operand_value(&p->x, group, row, k) * fm_operand_scale(&p->x, group, row, k) *
                  fm_float_or(&p->global_scale, group, row, 1);
  void *out = fm_at(&p->out, group, row);
  if (p->out.dtype == FM_F32)
    ((uint32_t *)out)[k] = isnan(x) ? 0x7fffffff : fm_bits_of(x);
  else
    ((uint16_t *)out)[k] = p->out.dtype == FM_BF16 ? fm_float_to_bf16(x) : fm_float_to_f16(x);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_dequantize_problem *p = problem;
  for (int64_t group = 0; group < p->groups; group++)
    for (int64_t row = 0; row < p->rows; row++, fm_checkpoint())
      for (int64_t k = 0; k < p->width; k++)
        dequantize_element(p, group, row, k);
  return FM_OK;
}

const fm_kernel fm_dequantize_reference = {
    .name = "dequantize.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
