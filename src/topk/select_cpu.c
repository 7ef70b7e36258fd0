/* Scores that reach a threshold are appended to a buffer of about 2k. When it fills, quickselect
 * finds the k-th best, the rest are dropped and the threshold rises.
 *
 * At the start, and wherever the buffer fills fast, a prescan first raises the threshold over a
 * window that fits in L2: it splits the window into 2k interleaved groups, and the k-th largest of
 * their maxima is a score that k reach. About 1.4 k then get in, even if the scores are rising, and
 * memory is still read once. Bound by memory for a small k, and by compress-stores for a large
 * one. */
#include "topk/select_cpu.h"

#include "topk/sort_cpu.h"

enum {
  UNROLL = 4,
  STEP = UNROLL * FM_LANES,
  MIN_SLACK = 256, /* spreads the fixed cost of a trim when k is small */
  MIN_WINDOW = 16384,
  WINDOW_PER_K = 32,
  ARGMAX_BLOCK = 512,
  MAX_SORTED_UNTRIMMED = 24
};

fm_selection fm_selection_take(fm_arena *arena, int64_t k) {
  fm_selection selection = {
      .k = k, .limit = k + fm_max(k, MIN_SLACK), .threshold = k ? FM_NAN_KEY : INT64_MAX};
  const int64_t room = selection.limit + STEP + FM_LANES; /* one step more, and padding */
  selection.keys = fm_arena_take(arena, room, sizeof(int32_t));
  selection.positions = fm_arena_take(arena, room, sizeof(int32_t));
  selection.scratch = fm_arena_take(arena, room, sizeof(int32_t));
  return selection;
}

static bool is_closed(const fm_selection *selection) { return selection->threshold > INT32_MAX; }

FM_FORCE_INLINE void append(fm_selection *selection, fm_ivec keys, fm_ivec positions,
                            uint32_t chosen) {
  fm_ivec_store_chosen(selection->keys + selection->count, keys, chosen);
  selection->count +=
      fm_ivec_store_chosen(selection->positions + selection->count, positions, chosen);
}

FM_FORCE_INLINE void admit(fm_selection *selection, fm_ivec keys, fm_ivec positions) {
  append(selection, keys, positions,
         fm_ivec_at_least(keys, fm_ivec_splat((int32_t)selection->threshold)));
}

void fm_selection_trim(fm_selection *selection) {
  const int64_t count = selection->count;
  if (count <= selection->k)
    return;
  const fm_cutoff cutoff = fm_find_cutoff(selection->keys, count, selection->k, selection->scratch);
  fm_selection kept = *selection; /* a copy stays in registers */
  kept.count = 0;
  const fm_ivec last = fm_ivec_splat(cutoff.key);
  int32_t ties_wanted = cutoff.ties;
  for (int64_t i = 0; i < count; i += FM_LANES) {
    const fm_ivec keys = fm_ivec_load(kept.keys + i);
    uint32_t chosen = fm_ivec_at_least(keys - 1, last);
    for (uint32_t ties = ties_wanted ? fm_ivec_at_least(keys, last) & ~chosen : 0;
         ties && ties_wanted; ties &= ties - 1, ties_wanted--)
      chosen |= ties & -ties;
    append(&kept, keys, fm_ivec_load(kept.positions + i), chosen);
  }
  selection->count = kept.count;
  selection->threshold = fm_max(selection->threshold, (int64_t)cutoff.key + 1);
}

/* The rough maximum, lane by lane, of UNROLL vectors that are `stride` apart. */
FM_FORCE_INLINE fm_ivec fold_keys(fm_dtype dtype, fm_scores scores, int64_t i, int64_t stride) {
  fm_ivec best = fm_load_rough_keys(dtype, scores, i);
  FM_UNROLL
  for (int u = 1; u < UNROLL; u++)
    best = fm_ivec_max(best, fm_load_rough_keys(dtype, scores, i + u * stride));
  return best;
}

/* Element i goes to group i % groups. Less than a vector at the end may be left out. */
FM_FORCE_INLINE void find_maxima(fm_dtype dtype, fm_scores scores, int64_t groups,
                                 int32_t *maxima) {
  for (int64_t g = 0; g < groups; g += FM_LANES)
    fm_ivec_store(maxima + g, fm_ivec_splat(FM_NAN_KEY));
  int64_t i = 0;
  for (; i + UNROLL * groups <= scores.count; i += UNROLL * groups)
    for (int64_t g = 0; g < groups; g += FM_LANES)
      fm_ivec_store(maxima + g,
                    fm_ivec_max(fold_keys(dtype, scores, i + g, groups), fm_ivec_load(maxima + g)));
  for (int64_t g = 0; i + FM_LANES <= scores.count; i += FM_LANES) {
    fm_ivec_store(maxima + g,
                  fm_ivec_max(fm_load_rough_keys(dtype, scores, i), fm_ivec_load(maxima + g)));
    g = g + FM_LANES < groups ? g + FM_LANES : 0;
  }
}

static int64_t window_of(const fm_selection *selection) {
  return fm_max(MIN_WINDOW, WINDOW_PER_K * selection->k);
}

