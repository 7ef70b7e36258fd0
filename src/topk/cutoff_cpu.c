/* Quickselect. A round counts the keys on each side of a pivot, then compresses the side that holds
 * the answer; ties with the pivot leave at once. Bound by vector comparisons. */
#include "topk/cutoff_cpu.h"

enum { SAMPLES = 16, MAX_COUNTED = 32 };

/* The key at `place` is the least that at most `place` keys beat, so the largest when inverted. */
static int32_t key_in_place(const int32_t *keys, int64_t count, int64_t place) {
  fm_ivec inverted = fm_ivec_splat(INT32_MIN);
  for (int64_t i = 0; i < count; i += FM_LANES) {
    const fm_ivec mine = fm_ivec_load(keys + i);
    inverted = (fm_ivec)fm_uvec_select(fm_count_better(keys, count, mine) > (int32_t)place,
                                       (fm_uvec)inverted, (fm_uvec)fm_ivec_max(inverted, ~mine));
  }
  return ~fm_ivec_reduce_max(inverted);
}

int32_t fm_choose_pivot(const int32_t *keys, const fm_key_range *range, int64_t place) {
  if (range->stalled)
    return (int32_t)(((int64_t)range->least + range->most) >> 1);
  int32_t samples[SAMPLES];
  for (uint32_t i = 0; i < SAMPLES; i++) /* golden-ratio steps line up with no period */
    samples[i] = keys[(uint64_t)(i * 0x9e3779b9u) * (uint64_t)range->count >> 32];
  const int64_t among = fm_quotient(place * SAMPLES, range->count);
  return key_in_place(samples, SAMPLES, fm_clamp(SAMPLES / 2, among - 1, among + 1));
}

typedef struct tally {
  int64_t above, at_least;
} tally;

static tally count_around(const int32_t *keys, int64_t count, int32_t pivot) {
  fm_ivec above = {0};
  fm_ivec at_least = {0};
  for (int64_t i = 0; i < count; i += FM_LANES) {
    above = fm_ivec_count_above(above, fm_ivec_load(keys + i), fm_ivec_splat(pivot));
    at_least = fm_ivec_count_above(at_least, fm_ivec_load(keys + i), fm_ivec_splat(pivot - 1));
  }
  return (tally){fm_ivec_sum(above), fm_ivec_sum(at_least)};
}

/* Keeps the keys that reach `threshold`, or those that do not. */
static void keep_side(int32_t *to, const int32_t *keys, int64_t count, int32_t threshold,
                      bool reaching) {
  const uint32_t flip = reaching ? 0 : FM_ALL_LANES;
  for (int64_t i = 0; i < count; i += FM_LANES) {
    const fm_ivec some = fm_ivec_load(keys + i);
    to += fm_ivec_store_chosen(to, some, fm_ivec_at_least(some, fm_ivec_splat(threshold)) ^ flip);
  }
}

fm_cutoff fm_find_cutoff(int32_t *keys, int64_t count, int64_t k, int32_t *scratch) {
  fm_key_range range = fm_any_keys(count);
  fm_pad_keys(keys, count);
  for (; range.count > MAX_COUNTED; keys = scratch) {
    const int32_t pivot = fm_choose_pivot(keys, &range, k - 1);
    const tally found = count_around(keys, range.count, pivot);
    if (k <= found.above) {
      keep_side(scratch, keys, range.count, pivot + 1, true);
      range = fm_narrow_range(&range, found.above, pivot + 1, range.most);
    } else if (k > found.at_least) {
      keep_side(scratch, keys, range.count, pivot, false);
      range = fm_narrow_range(&range, range.count - found.at_least, range.least, pivot - 1);
      k -= found.at_least;
    } else {
      return (fm_cutoff){pivot, (int32_t)(k - found.above)};
    }
    fm_pad_keys(scratch, range.count);
  }
  const int32_t key = key_in_place(keys, range.count, k - 1);
  return (fm_cutoff){key, (int32_t)(k - count_around(keys, range.count, key).above)};
}
