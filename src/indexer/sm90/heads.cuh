/* The epilogue: the weighted sum of ReLUs over the heads in a wgmma accumulator. */
#ifndef FM_INDEXER_SM90_HEADS_CUH
#define FM_INDEXER_SM90_HEADS_CUH

#include "gpu/numeric.cuh"

/* A lane has two keys, 8 apart. It deals its heads out to one or two CHAINS of additions. */
template <int CHAINS, int HEADS>
FM_DEVICE void fm_sum_heads(const float (&acc)[2 * HEADS], const float (&weights)[HEADS],
                            float (&sums)[2]) {
  float chains[2][CHAINS];
#pragma unroll
  for (int i = 0; i < 2 * HEADS; i++) {
    const int head = i / 4 * 2 + i % 2;
    float &chain = chains[i / 2 % 2][head % CHAINS];
    chain = head < CHAINS ? fm_rounded_product(weights[head], fm_relu(acc[i]))
                          : fmaf(weights[head], fm_relu(acc[i]), chain);
  }
#pragma unroll
  for (int key = 0; key < 2; key++)
    sums[key] = CHAINS == 1 ? chains[key][0] : chains[key][0] + chains[key][CHAINS - 1];
}

/* If LANES neighbouring lanes share a query, each ends with only the key that the low bit of its
 * index picks, in sums[0]. */
template <int LANES> FM_DEVICE void fm_join_lanes(float (&sums)[2]) {
  if constexpr (LANES > 1) {
    const bool odd = fm_lane() & 1;
    sums[0] = (odd ? sums[1] : sums[0]) + fm_shuffle_xor(odd ? sums[0] : sums[1], 1);
  }
  if constexpr (LANES > 2)
    sums[0] += fm_shuffle_xor(sums[0], 2);
}

#endif
