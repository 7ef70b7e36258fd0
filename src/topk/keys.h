/* Scores as vectors of signed keys, for *_cpu.c files. Keys order as fm_score_key's do, and being
 * integers they ignore the thread's flush-to-zero mode. */
#ifndef FM_TOPK_KEYS_H
#define FM_TOPK_KEYS_H

#include "cpu/convert.h"
#include "topk/rank.h"

enum {
  /* Makes +inf the largest key, so that a positive NaN wraps around to join the negative ones. */
  FM_KEY_OFFSET = 0x7fffff,
  FM_NAN_KEY = -0x7f800001 + FM_KEY_OFFSET,
  FM_NO_KEY = FM_NAN_KEY - 1, /* pads a list to a whole vector */
  FM_ALL_LANES = (1 << FM_LANES) - 1
};

typedef struct fm_scores {
  const void *data;
  int64_t count;
  fm_dtype dtype;
  bool negated;
  int64_t prefetch_distance; /* in bytes; 0 for none */
} fm_scores;

FM_INLINE fm_scores fm_scores_between(fm_scores scores, int64_t start, int64_t end) {
  scores.data = (const char *)scores.data + start * fm_float_size(scores.dtype);
  scores.count = end - start;
  return scores;
}

/* Calls a forced-inline function with a constant dtype as its first argument. */
#define FM_WITH_DTYPE(dtype, function, ...)              \
  ((dtype) == FM_F32    ? function(FM_F32, __VA_ARGS__)  \
   : (dtype) == FM_BF16 ? function(FM_BF16, __VA_ARGS__) \
                        : function(FM_F16, __VA_ARGS__))

/* Keys in which a NaN is anything up to FM_NAN_KEY: enough to take a maximum of. */
FM_FORCE_INLINE fm_ivec fm_rough_keys(fm_vec x, bool negated) {
  const fm_ivec sign = ((fm_ivec)x >> 31) ^ -(int32_t)negated;
  return (fm_ivec)((fm_uvec)(fm_vec_magnitude(x) ^ sign) - (fm_uvec)sign + FM_KEY_OFFSET);
}

/* The whole vector at element i. */
FM_FORCE_INLINE fm_ivec fm_load_rough_keys(fm_dtype dtype, fm_scores scores, int64_t i) {
  return fm_rough_keys(fm_vec_load_as(dtype, scores.data, i, FM_LANES), scores.negated);
}

/* Prefetches into L2 the `count` scores that lie prefetch_distance ahead. It cannot fault. */
FM_FORCE_INLINE void fm_prefetch_scores(fm_dtype dtype, fm_scores scores, int64_t i,
                                        int64_t count) {
  const int64_t size = fm_float_size(dtype);
  FM_UNROLL
  for (int64_t byte = 0; byte < count * size; byte += 64)
    __builtin_prefetch((const char *)scores.data + scores.prefetch_distance + i * size + byte, 0,
                       2);
}

FM_FORCE_INLINE fm_ivec fm_exact_keys(fm_ivec rough) {
  return fm_ivec_max(rough, fm_ivec_splat(FM_NAN_KEY));
}

/* The keys at element i, with FM_NO_KEY past the end. */
FM_FORCE_INLINE fm_ivec fm_load_keys(fm_dtype dtype, fm_scores scores, int64_t i) {
  const int64_t left = scores.count - i;
  if (left >= FM_LANES)
    return fm_exact_keys(fm_load_rough_keys(dtype, scores, i));
  const fm_ivec rough = fm_rough_keys(fm_vec_load_as(dtype, scores.data, i, left), scores.negated);
  return (fm_ivec)fm_uvec_select(fm_ivec_iota() < (int32_t)left, (fm_uvec)fm_exact_keys(rough),
                                 (fm_uvec)fm_ivec_splat(FM_NO_KEY));
}

FM_INLINE float fm_score_of_key(int32_t key) {
  return fm_key_score((uint32_t)key - FM_KEY_OFFSET + 0x80000000);
}

FM_INLINE void fm_pad_keys(int32_t *keys, int64_t count) {
  fm_ivec_store(keys + count, fm_ivec_splat(FM_NO_KEY));
}

/* How many keys of a padded list beat each of `mine`. Doing this for a whole short list is
 * quadratic, but leaves no branch to mispredict. */
FM_INLINE fm_ivec fm_count_better(const int32_t *keys, int64_t count, fm_ivec mine) {
  fm_ivec better[4] = {0};
  for (int64_t i = 0; i < count; i += 4) {
    FM_UNROLL
    for (int j = 0; j < 4; j++)
      better[j] = fm_ivec_count_above(better[j], fm_ivec_splat(keys[i + j]), mine);
  }
  return better[0] + better[1] + better[2] + better[3];
}

#endif
