/* The definition of appending to a cache. */
#include "kv_cache/append.h"
#include "kv_cache/store.h"

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_append_problem *p = problem;
  float row[FM_KV_MAX_DIM] = {0};
  for (int64_t t = 0; t < p->tokens; t++, fm_checkpoint()) {
    for (int32_t d = 0; d < p->cache.dim; d++)
      row[d] = fm_append_element(p, t, d) / fm_append_scale(p);
    fm_kv_store_reference(&p->cache, fm_append_slot(p, t), row);
  }
  return FM_OK;
}

const fm_kernel fm_kv_append_reference = {
    .name = "kv_append.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
