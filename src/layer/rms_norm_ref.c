/* The definition of RMSNorm. */
#include "layer/rms_norm.h"

static void normalize(const fm_rms_norm_problem *p, fm_vector_index row) {
  const fm_dtype dtype = p->x.dtype;
  const void *x = fm_vector_at(&p->x, row);
  if (p->residual.data) {
    const void *residual = fm_vector_at(&p->residual, row);
    void *sum = fm_vector_at(&p->residual_out, row);
    for (int32_t d = 0; d < p->dim; d++)
      fm_store_float(sum, dtype, d, fm_load_wide(x, dtype, d) + fm_load_wide(residual, dtype, d));
    x = sum;
  }
  double squares = 0;
  for (int32_t d = 0; d < p->dim; d++)
    squares += (double)fm_load_wide(x, dtype, d) * fm_load_wide(x, dtype, d);
  const float factor = fm_rms_factor((float)squares, p->dim, p->epsilon);
  for (int32_t first = 0; first < p->dim; first += FM_LAYER_MAX_BLOCK) {
    const int32_t count = (int32_t)fm_min(p->dim - first, FM_LAYER_MAX_BLOCK);
    float y[FM_LAYER_MAX_BLOCK];
    for (int32_t i = 0; i < count; i++)
      y[i] = fm_load_wide(x, dtype, first + i) * factor * fm_float_or(&p->weight, first + i, 0, 1);
    fm_store_output(&p->out, dtype, row, first, count, y);
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_rms_norm_problem *p = problem;
  for (int32_t row = 0; row < p->rows; row++, fm_checkpoint())
    normalize(p, fm_rms_norm_row(p, row));
  return FM_OK;
}

const fm_kernel fm_rms_norm_reference = {
    .name = "rms_norm.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
