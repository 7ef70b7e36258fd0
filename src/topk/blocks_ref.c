/* The definition of choosing blocks. */
#include "topk/blocks.h"

static fm_status reduce(const fm_blocks_problem *p, const fm_exec *exec) {
  (void)exec;
  for (int64_t row = 0; row < p->rows.rows; row++, fm_checkpoint()) {
    p->counts[row] = fm_last_block(p, row);
    for (int64_t i = 0; i < p->counts[row]; i++, fm_checkpoint_at(i))
      fm_block_scores(p, row)[i] =
          fm_block_score((const float *)fm_topk_range(&p->rows, row) + i * p->size, p->size);
  }
  return FM_OK;
}

static fm_status finish(const fm_blocks_problem *p, const fm_exec *exec) {
  (void)exec;
  for (int64_t row = 0; row < p->rows.rows; row++, fm_checkpoint())
    fm_finish_blocks(p, row);
  return FM_OK;
}

static fm_status run(const void *problem, const fm_exec *exec) {
  return fm_run_blocks(problem, exec, reduce, finish);
}

const fm_kernel fm_topk_blocks_reference = {.name = "topk_blocks.reference",
                                            .backend = FM_BACKEND_REFERENCE,
                                            .workspace = fm_blocks_workspace,
                                            .run = run};
