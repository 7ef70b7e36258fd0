/* Scores that clear a bar are appended to a buffer of about 2k. When it fills, bisection on the
 * keys finds the k-th best, the rest are dropped and the bar rises. That takes at most 32 counting
 * passes whatever the scores are, so even if all get in, each costs a few cycles. Bound by vector
 * comparisons on data in L1. */
#include "topk/select_cpu.h"

#include "cpu/convert.h"

enum {
  LEAST_SPARE = 256, /* spreads the fixed cost of a trim when k is small */
  NAN_KEY = INT32_MIN,
  INFINITY_KEY = 0x7f800000,
  DIGIT_BITS = 8,
  DIGITS = 1 << DIGIT_BITS
};

fm_selection fm_selection_take(fm_arena *arena, int64_t k) {
  fm_selection selection = {.capacity = k + fm_max(k, LEAST_SPARE), .k = k, .bar = NAN_KEY};
  /* Whole vectors are stored at any count up to the capacity. */
  selection.keys = fm_arena_take(arena, selection.capacity + FM_LANES, sizeof(int32_t));
  selection.positions = fm_arena_take(arena, selection.capacity + FM_LANES, sizeof(int32_t));
  return selection;
}

static fm_ivec keys_of(fm_vec scores) {
  const fm_ivec negative = (fm_ivec)scores >> 31;
  return (fm_ivec)fm_uvec_select(fm_vec_is_nan(scores), (fm_uvec)fm_ivec_splat(NAN_KEY),
                                 (fm_uvec)((fm_vec_magnitude(scores) ^ negative) - negative));
}

FM_FORCE_INLINE void append(fm_selection *selection, fm_ivec keys, fm_ivec positions,
                            uint32_t chosen) {
  const int64_t count = selection->count;
  fm_ivec_store_chosen(selection->keys + count, keys, chosen);
  fm_ivec_store_chosen(selection->positions + count, positions, chosen);
  selection->count = count + __builtin_popcount(chosen);
}

static int64_t count_at_least(const fm_selection *selection, int32_t key) {
  fm_ivec counts = {0};
  for (int64_t i = 0; i < selection->count; i += FM_LANES)
    counts -= fm_ivec_load(selection->keys + i) > key - 1;
  int64_t count = 0;
  for (int lane = 0; lane < FM_LANES; lane++)
    count += counts[lane];
  return count;
}

/* Raises the bar until the best k are those that clear it and the first few just below it.
 * Returns how many those few are. */
static int64_t raise_bar(fm_selection *selection) {
  int64_t low = fm_max((int64_t)selection->bar - 1, NAN_KEY); /* more than k are at least this */
  int64_t high = (int64_t)INFINITY_KEY + 1;                   /* at most k are */
  int64_t missing = selection->k;
  while (missing > 0 && high - low > 1) {
    const int64_t middle = low + (high - low) / 2;
    const int64_t count = count_at_least(selection, (int32_t)middle);
    if (count > selection->k) {
      low = middle;
    } else {
      high = middle;
      missing = selection->k - count;
    }
  }
  selection->bar = (int32_t)high;
  return missing;
}

void fm_selection_trim(fm_selection *selection) {
  const int64_t count = selection->count;
  if (count <= selection->k)
    return;
  /* Padding that loses to every candidate: it has the least key and comes last. */
  fm_ivec_store(selection->keys + count, fm_ivec_splat(NAN_KEY));
  int64_t ties_wanted = raise_bar(selection);
  const fm_ivec bar = fm_ivec_splat(selection->bar);
  selection->count = 0;
  for (int64_t i = 0; i < count; i += FM_LANES) {
    const fm_ivec keys = fm_ivec_load(selection->keys + i);
    uint32_t chosen = fm_ivec_at_least(keys, bar);
    for (uint32_t ties = fm_ivec_at_least(keys, bar - 1) & ~chosen; ties_wanted && ties;
         ties &= ties - 1, ties_wanted--)
      chosen |= ties & -ties;
    append(selection, keys, fm_ivec_load(selection->positions + i), chosen);
  }
}

/* Offers the first `count` lanes. */
FM_FORCE_INLINE void admit(fm_selection *selection, fm_ivec keys, fm_ivec positions,
                           int64_t count) {
  const uint32_t present = (1u << fm_min(count, FM_LANES)) - 1;
  const uint32_t chosen = fm_ivec_at_least(keys, fm_ivec_splat(selection->bar)) & present;
  if (!chosen)
    return;
  append(selection, keys, positions, chosen);
  if (selection->count + FM_LANES > selection->capacity)
    fm_selection_trim(selection);
}

void fm_selection_offer(fm_selection *selection, const float *scores, int64_t count,
                        int32_t first_position) {
  for (int64_t i = 0; i < count; i += FM_LANES)
    admit(selection, keys_of(fm_vec_load_as(FM_F32, scores, i, count - i)),
          fm_ivec_iota() + (int32_t)(first_position + i), count - i);
}

void fm_selection_merge(fm_selection *selection, const fm_selection *later) {
  for (int64_t i = 0; i < later->count; i += FM_LANES)
    admit(selection, fm_ivec_load(later->keys + i), fm_ivec_load(later->positions + i),
          later->count - i);
}

/* A digit of the key that is less for a better one. */
static uint32_t digit_of(int32_t key, int shift) {
  return ((uint32_t)key ^ 0x7fffffff) >> shift & (DIGITS - 1);
}

/* A radix sort between the buffer's halves. It is stable, so ties stay in order of position. */
void fm_selection_sort(fm_selection *selection) {
  const int64_t count = selection->count;
  int32_t *keys = selection->keys;
  int32_t *positions = selection->positions;
  int64_t from = 0;
  for (int shift = 0; shift < 32; shift += DIGIT_BITS) {
    const int64_t to = count - from;
    int32_t next[DIGITS + 1] = {(int32_t)to};
    for (int64_t i = from; i < from + count; i++)
      next[digit_of(keys[i], shift) + 1]++;
    for (int digit = 1; digit < DIGITS; digit++)
      next[digit] += next[digit - 1];
    for (int64_t i = from; i < from + count; i++) {
      const int32_t slot = next[digit_of(keys[i], shift)]++;
      keys[slot] = keys[i];
      positions[slot] = positions[i];
    }
    from = to;
  }
}
