/* The definition of the lightning indexer, for keys from any source. */
#ifndef FM_INDEXER_DEFINITION_H
#define FM_INDEXER_DEFINITION_H

#include "indexer/indexer.h"

/* How a reference reads its operands. A key's slot is where it is stored. */
typedef struct fm_indexer_operands {
  /* The slot of query t's key s, which is in its range; -1 if the key is masked. */
  int32_t (*slot)(const fm_indexer_problem *p, int32_t t, int32_t s);
  double (*dot)(const fm_indexer_problem *p, int32_t t, int32_t h, int32_t slot);
  float (*key_scale)(const fm_indexer_problem *p, int32_t slot);
} fm_indexer_operands;

extern const fm_indexer_operands fm_flat_operands, fm_paged_operands;

/* `columns` is the width of the scores. */
void fm_indexer_define_scores(const fm_indexer_problem *p, const fm_indexer_operands *operands,
                              int32_t columns);

/* `problem` is, or starts with, an fm_indexer_problem. */
size_t fm_indexer_define_topk_workspace(const void *problem, const fm_exec *exec);
void fm_indexer_define_topk(const fm_indexer_problem *p, const fm_indexer_operands *operands,
                            const fm_exec *exec);

#endif
