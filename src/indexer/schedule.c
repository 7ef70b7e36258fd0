#include "indexer/schedule.h"

enum { MIN_PART = 192 }; /* keys; every part packs its queries again */

fm_schedule fm_schedule_take(fm_arena *arena, const fm_indexer_problem *p, int64_t group,
                             int64_t largest_block, int64_t shares) {
  fm_schedule schedule = {.p = p,
                          .group = group,
                          .blocks_per_group = fm_ceil_div(group, largest_block),
                          .shares = shares};
  schedule.block = fm_ceil_div(group, schedule.blocks_per_group);
  schedule.blocks = p->queries / group * schedule.blocks_per_group;
  /* Rounding up adds at most a part to each split block, and each has more than one share. */
  schedule.max_split = shares > 1 ? shares + fm_min(shares, schedule.blocks) : 0;
  schedule.split = fm_arena_take(arena, schedule.max_split, sizeof(fm_piece));
  return schedule;
}

static int64_t key_count(const fm_indexer_problem *p, int64_t first, int64_t count) {
  int64_t keys = 0;
  for (int64_t t = first; t < first + count; t++) {
    const fm_range range = fm_indexer_range(p, t);
    keys += range.end - range.start;
  }
  return keys;
}

/* The first piece of a block. */
static fm_piece piece_of(const fm_schedule *schedule, int64_t block) {
  const int64_t within_group = block % schedule->blocks_per_group * schedule->block;
  const int64_t first = block / schedule->blocks_per_group * schedule->group + within_group;
  const int64_t count = fm_min(schedule->block, schedule->group - within_group);
  const int64_t keys = key_count(schedule->p, first, count);
  const int64_t shares = fm_ceil_div(keys * schedule->shares, fm_max(schedule->total_keys, 1));
  const int64_t parts = fm_max(fm_min(shares, keys / (count * MIN_PART)), 1);
  return (fm_piece){(int32_t)first, (int32_t)count, 0, (int32_t)parts};
}

int64_t fm_schedule_split(fm_schedule *schedule) {
  schedule->total_keys = key_count(schedule->p, 0, schedule->p->queries);
  for (int64_t block = 0; block < schedule->blocks; block++)
    for (fm_piece piece = piece_of(schedule, block); piece.parts > 1 && piece.part < piece.parts;
         piece.part++)
      schedule->split[schedule->split_count++] = piece;
  return schedule->split_count + schedule->blocks;
}

fm_piece fm_schedule_task(const fm_schedule *schedule, int64_t task) {
  if (task < schedule->split_count)
    return schedule->split[task];
  /* Last block first: causal ranges grow with t, and ending on short tasks shortens the tail. */
  const fm_piece piece = piece_of(schedule, schedule->blocks - 1 - (task - schedule->split_count));
  return piece.parts > 1 ? (fm_piece){0} : piece;
}
