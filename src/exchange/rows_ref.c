/* The definition of what the exchanges do to a row. */
#include "exchange/host.h"
#include "moe/block_ref.h"
#include "moe/swiglu.h"

static void quantize(const uint16_t *x, fm_dtype dtype, int64_t width, bool power_of_two,
                     uint8_t *codes, float *scales) {
  for (int64_t first = 0; first < width; first += FM_ACTIVATION_BLOCK) {
    const int64_t count = fm_min(width - first, FM_ACTIVATION_BLOCK);
    float values[FM_ACTIVATION_BLOCK];
    for (int64_t i = 0; i < count; i++)
      values[i] = fm_load_wide(x, dtype, first + i);
    *scales++ = fm_encode_block(values, count, power_of_two, codes + first);
  }
}

static void sum(const fm_terms *terms, int64_t width, fm_dtype dtype, void *out) {
  for (int64_t d = 0; d < width; d++) {
    float total = 0;
    for (int32_t j = 0; j < terms->count; j++)
      total += terms->weights[j] * fm_load_float(terms->rows[j], terms->dtype, d);
    if (terms->addend)
      total += fm_load_float(terms->addend, terms->addend_dtype, d);
    fm_store_float(out, dtype, d, total);
  }
}

static const fm_row_kernels kernels = {.quantize = quantize, .sum = sum};

static fm_status run(const void *problem, const fm_exec *exec) {
  return fm_host_run(problem, exec, &kernels);
}

const fm_kernel fm_all_to_all_reference = {
    .name = "all_to_all.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
const fm_kernel fm_moe_dispatch_reference = {
    .name = "moe_dispatch.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
const fm_kernel fm_moe_combine_reference = {
    .name = "moe_combine.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
