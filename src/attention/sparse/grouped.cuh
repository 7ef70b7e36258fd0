/* Sparse prefill on Hopper with few heads, where neighbouring queries may share a tile. */
#ifndef FM_ATTENTION_SPARSE_GROUPED_CUH
#define FM_ATTENTION_SPARSE_GROUPED_CUH

#include "attention/sparse/schedule.cuh"

/* Whether a call that suits Hopper's kernels can be grouped, and is long enough to find out if that
 * pays. */
bool fm_might_group(const fm_sparse_problem &p, const fm_exec *exec);

struct fm_grouping {
  fm_sparse_way way;     /* whose splits are yet to be combined */
  const int32_t *chosen; /* on the device: 1 if the groups ran, or else 0 */
};

void fm_reserve_for_groups(const fm_sparse_problem &p, const fm_exec *exec, fm_arena *arena);
fm_status fm_attend_if_grouping_pays(const fm_sparse_problem &p, const fm_exec *exec,
                                     fm_arena *arena, fm_grouping *grouping);

#endif
