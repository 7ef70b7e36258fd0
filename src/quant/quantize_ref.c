/* The definition of block quantization. */
#include "core/convert.h"
#include "quant/blocks.h"

static float element(const fm_quantize_problem *p, const fm_quantize_block *block, int64_t row,
                     int64_t k) {
  return fm_load_float(block->x, p->x.dtype, row * p->x.stride[2] + k);
}

static uint32_t code_of(fm_format format, float x) {
  switch (format) {
  case FM_FORMAT_E4M3:
    return fm_float_to_fp8(FM_E4M3, x);
  case FM_FORMAT_E5M2:
    return fm_float_to_fp8(FM_E5M2, x);
  case FM_FORMAT_FP4:
    return fm_float_to_e2m1(x);
  default:
    return (uint32_t)(rintf(fminf(x, 7)) + 8);
  }
}

static void quantize_block(const fm_quantize_problem *p, fm_quantize_block block) {
  const bool has_nan = fm_format_bits(p->format) == 8;
  float amax = 0;
  for (int64_t row = 0; row < block.rows; row++, fm_checkpoint_at(row))
    for (int64_t k = 0; k < block.width; k++, fm_checkpoint_at(k)) {
      const float x = element(p, &block, row, k);
      if (isfinite(x))
        amax = fmaxf(amax, fabsf(x));
      else if (!has_nan)
        amax = INFINITY;
    }
  const float scale = fm_quantize_block_scale(p, fm_bits_of(amax));
  fm_quantize_store_scale(p, block.scale, scale);

  for (int64_t row = 0; row < block.rows; row++, fm_checkpoint_at(row))
    for (int64_t k = 0; k < block.width; k++, fm_checkpoint_at(k)) {
      const float x = isnan(scale) ? 0 : element(p, &block, row, k) * (1.0f / scale);
      const uint32_t code = code_of(p->format, x);
      uint8_t *byte = block.out + row * p->out.stride[2] + fm_format_bytes(p->format, k);
      *byte = (uint8_t)(fm_format_bits(p->format) == 4 && k % 2 ? *byte | code << 4 : code);
    }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_quantize_problem *p = problem;
  for (int64_t matrix = 0; matrix < p->outer * p->inner; matrix++)
    for (int64_t down = 0; down < p->blocks_down; down++)
      for (int32_t across = 0; across < p->blocks_across; across++, fm_checkpoint())
        quantize_block(p, fm_quantize_block_at(p, matrix, down, across));
  return FM_OK;
}

const fm_kernel fm_quantize_reference = {
    .name = "quantize.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
