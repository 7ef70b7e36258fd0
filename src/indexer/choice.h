/* The top-k that also chooses candidate blocks for later layers. It scores a pass of queries into
 * the workspace, once, and both selections read them there. Hopper has a kernel of its own for
 * V4.1. */
#ifndef FM_INDEXER_CHOICE_H
#define FM_INDEXER_CHOICE_H

#include "indexer/candidates.h"

FM_BEGIN_C

/* In the workspace, a masked key has -inf like any other, and may have been selected. */
FM_INLINE bool fm_selected_masked(const fm_paged_indexer_problem *p, int32_t t, int32_t place) {
  const int32_t position = ((const int32_t *)fm_at(&p->indexer.indices, t, 0))[place];
  const int32_t sequence = fm_sequence_of(&p->table, t);
  return position >= 0 && (sequence < 0 || fm_slot_of(&p->table, sequence, position) < 0);
}

/* Such a row has room for all scores above -inf. What is left goes to -inf, and then to NaN. */
FM_INLINE void fm_select_without_masked(const fm_paged_indexer_problem *p, int32_t t) {
  const fm_indexer_problem *in = &p->indexer;
  const float *scores = (const float *)fm_at(&in->scores, t, 0);
  const int32_t sequence = fm_sequence_of(&p->table, t);
  const int32_t length = sequence < 0 ? 0 : fm_indexer_range(in, t).end;
  int32_t above = 0;
  int32_t lowest = 0;
  for (int32_t s = 0; s < length; s++) {
    above += scores[s] > -INFINITY;
    lowest += scores[s] == -INFINITY && fm_slot_of(&p->table, sequence, s) >= 0;
  }
  lowest = (int32_t)fm_min(lowest, in->topk - above);
  int32_t next[2] = {above, above + lowest}; /* the places of -inf and of NaN, in order of rank */
  int32_t count = 0;
  for (int32_t s = 0; s < length; s++) {
    int32_t place = -1;
    if (scores[s] > -INFINITY) {
      place = in->sorted ? -1 : count;
      count++;
    } else if (fm_slot_of(&p->table, sequence, s) >= 0) {
      const bool is_nan = scores[s] != -INFINITY;
      if (next[is_nan] < (is_nan ? in->topk : above + lowest)) {
        place = in->sorted ? next[is_nan] : count;
        next[is_nan]++;
        count++;
      }
    }
    if (place >= 0)
      ((int32_t *)fm_at(&in->indices, t, 0))[place] = s;
    if (place >= 0 && in->values.data)
      ((float *)fm_at(&in->values, t, 0))[place] = scores[s];
  }
  for (; count < in->topk; count++)
    fm_indexer_emit(in, t, 0, count, 0);
}

/* Drops the masked keys from a pass's selection, and puts slots in place if they are wanted. */
fm_status fm_finish_choice_on_gpu(const fm_paged_indexer_problem *pass, const fm_exec *exec);

extern const fm_kernel fm_choosing_topk_sm90;
extern const fm_kernel *const fm_choosing_topk_kernels[];

FM_END_C

#endif
