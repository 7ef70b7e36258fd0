/* The definition of the softmax. */
#include "tensor/softmax.h"

static void softmax_row(const fm_softmax_problem *p, int64_t row) {
  const void *x = fm_at(&p->x, row, 0);
  const int64_t length = fm_softmax_length(p, row);
  double row_max = FM_SOFTMAX_FLOOR;
  for (int64_t i = 0; i < length; i++, fm_checkpoint_at(i))
    row_max = fmax(row_max, fm_load_float(x, p->x.dtype, i));
  double row_sum = 0;
  for (int64_t i = 0; i < length; i++, fm_checkpoint_at(i))
    row_sum += exp(fm_load_float(x, p->x.dtype, i) - row_max);

  for (int64_t i = 0; i < p->width; i++, fm_checkpoint_at(i)) {
    double result = fm_softmax_masked(p);
    if (i < length && row_sum != 0) {
      const double shifted = fm_load_float(x, p->x.dtype, i) - row_max;
      result = p->log ? shifted - log(row_sum) : exp(shifted) / row_sum;
    }
    fm_store_float(fm_at(&p->out, row, 0), p->out.dtype, i, (float)result);
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_softmax_problem *p = problem;
  for (int64_t row = 0; row < p->rows; row++, fm_checkpoint())
    softmax_row(p, row);
  return FM_OK;
}

const fm_kernel fm_softmax_reference = {
    .name = "softmax.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
