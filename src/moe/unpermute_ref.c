/* The definition of the weighted sum of each token's rows. */
#include "moe/unpermute.h"

static float sum_of(const fm_unpermute_problem *p, int64_t token, int64_t d) {
  double total = 0;
  for (int64_t first = 0; first < p->choices; first += FM_LONGEST_CHAIN) {
    float chain = 0;
    for (int64_t j = first; j < fm_min(first + FM_LONGEST_CHAIN, p->choices);
         j++, fm_checkpoint_at(j)) {
      const int32_t row = fm_unpermute_row(p, token, j);
      if (row >= 0)
        chain += fm_float_or(&p->weights, token, j, 1) *
                 fm_load_float(fm_at(&p->x, row, 0), p->x.dtype, d);
    }
    total += chain;
  }
  float sum = (float)total;
  if (p->addend.data)
    sum += fm_load_float(fm_at(&p->addend, token, 0), p->addend.dtype, d);
  return sum;
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_unpermute_problem *p = problem;
  for (int64_t token = 0; token < p->tokens; token++, fm_checkpoint())
    for (int64_t d = 0; d < p->width; d++)
      fm_store_float(fm_at(&p->out, token, 0), p->out.dtype, d, sum_of(p, token, d));
  return FM_OK;
}

const fm_kernel fm_moe_unpermute_reference = {
    .name = "moe_unpermute.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
