/* The CPU kernel of both indexers, which differ in where they find their keys. */
#ifndef FM_INDEXER_SCAN_CPU_H
#define FM_INDEXER_SCAN_CPU_H

#include "cpu/matmul.h"
#include "indexer/indexer.h"

#define fm_scan_workspace FM_ISA_SYMBOL(fm_scan_workspace)
#define fm_scan_run FM_ISA_SYMBOL(fm_scan_run)

enum { FM_KEY_TILE = 96 }; /* a multiple of FM_TILE_ROWS and of FM_LANES */

/* Consecutive keys of a sequence. */
typedef struct fm_key_tile {
  fm_range keys;
  bool masked; /* all of them, and then they have no addresses */
  const void *at[FM_KEY_TILE];
  const void *scales_at[FM_KEY_TILE]; /* an element of k_scale, a page's f32, or FP4's scales */
} fm_key_tile;

typedef struct fm_scan {
  const fm_indexer_problem *p;
  const fm_view *q_block_scales; /* read if q is in FP4 */
  fm_dtype key_dtype;            /* FM_U8 for FP4 */
  bool has_key_scales;           /* one for each key */
  int32_t columns;               /* of the scores */
  int32_t group;                 /* divides T; queries of different groups share no keys */
  /* Queries with the same number have the same keys. NULL if all do. */
  int32_t (*sequence_of)(const fm_indexer_problem *p, int32_t t);
  /* Fills in a tile whose keys are set. It may end the tile early, but not leave it empty. */
  void (*locate)(const fm_indexer_problem *p, int32_t sequence, fm_key_tile *tile);
  /* Optional: rewrites the positions that query t has selected. */
  void (*renumber)(const fm_indexer_problem *p, int32_t t);
} fm_scan;

/* They select if the problem has `indices`, and otherwise write the scores. */
size_t fm_scan_workspace(fm_scan scan, const fm_exec *exec);
fm_status fm_scan_run(fm_scan scan, const fm_exec *exec);

#define FM_SCAN_KERNEL(operation, workspace_, run_) \
  {.name = FM_ISA_KERNEL_NAME(operation),           \
   .backend = FM_ISA_BACKEND,                       \
   .workspace = (workspace_),                       \
   .run = (run_)}

#endif
