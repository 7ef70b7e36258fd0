/* Quickselect. A round counts the keys on each side of a pivot, then compresses the side that holds
 * the answer; ties with the pivot leave at once. After a round that removed little, the next pivot
 * halves the keys' range, so no input takes more than linear time. Bound by vector comparisons. */
#include "topk/cutoff_cpu.h"

enum { SAMPLES = 16, MOST_COUNTED = 32 };

static int32_t key_in_place(int32_t *keys, int64_t count, int64_t place) {
  fm_ivec found = fm_ivec_splat(FM_NO_KEY);
  for (int64_t i = 0; i < count; i += FM_LANES)
    found = (fm_ivec)fm_uvec_select(fm_places_of(keys, count, i) == (int32_t)place,
                                    (fm_uvec)fm_ivec_load(keys + i), (fm_uvec)found);
  return fm_ivec_largest(found);
}

/* Errs toward the median, so that the answer most likely falls on the smaller side. */
static int32_t sample_pivot(const int32_t *keys, int64_t count, int64_t k) {
  int32_t samples[SAMPLES];
  for (uint32_t i = 0; i < SAMPLES; i++)
    samples[i] = keys[(uint64_t)(i * 0x9e3779b9u) * (uint64_t)count >> 32];
  const int64_t place = fm_quotient((k - 1) * SAMPLES, count);
  return key_in_place(samples, SAMPLES, fm_clamp(SAMPLES / 2, place - 1, place + 1));
}

typedef struct tally {
  int64_t above, at_least;
} tally;

static tally count_around(const int32_t *keys, int64_t count, int32_t pivot) {
  fm_ivec above = {0};
  fm_ivec at_least = {0};
  for (int64_t i = 0; i < count; i += FM_LANES) {
    above -= fm_ivec_load(keys + i) > pivot;
    at_least -= fm_ivec_load(keys + i) > pivot - 1;
  }
  return (tally){fm_ivec_sum(above), fm_ivec_sum(at_least)};
}

/* Keeps the keys that reach `bar`, or those that do not. */
static void keep_side(int32_t *to, const int32_t *keys, int64_t count, int32_t bar, bool reaching) {
  const uint32_t flip = reaching ? 0 : (1u << FM_LANES) - 1;
  for (int64_t i = 0; i < count; i += FM_LANES) {
    const fm_ivec some = fm_ivec_load(keys + i);
    to += fm_ivec_store_chosen(to, some, fm_ivec_at_least(some, fm_ivec_splat(bar)) ^ flip);
  }
}

fm_cutoff fm_find_cutoff(int32_t *keys, int64_t count, int64_t k, int32_t *spare) {
  int64_t least = FM_NAN_KEY;
  int64_t most = INT32_MAX;
  fm_pad_keys(keys, count);
  for (bool stalled = false; count > MOST_COUNTED; keys = spare) {
    const int32_t pivot = stalled ? (int32_t)((least + most) / 2) : sample_pivot(keys, count, k);
    const tally found = count_around(keys, count, pivot);
    if (found.above < k && k <= found.at_least)
      return (fm_cutoff){pivot, (int32_t)(k - found.above)};
    const bool higher = k <= found.above;
    keep_side(spare, keys, count, pivot + higher, higher);
    const int64_t kept = higher ? found.above : count - found.at_least;
    if (higher) {
      least = pivot + 1;
    } else {
      most = pivot - 1;
      k -= found.at_least;
    }
    stalled = !stalled && kept > count - count / 16;
    count = kept;
    fm_pad_keys(spare, count);
  }
  const int32_t key = key_in_place(keys, count, k - 1);
  return (fm_cutoff){key, (int32_t)(k - count_around(keys, count, key).above)};
}
