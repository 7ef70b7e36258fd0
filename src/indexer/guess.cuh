/* Guessing a query's threshold from a sample of its scores, so that its list seldom fills. */
#ifndef FM_INDEXER_GUESS_CUH
#define FM_INDEXER_GUESS_CUH

#include "topk/guess.cuh"
#include "topk/select.cuh"

/* A rank that `wanted` samples reach, or 0. Warp-collective; `count` is a multiple of 256. */
FM_DEVICE uint64_t fm_guess_threshold(const fm_candidate *samples, int count, int wanted) {
  constexpr int OWN = FM_MAX_SAMPLES / FM_WARP_SIZE;
  constexpr int CHUNK = 256 / FM_WARP_SIZE;
  uint64_t ranks[OWN] = {};
  fm_candidate_batch<OWN>(samples, count, fm_lane(), FM_WARP_SIZE)
      .for_each([&](fm_candidate c, int i) { ranks[i] = fm_rank_of(c); });
  uint64_t threshold = 0;
#pragma unroll 1
  for (uint64_t bit = 1ull << 63; bit; bit >>= 1) {
    int reaching = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      if (i % CHUNK == 0 && i * FM_WARP_SIZE >= count)
        break;
      reaching += ranks[i] >= (threshold | bit);
    }
    reaching = fm_warp_sum(reaching);
    threshold |= reaching >= wanted ? bit : 0;
    if (reaching == wanted)
      break;
  }
  return threshold;
}

#endif
