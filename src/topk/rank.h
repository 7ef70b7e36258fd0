/* The order of selection, shared with the families that select. */
#ifndef FM_TOPK_RANK_H
#define FM_TOPK_RANK_H

#include "core/convert.h"

/* An unsigned key that orders as selection orders scores: -0 equals +0, and NaN is least. */
FM_INLINE uint32_t fm_score_key(float score) {
  const uint32_t bits = fm_bits_of(score);
  const uint32_t magnitude = bits & 0x7fffffff;
  if (magnitude > 0x7f800000)
    return 0;
  return bits >> 31 ? 0x80000000 - magnitude : 0x80000000 + magnitude;
}

FM_INLINE float fm_key_score(uint32_t key) {
  if (key == 0)
    return fm_float_of(0x7fc00000);
  return fm_float_of(key >> 31 ? key - 0x80000000 : 0x80000000 | (0x80000000 - key));
}

/* A score and its position in one number. The larger rank wins, and no two in a row are equal. */
FM_INLINE uint64_t fm_rank(float score, int32_t position) {
  return (uint64_t)fm_score_key(score) << 32 | ~(uint32_t)position;
}

FM_INLINE float fm_rank_score(uint64_t rank) { return fm_key_score((uint32_t)(rank >> 32)); }
FM_INLINE int32_t fm_rank_position(uint64_t rank) { return (int32_t)~(uint32_t)rank; }

/* Swaps a rank's halves, so that larger means a lower position; twice restores the rank. */
FM_INLINE uint64_t fm_rank_swap(uint64_t rank) { return rank << 32 | rank >> 32; }

#endif
