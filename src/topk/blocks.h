/* What the kernels that choose blocks share. Each reduces the blocks to their scores, leaves the
 * selection to fm_topk, and then finishes the rows. */
#ifndef FM_TOPK_BLOCKS_H
#define FM_TOPK_BLOCKS_H

#include "topk/topk.h"

FM_BEGIN_C

typedef struct fm_blocks_problem {
  fm_topk_problem rows;
  int32_t size;
  int32_t pitch; /* of `scores`; at least the most blocks that precede a last one */
  /* In the workspace. Neither has a row's last block. */
  float *scores;
  int32_t *counts;
} fm_blocks_problem;

/* The number of a row's last block, or -1 if it has none. */
FM_INLINE int32_t fm_last_block(const fm_blocks_problem *p, int64_t row) {
  const int32_t length = fm_topk_length(&p->rows, row);
  return length ? (length - 1) / p->size : -1;
}

FM_INLINE float *fm_block_scores(const fm_blocks_problem *p, int64_t row) {
  return p->scores + row * p->pitch;
}

FM_INLINE float fm_block_score(const float *x, int32_t size) {
  float largest = -INFINITY;
  for (int32_t i = 0; i < size; i++)
    largest = x[i] > largest ? x[i] : largest;
  return largest;
}

/* Whether the result keeps what fm_topk has chosen. */
FM_INLINE bool fm_block_counts(const fm_blocks_problem *p, int64_t row, int32_t block) {
  return block >= 0 && fm_block_scores(p, row)[block] > -INFINITY;
}

static inline void fm_finish_blocks(const fm_blocks_problem *p, int64_t row) {
  int32_t *blocks = (int32_t *)fm_at(&p->rows.indices, row, 0);
  int32_t kept = 0;
  for (int32_t i = 0; i < p->rows.k - 1; i++)
    if (fm_block_counts(p, row, blocks[i]))
      blocks[kept++] = blocks[i];
  for (int32_t i = kept; i < p->rows.k; i++)
    blocks[i] = i == kept ? fm_last_block(p, row) : -1;
}

typedef fm_status fm_blocks_step(const fm_blocks_problem *p, const fm_exec *exec);

fm_blocks_step fm_finish_blocks_on_gpu;
size_t fm_blocks_workspace(const void *problem, const fm_exec *exec);
fm_status fm_run_blocks(const void *problem, const fm_exec *exec, fm_blocks_step *reduce,
                        fm_blocks_step *finish);

extern const fm_kernel fm_topk_blocks_reference, fm_topk_blocks_gpu;
FM_DECLARE_CPU_KERNELS(fm_topk_blocks);

FM_END_C

#endif
