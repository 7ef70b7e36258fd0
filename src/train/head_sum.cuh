/* What one head adds to a sum over heads, on a GPU. */
#ifndef FM_TRAIN_HEAD_SUM_CUH
#define FM_TRAIN_HEAD_SUM_CUH

#include "gpu/numeric.cuh"
#include "train/head_sum.h"

template <bool IS_MASS>
FM_DEVICE float fm_head_term(const fm_head_sum_problem &p, float z, float per_head) {
  if constexpr (IS_MASS)
    return per_head == -INFINITY ? 0 : fm_exp2(fmaf(z, p.scale, -per_head) * FM_LOG2_E);
  return per_head * fm_relu(z);
}

#endif
