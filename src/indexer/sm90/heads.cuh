/* The epilogue: the weighted sum of ReLUs over the heads in a wgmma accumulator. */
#ifndef FM_INDEXER_SM90_HEADS_CUH
#define FM_INDEXER_SM90_HEADS_CUH

#include "gpu/numeric.cuh"

/* LANES neighbouring lanes share a query. A lane starts with two keys, 8 apart; if it shares, it
 * ends with only the one that the low bit of its index picks, in sums[0]. */
template <int LANES, int HEADS>
FM_DEVICE void fm_sum_heads(const float (&acc)[2 * HEADS], const float (&weights)[HEADS],
                            float (&sums)[2]) {
  float chains[4];
#pragma unroll
  for (int i = 0; i < 2 * HEADS; i++) {
    const float weight = weights[i / 4 * 2 + i % 2];
    chains[i % 4] = i < 4 ? fm_rounded_product(weight, fm_relu(acc[i]))
                          : fmaf(weight, fm_relu(acc[i]), chains[i % 4]);
  }
  sums[0] = chains[0] + chains[1];
  sums[1] = chains[2] + chains[3];
  if constexpr (LANES > 1) {
    const bool odd = fm_lane() & 1;
    sums[0] = (odd ? sums[1] : sums[0]) + fm_shuffle_xor(odd ? sums[0] : sums[1], 1);
  }
  if constexpr (LANES > 2)
    sums[0] += fm_shuffle_xor(sums[0], 2);
}

#endif
