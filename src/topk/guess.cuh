/* How high a threshold to guess from the samples of sample.h. */
#ifndef FM_TOPK_GUESS_CUH
#define FM_TOPK_GUESS_CUH

#include "gpu/warp.cuh"
#include "topk/sample.h"

/* How many of `samples` drawn from `length` keys to let through. The best k keys hold that many
 * for about one query in 10^5, whatever the scores, and only then is the guess too high. */
FM_DEVICE int fm_samples_to_pass(int k, int samples, int length) {
  const float expected = __fdividef((float)k * (float)samples, (float)length);
  return (int)(expected + 4.2f * __fsqrt_rn(expected)) + 4;
}

#endif
