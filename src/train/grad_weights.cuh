/* Storing a gradient of the indexer's weights on a GPU. */
#ifndef FM_TRAIN_GRAD_WEIGHTS_CUH
#define FM_TRAIN_GRAD_WEIGHTS_CUH

#include "gpu/pairs.cuh"
#include "train/gradients.h"

FM_DEVICE void fm_store_grad_weight(const fm_indexer_gradients &p, int64_t t, int h, float value) {
  void *to = fm_at(&p.grad_weights, t, h);
  if (p.grad_weights.dtype == FM_F32)
    *(float *)to = value;
  else
    *(uint16_t *)to = (uint16_t)fm_narrow_pair(p.grad_weights.dtype, value, 0);
}

#endif
