/* Which elements of a row are sampled, to guess a threshold. Plain C, so that a test can build
 * scores that fool the guess. */
#ifndef FM_TOPK_SAMPLE_H
#define FM_TOPK_SAMPLE_H

#include "../core/base.h"

#define FM_MAX_SAMPLES 1024

/* Log2 of the indexer's number of samples among `length` keys. More keep the lists shorter, but
 * each costs as much as a key. */
FM_INLINE int fm_sample_bits(int32_t length) { return 8 + (length > 16384) + (length > 49152); }

/* The same for top-k, up to 2^20 keys: a sample stands for at most 128 of them. */
FM_INLINE int fm_sieve_sample_bits(int32_t length) {
  return 10 + (length > 1 << 16) + (length > 1 << 18) + (length > 1 << 19);
}

/* Sample i is somewhere in the i-th equal part of the keys, so no two are the same. The jitter
 * keeps a period in the scores from lining up with the samples. */
FM_INLINE int32_t fm_sample_offset(int32_t length, int bits, uint32_t i) {
  uint32_t jitter = (i + 1) * 0x9e3779b1u;
  jitter = (jitter ^ jitter >> 15) * 0x85ebca6bu;
  const uint64_t start = ((uint64_t)i * (uint32_t)length + (1u << bits) - 1) >> bits;
  return (int32_t)(start + ((uint64_t)jitter * ((uint32_t)length >> bits) >> 32));
}

#endif