/* Prescans the window from `start` on, and returns where it ends. */
static int64_t raise_threshold(fm_selection *selection, const fm_scores *scores, int64_t start) {
  const int64_t window = window_of(selection);
  const int64_t end = scores->count - start < window + window / 2 ? scores->count : start + window;
  /* An odd number of vectors, so that a period of a power of two reaches every group. */
  const int64_t groups = (fm_ceil_div(2 * selection->k, FM_LANES) | 1) * FM_LANES;
  if (end - start < 3 * groups)
    return end;
  int32_t *maxima = selection->scratch;
  FM_WITH_DTYPE(scores->dtype, find_maxima, fm_scores_between(*scores, start, end), groups, maxima);
  selection->threshold =
      fm_max(selection->threshold, fm_find_cutoff(maxima, groups, selection->k, maxima).key);
  return end;
}

/* Admits from element i on until the buffer is full, and returns where it stopped. */
FM_FORCE_INLINE int64_t fill(fm_dtype dtype, fm_selection *selection, fm_scores scores, int64_t i,
                             int32_t first_position) {
  fm_selection filled = *selection;
  const fm_ivec threshold = fm_ivec_splat((int32_t)filled.threshold);
  const fm_ivec positions = fm_ivec_iota() + first_position;
  for (; i + STEP <= scores.count && filled.count <= filled.limit; i += STEP) {
    fm_prefetch_scores(dtype, scores, i, STEP);
    if (!fm_ivec_at_least(fm_exact_keys(fold_keys(dtype, scores, i, FM_LANES)), threshold))
      continue;
    fm_ivec keys[UNROLL]; /* all before the first store, so that the fold's are reused */
    FM_UNROLL
    for (int u = 0; u < UNROLL; u++)
      keys[u] = fm_load_rough_keys(dtype, scores, i + u * FM_LANES);
    FM_UNROLL
    for (int u = 0; u < UNROLL; u++)
      admit(&filled, fm_exact_keys(keys[u]), positions + (int32_t)i + u * FM_LANES);
  }
  for (; i < scores.count && filled.count <= filled.limit; i += FM_LANES)
    admit(&filled, fm_load_keys(dtype, scores, i), positions + (int32_t)i);
  selection->count = filled.count;
  return i;
}

/* For k = 1: finds the first block that has the best key, and looks through it again. */
FM_FORCE_INLINE void argmax(fm_dtype dtype, fm_selection *selection, fm_scores scores,
                            int32_t first_position) {
  int32_t best = FM_NO_KEY;
  int64_t at = 0;
  for (int64_t block = 0; block < scores.count; block += ARGMAX_BLOCK) {
    const int64_t end = fm_min(block + ARGMAX_BLOCK, scores.count);
    fm_ivec maxima = fm_ivec_splat(FM_NAN_KEY);
    int64_t i = block;
    for (; i + STEP <= end; i += STEP) {
      fm_prefetch_scores(dtype, scores, i, STEP);
      maxima = fm_ivec_max(maxima, fold_keys(dtype, scores, i, FM_LANES));
    }
    for (; i < end; i += FM_LANES)
      maxima = fm_ivec_max(maxima, fm_load_keys(dtype, scores, i));
    const int32_t largest = fm_ivec_reduce_max(maxima);
    at = largest > best ? block : at;
    best = largest > best ? largest : best;
  }
  if (best < selection->threshold)
    return;
  uint32_t found = 0;
  for (; !found; at += FM_LANES)
    found = fm_ivec_at_least(fm_load_keys(dtype, scores, at), fm_ivec_splat(best));
  selection->keys[0] = best;
  selection->positions[0] = (int32_t)(first_position + at - FM_LANES + __builtin_ctz(found));
  selection->count = 1;
  selection->threshold = (int64_t)best + 1;
}

void fm_selection_scan(fm_selection *selection, const fm_scores *scores, int32_t first_position) {
  if (is_closed(selection))
    return;
  if (selection->k == 1) {
    fm_selection_trim(selection);
    FM_WITH_DTYPE(scores->dtype, argmax, selection, *scores, first_position);
    return;
  }
  int64_t prescanned = selection->count ? 0 : raise_threshold(selection, scores, 0);
  for (int64_t start = 0, stop = 0; !is_closed(selection); start = stop) {
    stop = FM_WITH_DTYPE(scores->dtype, fill, selection, *scores, start, first_position);
    if (stop >= scores->count)
      return;
    fm_selection_trim(selection);
    if (stop >= prescanned && stop - fm_max(start, prescanned) < window_of(selection) / 2)
      prescanned = raise_threshold(selection, scores, stop);
  }
}

void fm_selection_merge(fm_selection *selection, const fm_selection *later) {
  fm_pad_keys(later->keys, later->count);
  for (int64_t i = 0; i < later->count; i += FM_LANES) {
    if (selection->count > selection->limit)
      fm_selection_trim(selection);
    if (is_closed(selection))
      return;
    admit(selection, fm_ivec_load(later->keys + i), fm_ivec_load(later->positions + i));
  }
}

void fm_selection_sort(fm_selection *selection) {
  if (selection->count > MAX_SORTED_UNTRIMMED)
    fm_selection_trim(selection);
  fm_sort_segment(&(fm_segment){selection->keys, selection->positions, selection->scratch,
                                fm_any_keys(selection->count)});
  selection->count = fm_min(selection->count, selection->k);
}
