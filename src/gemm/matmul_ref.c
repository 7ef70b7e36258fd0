/* The definition of the plain matrix product. */
#include "gemm/matmul.h"

static double element(const fm_view *view, int64_t i, int64_t k) {
  return fm_load_float(fm_at(view, i, k), view->dtype, 0);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_matmul_problem *p = problem;
  for (int64_t i = 0; i < p->rows; i++)
    for (int64_t j = 0; j < p->columns; j++, fm_checkpoint()) {
      double sum = 0;
      for (int64_t k = 0; k < p->depth; k++, fm_checkpoint_at(k))
        sum += element(&p->left, i, k) * element(&p->right, j, k);
      fm_store_float(fm_at(&p->out, i, j), p->out.dtype, 0, (float)sum);
    }
  return FM_OK;
}

const fm_kernel fm_plain_matmul_reference = {
    .name = "plain_matmul.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
