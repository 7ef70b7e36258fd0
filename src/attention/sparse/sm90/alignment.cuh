/* What all of Hopper's sparse attention kernels need of their tensors. */
#ifndef FM_ATTENTION_SPARSE_SM90_ALIGNMENT_CUH
#define FM_ATTENTION_SPARSE_SM90_ALIGNMENT_CUH

#include "attention/sparse/sparse.h"
#include "kv_cache/cache.cuh"

inline const char *fm_sparse_misalignment(const fm_sparse_problem &p) {
  if (!fm_rows_aligned(&p.q, 2, 16))
    return "the rows of q aligned to 16 bytes";
  if (!fm_kv_rows_aligned(&p.lists[0].cache, 16))
    return "the rows of kv aligned to 16 bytes";
  if (!fm_kv_rows_aligned(&p.lists[1].cache, 16))
    return "the rows of extra_kv aligned to 16 bytes";
  return fm_rows_aligned(&p.out, 2, 16) ? nullptr : "the rows of out aligned to 16 bytes";
}

#endif
