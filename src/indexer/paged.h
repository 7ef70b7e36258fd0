/* What the paged indexer's kernels share. */
#ifndef FM_INDEXER_PAGED_H
#define FM_INDEXER_PAGED_H

#include "core/pages.h"
#include "indexer/cache.h"
#include "indexer/indexer.h"

FM_BEGIN_C

typedef struct fm_paged_indexer_problem {
  /* With T as one dimension. `ends` holds the lengths; k, k_scale and starts are absent, and so is
   * q_scale under an FP4 q. `keys` is max_pages * page_size, and for scores at most their S. */
  fm_indexer_problem indexer;
  fm_view q_block_scales; /* u8 [T, H, D / 32] with a last stride of 1, if q is in FP4 */
  fm_key_cache cache;
  fm_page_table table;
  int32_t score_columns; /* S of `scores` */
  bool slots;
} fm_paged_indexer_problem;

/* For code that the two indexers share, which passes the first member around. */
FM_INLINE const fm_paged_indexer_problem *fm_paged_problem_of(const fm_indexer_problem *indexer) {
  return (const fm_paged_indexer_problem *)indexer;
}

/* Element d of q[t, h], exactly, in any of q's formats. */
FM_INLINE float fm_paged_q(const fm_paged_indexer_problem *p, int64_t t, int64_t h, int64_t d) {
  const void *row = fm_at(&p->indexer.q, t, h);
  if (p->indexer.q.dtype == FM_U8)
    return fm_load_fp4((const uint8_t *)row, (const uint8_t *)fm_at(&p->q_block_scales, t, h), d);
  return fm_load_float(row, p->indexer.q.dtype, d);
}

/* Puts slots in place of the positions in query t's result, if the caller wants those. */
FM_INLINE void fm_paged_emit_slots(const fm_paged_indexer_problem *p, int32_t t) {
  int32_t *row = (int32_t *)fm_at(&p->indexer.indices, t, 0);
  for (int32_t i = 0; p->slots && i < p->indexer.topk && row[i] >= 0; i++)
    row[i] = fm_slot_of(&p->table, fm_sequence_of(&p->table, t), row[i]);
}

extern const fm_kernel fm_paged_indexer_scores_reference, fm_paged_indexer_scores_gpu,
    fm_paged_indexer_scores_sm90, fm_paged_indexer_scores_sm90_usual,
    fm_paged_indexer_scores_sm90_tma;
extern const fm_kernel fm_paged_indexer_topk_reference, fm_paged_indexer_topk_gpu,
    fm_paged_indexer_topk_sm90, fm_paged_indexer_topk_sm90_usual, fm_paged_indexer_topk_sm90_tma;
extern const fm_kernel *const fm_paged_indexer_scores_kernels[];
FM_DECLARE_CPU_KERNELS(fm_paged_indexer_scores);
FM_DECLARE_CPU_KERNELS(fm_paged_indexer_topk);

FM_END_C

#endif
