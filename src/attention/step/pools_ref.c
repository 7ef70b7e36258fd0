/* The definition of expanding pools. */
#include "attention/step/pools.h"

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_pools_problem *p = problem;
  for (int32_t t = 0; t < p->tokens; t++, fm_checkpoint())
    for (int32_t j = 0; j < p->width; j++)
      *(int32_t *)fm_at(&p->indices, t, j) =
          fm_expanded_at(p, t, fm_token_at(&p->table, &p->positions, t), j);
  return FM_OK;
}

const fm_kernel fm_expand_pools_reference = {
    .name = "expand_pools.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
