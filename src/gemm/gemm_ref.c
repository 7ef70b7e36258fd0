/* The definition of the block-scaled matrix product. */
#include "gemm/gemm.h"

static double dot(const fm_gemm_problem *p, int32_t group, int64_t row, int64_t column) {
  double sum = 0;
  for (int64_t first = 0; first < p->k; first += FM_GEMM_BLOCK_STEP) {
    double block = 0;
    for (int64_t k = first; k < fm_min(first + FM_GEMM_BLOCK_STEP, p->k); k++)
      block += (double)fm_operand_value(&p->a, group, row, k) *
               fm_operand_value(&p->b, group, column, k);
    sum += block * fm_operand_scale(&p->a, group, row, first) *
           fm_operand_scale(&p->b, group, column, first);
  }
  return sum;
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_gemm_problem *p = problem;
  for (int32_t slab = 0; slab < fm_gemm_slabs(p); slab++)
    for (int64_t turn = 0; turn < p->m; turn++) {
      const int64_t row = (p->chunks.first_row + turn) % p->m;
      if (p->chunks.signals)
        fm_await_chunk_of(&p->chunks, (int64_t)slab * p->m + row);
      const int32_t group = fm_gemm_group_of(p, slab, row);
      for (int64_t column = 0; group >= 0 && column < p->n; column++, fm_checkpoint())
        fm_gemm_epilogue(p, group, row, column, (float)dot(p, group, row, column));
    }
  fm_gemm_poison_if_late(p);
  return FM_OK;
}

const fm_kernel fm_gemm_reference = {
    .name = "gemm.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
