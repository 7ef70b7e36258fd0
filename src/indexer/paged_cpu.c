/* The CPU scan over keys in a paged cache. */
#include "indexer/paged.h"
#include "indexer/scan_cpu.h"

static int32_t sequence_of(const fm_indexer_problem *indexer, int32_t t) {
  return fm_sequence_of(&fm_paged_problem_of(indexer)->table, t);
}

/* Puts `count` keys of a page, from its key `page_offset`, in the tile from its key `first`. */
static void point_at(const fm_key_cache *cache, int32_t page, int32_t page_offset, int32_t count,
                     fm_key_tile *tile, int32_t first) {
  const uint8_t *key = fm_cached_key(cache, page, page_offset);
  const uint8_t *scale = fm_cached_scale(cache, page, page_offset);
  for (int32_t i = first; i < first + count;
       i++, key += cache->key_bytes, scale += cache->scale_bytes) {
    tile->at[i] = key;
    tile->scales_at[i] = scale;
    __builtin_prefetch(scale, 0, 2); /* the matmul prefetches only the keys */
  }
}

/* The tile ends where pages that exist meet pages that do not. */
static void locate(const fm_indexer_problem *indexer, int32_t sequence, fm_key_tile *tile) {
  const fm_paged_indexer_problem *p = fm_paged_problem_of(indexer);
  const int32_t page_size = p->table.page_size;
  const fm_range keys = tile->keys;
  tile->masked = sequence < 0;
  if (tile->masked)
    return;
  int32_t entry = keys.start / page_size;
  for (int32_t s = keys.start; s < keys.end; s = ++entry * page_size) {
    const int32_t page = fm_table_entry(&p->table, sequence, entry);
    const bool masked = !fm_page_exists(&p->table, page);
    if (s > keys.start && masked != tile->masked) {
      tile->keys.end = s;
      return;
    }
    tile->masked = masked;
    const int32_t page_offset = s - entry * page_size;
    if (!masked)
      point_at(&p->cache, page, page_offset, (int32_t)fm_min(page_size - page_offset, keys.end - s),
               tile, s - keys.start);
  }
}

static void renumber(const fm_indexer_problem *indexer, int32_t t) {
  fm_paged_emit_slots(fm_paged_problem_of(indexer), t);
}

static fm_scan scan_of(const fm_paged_indexer_problem *p) {
  const bool grouped = p->table.sequences.dtype == FM_DTYPE_NONE;
  return (fm_scan){.p = &p->indexer,
                   .q_block_scales = &p->q_block_scales,
                   .key_dtype = p->cache.format == FM_KEYS_FP4 ? FM_U8 : p->indexer.q.dtype,
                   .has_key_scales = p->cache.format == FM_KEYS_FP8,
                   .columns = p->score_columns,
                   .group = grouped ? p->table.queries_per_sequence : p->indexer.queries,
                   .sequence_of = sequence_of,
                   .locate = locate,
                   .renumber = renumber};
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  return fm_scan_workspace(scan_of(problem), exec);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  return fm_scan_run(scan_of(problem), exec);
}

const fm_kernel FM_ISA_SYMBOL(fm_paged_indexer_scores) = FM_SCAN_KERNEL("paged_indexer_scores",
                                                                        workspace, run);
const fm_kernel FM_ISA_SYMBOL(fm_paged_indexer_topk) = FM_SCAN_KERNEL("paged_indexer_topk",
                                                                      workspace, run);
