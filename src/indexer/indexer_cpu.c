/* The CPU scan over keys in one tensor. */
#include "indexer/scan_cpu.h"

static bool has_key_scales(const fm_indexer_problem *p) {
  return p->k_scale.dtype != FM_DTYPE_NONE;
}

static void locate(const fm_indexer_problem *p, int32_t sequence, fm_key_tile *tile) {
  (void)sequence;
  const int32_t first = tile->keys.start;
  const int32_t count = tile->keys.end - first;
  for (int32_t i = 0; i < count; i++)
    tile->at[i] = fm_at(&p->k, first + i, 0);
  for (int32_t i = 0; has_key_scales(p) && i < count; i++)
    tile->scales_at[i] = fm_at(&p->k_scale, first + i, 0);
}

static fm_scan scan_of(const fm_indexer_problem *p) {
  return (fm_scan){.p = p,
                   .key_dtype = p->k.dtype,
                   .has_key_scales = has_key_scales(p),
                   .columns = p->keys,
                   .group = p->queries,
                   .locate = locate};
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  return fm_scan_workspace(scan_of(problem), exec);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  return fm_scan_run(scan_of(problem), exec);
}

const fm_kernel FM_ISA_SYMBOL(fm_indexer_scores) = FM_SCAN_KERNEL("indexer_scores", workspace, run);
const fm_kernel FM_ISA_SYMBOL(fm_indexer_topk) = FM_SCAN_KERNEL("indexer_topk", workspace, run);
