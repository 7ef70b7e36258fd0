/* The portable indexer's kernel for many queries. */
#ifndef FM_INDEXER_PREFILL_GPU_CUH
#define FM_INDEXER_PREFILL_GPU_CUH

#include "indexer/lists.cuh"

extern const fm_indexer_tiling fm_prefill_tiling;

bool fm_suits_prefill_tiling(const fm_indexer_problem &p);

#endif
