/* The definition of gathering from a cache. */
#include "kv_cache/gather.h"

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_gather_problem *p = problem;
  for (int64_t i = 0; i < p->rows; i++, fm_checkpoint()) {
    const int32_t slot = fm_gather_slot(p, i);
    uint16_t *out = fm_at(&p->out, i, 0);
    for (int32_t d = 0; d < p->cache.dim; d++)
      out[d] = slot < 0
                   ? 0
                   : fm_kv_element(&p->cache, fm_kv_locate(&p->cache, slot), d, fm_gather_scale(p));
  }
  return FM_OK;
}

const fm_kernel fm_kv_gather_reference = {
    .name = "kv_gather.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
