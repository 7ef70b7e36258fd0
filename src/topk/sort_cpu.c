/* A quicksort that is stable because a partition compress-stores both sides in order: the better
 * one in place, the other through scratch. Short segments are sorted by counting the keys that beat
 * each one. Memory is only streamed, whatever the keys. Bound by compress-stores. */
#include "topk/sort_cpu.h"

#include "core/interrupt.h"

enum { MAX_COUNTED = FM_LANES > 4 ? 64 : 48 };

static void sort_by_counting(const fm_segment *segment) {
  const int64_t count = segment->range.count;
  int32_t keys[MAX_COUNTED + FM_LANES];
  int32_t positions[MAX_COUNTED];
  int32_t better[MAX_COUNTED];
  uint8_t ties[MAX_COUNTED] = {0};
  memcpy(keys, segment->keys, (size_t)count * sizeof *keys);
  memcpy(positions, segment->positions, (size_t)count * sizeof *positions);
  fm_pad_keys(keys, count);
  for (int64_t i = 0; i < count; i += FM_LANES)
    fm_ivec_store(better + i, fm_count_better(keys, count, fm_ivec_load(keys + i)));
  for (int64_t i = 0; i < count; i++) {
    const int32_t place = better[i] + ties[better[i]]++;
    segment->keys[place] = keys[i];
    segment->positions[place] = positions[i];
  }
}

/* Moves the keys that reach `threshold` to the front, and returns their number. */
static int64_t partition(const fm_segment *segment, int32_t threshold) {
  const int64_t count = segment->range.count;
  int32_t *keys = segment->keys;
  int32_t *positions = segment->positions;
  int32_t *worse_keys = segment->scratch;
  int32_t *worse_positions = segment->scratch + count;
  int64_t better = 0;
  int64_t i = 0;
  /* Plain C has no compress-store that beats the scalar loop. */
  for (; FM_LANES > 4 && i + FM_LANES <= count; i += FM_LANES) {
    const fm_ivec some_keys = fm_ivec_load(keys + i);
    const fm_ivec some_positions = fm_ivec_load(positions + i);
    const uint32_t reaching = fm_ivec_at_least(some_keys, fm_ivec_splat(threshold));
    fm_ivec_store_chosen(worse_keys + i - better, some_keys, reaching ^ FM_ALL_LANES);
    fm_ivec_store_chosen(worse_positions + i - better, some_positions, reaching ^ FM_ALL_LANES);
    fm_ivec_store_chosen(keys + better, some_keys, reaching);
    better += fm_ivec_store_chosen(positions + better, some_positions, reaching);
  }
  for (; i < count; i++) {
    const int32_t key = keys[i];
    worse_keys[i - better] = keys[better] = key;
    worse_positions[i - better] = positions[better] = positions[i];
    better += key >= threshold;
  }
  memcpy(keys + better, worse_keys, (size_t)(count - better) * sizeof *keys);
  memcpy(positions + better, worse_positions, (size_t)(count - better) * sizeof *positions);
  return better;
}

static bool is_tied(const fm_segment *segment) {
  return segment->range.least == segment->range.most;
}

fm_segment fm_split_segment(fm_segment *segment) {
  const fm_key_range whole = segment->range;
  if (whole.count == 0 || is_tied(segment))
    return (fm_segment){0};
  /* Ties with the pivot go to the worse side, and leave it once they are the best there. */
  const int32_t pivot = fm_choose_pivot(segment->keys, &whole, whole.count / 2);
  const int32_t threshold = pivot + (pivot < whole.most);
  const int64_t better = partition(segment, threshold);
  segment->range = fm_narrow_range(&whole, better, threshold, whole.most);
  return (fm_segment){segment->keys + better, segment->positions + better,
                      segment->scratch + 2 * better,
                      fm_narrow_range(&whole, whole.count - better, whole.least, threshold - 1)};
}

void fm_sort_segment(fm_segment *segment) {
  while (segment->range.count > MAX_COUNTED && !is_tied(segment)) {
    if (segment->range.count > 1 << 16)
      fm_checkpoint();
    fm_segment other = fm_split_segment(segment);
    /* Recursing into the shorter part bounds the stack. */
    if (other.range.count > segment->range.count) {
      fm_sort_segment(segment);
      *segment = other;
    } else {
      fm_sort_segment(&other);
    }
  }
  if (segment->range.count > 1 && !is_tied(segment))
    sort_by_counting(segment);
}
