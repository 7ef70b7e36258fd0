/* The paged top-k on Hopper, whose time follows the lengths and not the block table's width. */
#ifndef FM_INDEXER_PAGED_TIERS_CUH
#define FM_INDEXER_PAGED_TIERS_CUH

#include "indexer/paged_passes.cuh"

/* Like fm_paged_run_topk and fm_paged_topk_workspace, to which they leave what does not suit
 * topk/sieve.cuh. */
fm_status fm_paged_run_tiers(const fm_paged_indexer_problem &p, fm_paged_scorer score,
                             const fm_exec *exec);
size_t fm_paged_tiers_workspace(const void *problem, const fm_exec *exec);

#endif
