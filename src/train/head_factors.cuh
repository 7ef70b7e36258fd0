/* The first step of sparse attention's gradients on a GPU. */
#ifndef FM_TRAIN_HEAD_FACTORS_CUH
#define FM_TRAIN_HEAD_FACTORS_CUH

#include "core/arena.h"
#include "gpu/numeric.cuh"
#include "train/gradients.h"

/* [T, H], with no gaps. */
static inline fm_head_factors *fm_plan_head_factors(const fm_attention_gradients &p,
                                                    fm_arena *arena) {
  return (fm_head_factors *)fm_arena_take(arena, (int64_t)p.base.lists.queries * p.base.heads,
                                          sizeof(fm_head_factors));
}

/* Fills them in, and writes grad_sink if it is wanted. */
fm_status fm_make_head_factors(const fm_attention_gradients &p, fm_head_factors *factors,
                               const fm_exec *exec);

/* e of gradients.h. It is clamped to 1 because the rounding of a huge lse alone could make it
 * overflow. */
FM_DEVICE float fm_recompute_probability(float score, float scale, float lse) {
  return fm_exp2(fm_max_or_nan(fmaf(score, -scale, lse), 0) * -FM_LOG2_E);
}

#endif
