/* Storing the indexer's gradients on a GPU. */
#ifndef FM_TRAIN_STORE_CUH
#define FM_TRAIN_STORE_CUH

#include "gpu/numeric.cuh"
#include "train/gradients.h"

FM_DEVICE void fm_store_grad_weight(const fm_indexer_gradients &p, int64_t t, int h, float value) {
  void *to = fm_at(&p.grad_weights, t, h);
  if (p.grad_weights.dtype == FM_F32)
    *(float *)to = value;
  else
    *(uint16_t *)to = (uint16_t)fm_narrow_pair(p.grad_weights.dtype, value, 0);
}

/* Pair number `pair` of row [i, j] of an f32 or bf16 gradient, whose rows are aligned to pairs. */
FM_DEVICE void fm_store_gradient_pair(const fm_view &gradient, int64_t i, int64_t j, int pair,
                                      float2 x) {
  if (gradient.dtype == FM_F32)
    ((float2 *)fm_at(&gradient, i, j))[pair] = x;
  else
    ((uint32_t *)fm_at(&gradient, i, j))[pair] = fm_pack_bf16(x.x, x.y);
}

#endif
