/* The definition of the reductions. */
#include "tensor/reduce.h"

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_reduce_problem *p = problem;
  const fm_strided *x = &p->tensors[FM_SOURCE];
  for (int64_t result = 0; result < p->results; result++, fm_checkpoint()) {
    fm_summary summary = fm_summary_of_nothing();
    double sum = 0;
    double squares = 0;
    for (int64_t term = 0; term < p->terms; term++, fm_checkpoint_at(term)) {
      const float value = fm_load_float(x->data, x->dtype,
                                        fm_offset_in(&p->modes, FM_KEPT, x, result) +
                                            fm_offset_in(&p->modes, FM_REDUCED, x, term));
      sum += value;
      squares += (double)value * value;
      summary = (fm_summary){(float)sum, (float)squares, fmaxf(summary.max, value),
                             fminf(summary.min, value)};
    }
    fm_store_summary(p, result, summary);
  }
  return FM_OK;
}

const fm_kernel fm_reduce_reference = {
    .name = "reduce.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
