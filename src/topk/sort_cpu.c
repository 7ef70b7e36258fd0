/* A short list is sorted by counting the keys that beat each one. A longer one gets a radix sort of
 * only the bits in which its keys differ, so 16-bit and clustered scores take fewer passes. Each
 * pass also counts the next one's digits. Bound by scalar stores. */
#include "topk/sort_cpu.h"

enum {
  MOST_COUNTED = FM_LANES > 4 ? 192 : 96,
  /* As far below -inf as a bf16's step, or it alone would need passes over the low bits. */
  SORTED_NAN_KEY = FM_NAN_KEY + 1 - 0x10000
};

static void sort_by_counting(int32_t *keys, int32_t *positions, int64_t count, fm_entry *spare) {
  int32_t places[MOST_COUNTED];
  fm_pad_keys(keys, count);
  for (int64_t i = 0; i < count; i += FM_LANES)
    fm_ivec_store(places + i, fm_places_of(keys, count, i));
  for (int64_t i = 0; i < count; i++)
    spare[i] = (fm_entry){keys[i], positions[i]};
  for (int64_t i = 0; i < count; i++) {
    keys[places[i]] = spare[i].key;
    positions[places[i]] = spare[i].position;
  }
}

fm_spread fm_pack_entries(fm_entry *restrict entries, const int32_t *keys, const int32_t *positions,
                          int64_t count) {
  fm_spread spread = FM_NO_SPREAD;
  for (int64_t i = 0; i < count; i++) {
    const int32_t key = keys[i] == FM_NAN_KEY ? SORTED_NAN_KEY : keys[i];
    entries[i] = (fm_entry){key, positions[i]};
    spread = fm_join_spreads(spread, (fm_spread){key, key, (uint32_t)key - FM_KEY_OFFSET});
  }
  return spread;
}

fm_radix fm_plan_radix(fm_spread spread, int64_t count) {
  if (spread.best <= spread.worst)
    return (fm_radix){0};
  const int shift = __builtin_ctz(spread.bits);
  const int bits = 32 - __builtin_clz((uint32_t)spread.best - (uint32_t)spread.worst) - shift;
  /* Many more digits than entries cost more than another pass. */
  const int widest = (int)fm_clamp(63 - __builtin_clzll((uint64_t)count), 8, FM_MOST_DIGIT_BITS);
  const int passes = (bits + widest - 1) / widest;
  return (fm_radix){spread.best, shift, (bits + passes - 1) / passes, passes};
}

FM_FORCE_INLINE uint32_t digit_of(fm_radix radix, int pass, int32_t key) {
  const uint32_t distance = (uint32_t)radix.best - (uint32_t)key;
  return distance >> (radix.shift + pass * radix.digit_bits) & ((1u << radix.digit_bits) - 1);
}

void fm_count_digits(fm_radix radix, int pass, const fm_entry *entries, int64_t count,
                     int32_t *counts) {
  memset(counts, 0, sizeof *counts << radix.digit_bits);
  for (int64_t i = 0; i < count; i++)
    counts[digit_of(radix, pass, entries[i].key)]++;
}

/* `next_counts` may be NULL. */
FM_FORCE_INLINE void scatter(fm_radix radix, int pass, const fm_entry *from, int64_t count,
                             int32_t *slots, fm_entry *to, int32_t *next_counts) {
  for (int64_t i = 0; i < count; i++) {
    const fm_entry entry = from[i];
    to[slots[digit_of(radix, pass, entry.key)]++] = entry;
    if (next_counts)
      next_counts[digit_of(radix, pass + 1, entry.key)]++;
  }
}

void fm_scatter_entries(fm_radix radix, int pass, const fm_entry *from, int64_t count,
                        int32_t *slots, fm_entry *to) {
  scatter(radix, pass, from, count, slots, to, NULL);
}

/* Leaves the result in `entries`. */
static void sort_by_digits(fm_radix radix, fm_entry *entries, int64_t count, fm_entry *spare) {
  int32_t counts[FM_MOST_DIGITS];
  int32_t slots[FM_MOST_DIGITS];
  fm_entry *lists[] = {entries, spare};
  fm_count_digits(radix, 0, entries, count, counts);
  for (int pass = 0; pass < radix.passes; pass++) {
    for (int32_t digit = 0, slot = 0; digit < 1 << radix.digit_bits; slot += counts[digit++])
      slots[digit] = slot;
    memset(counts, 0, sizeof *counts << radix.digit_bits);
    if (pass + 1 < radix.passes)
      scatter(radix, pass, lists[pass % 2], count, slots, lists[1 - pass % 2], counts);
    else
      fm_scatter_entries(radix, pass, lists[pass % 2], count, slots, lists[1 - pass % 2]);
  }
  if (radix.passes % 2)
    memcpy(entries, spare, (size_t)count * sizeof *entries);
}

void fm_sort_by_key(int32_t *restrict keys, int32_t *restrict positions, int64_t count,
                    int32_t *restrict spare) {
  fm_entry *entries = (fm_entry *)spare;
  if (count <= MOST_COUNTED) {
    sort_by_counting(keys, positions, count, entries);
    return;
  }
  const fm_radix radix = fm_plan_radix(fm_pack_entries(entries, keys, positions, count), count);
  if (radix.passes == 0)
    return;
  sort_by_digits(radix, entries, count, (fm_entry *)keys);
  for (int64_t i = 0; i < count; i++) {
    keys[i] = entries[i].key;
    positions[i] = entries[i].position;
  }
}
