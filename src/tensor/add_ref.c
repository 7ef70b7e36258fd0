/* The definition of the element-wise sum. An f32 has over twice the precision of bf16 and f16, so
 * a sum that is rounded to it first still ends as the nearest one. */
#include "tensor/add.h"

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_add_problem *p = problem;
  const fm_dtype dtype = p->out.dtype;
  for (int64_t row = 0; row < fm_add_rows(p); row++, fm_checkpoint())
    for (int64_t column = 0; column < p->shape[0]; column++) {
      const fm_add_offsets at = fm_add_locate(p, row, column);
      fm_store_float(p->out.data, dtype, at.out,
                     fm_load_float(p->a.data, dtype, at.a) + fm_load_float(p->b.data, dtype, at.b));
    }
  return FM_OK;
}

const fm_kernel fm_add_reference = {
    .name = "add.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
