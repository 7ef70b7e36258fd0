/* What the paged indexer's kernels share. */
#ifndef FM_INDEXER_PAGED_H
#define FM_INDEXER_PAGED_H

#include "core/pages.h"
#include "indexer/cache.h"
#include "indexer/indexer.h"

FM_BEGIN_C

typedef struct fm_paged_indexer_problem {
  /* With T as one dimension. `ends` holds the lengths; k, k_scale and starts are absent, and so is
   * q_scale under an FP4 q. `keys` is max_pages * page_size, and for scores no more than their S.
   */
  fm_indexer_problem indexer;
  fm_view q_block_scales; /* u8 [T, H, D / 32] with a last stride of 1, if q is in FP4 */
  fm_key_cache cache;
  fm_page_table table;
  int32_t score_columns; /* S of `scores` */
  bool slots;
} fm_paged_indexer_problem;

/* Element d of q[t, h], exactly, in any of q's formats. */
FM_INLINE float fm_paged_q(const fm_paged_indexer_problem *p, int64_t t, int64_t h, int64_t d) {
  const void *row = fm_at(&p->indexer.q, t, h);
  if (p->indexer.q.dtype == FM_U8)
    return fm_load_fp4((const uint8_t *)row, (const uint8_t *)fm_at(&p->q_block_scales, t, h), d);
  return fm_load_float(row, p->indexer.q.dtype, d);
}

extern const fm_kernel fm_paged_indexer_scores_reference, fm_paged_indexer_scores_gpu,
    fm_paged_indexer_scores_sm90;
extern const fm_kernel fm_paged_indexer_topk_reference, fm_paged_indexer_topk_gpu,
    fm_paged_indexer_topk_sm90;
FM_DECLARE_CPU_KERNELS(fm_paged_indexer_scores);
FM_DECLARE_CPU_KERNELS(fm_paged_indexer_topk);

FM_END_C

#endif
