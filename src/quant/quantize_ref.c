/* The definition of FP8 quantization. */
#include "quant/quantize.h"

static void quantize_block(const fm_quantize_problem *p, int64_t row, int64_t block) {
  const int64_t begin = block * p->block_size;
  const int64_t end = fm_min(begin + p->block_size, p->width);
  const void *x = fm_quantize_row(p, &p->x, row);
  uint8_t *out = fm_quantize_row(p, &p->out, row);
  float *scales = fm_quantize_row(p, &p->scales, row);

  float amax = 0;
  for (int64_t d = begin; d < end; d++) {
    const float value = fm_load_float(x, p->x.dtype, d);
    if (isfinite(value))
      amax = fmaxf(amax, fabsf(value));
  }
  const float scale = fm_quantize_scale(amax, p->power_of_two);
  scales[block * p->scales.stride[3]] = scale;
  for (int64_t d = begin; d < end; d++)
    out[d] = fm_float_to_e4m3(fm_load_float(x, p->x.dtype, d) * (1.0f / scale));
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_quantize_problem *p = problem;
  for (int64_t row = 0; row < p->rows; row++)
    for (int64_t block = 0; block < p->blocks; block++)
      quantize_block(p, row, block);
  return FM_OK;
}

const fm_kernel fm_quantize_reference = {
    .name = "quantize.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
