/* Dividing the indexer's queries among CPU threads. A task is a block of neighbouring queries. A
 * block with more than its share of the keys is split, and then a task has one part of each
 * range. */
#ifndef FM_INDEXER_SCHEDULE_H
#define FM_INDEXER_SCHEDULE_H

#include "core/arena.h"
#include "indexer/indexer.h"

typedef struct fm_piece {
  int32_t first, count; /* of the queries */
  int32_t part, parts;
} fm_piece;

typedef struct fm_schedule {
  const fm_indexer_problem *p;
  int64_t group, block; /* queries in each; no block straddles two groups */
  int64_t blocks_per_group, blocks;
  int64_t shares;    /* of the keys */
  int64_t max_split; /* pieces that split blocks can have, whatever the ranges are */
  fm_piece *split;   /* those pieces, with each block's in order */
  int64_t split_count, total_keys;
} fm_schedule;

/* Reads no ranges, so that it can size a workspace. `group` divides T. */
fm_schedule fm_schedule_take(fm_arena *arena, const fm_indexer_problem *p, int64_t group,
                             int64_t largest_block, int64_t shares);

/* Splits blocks by their ranges. Returns the number of tasks, of which the first `split_count` are
 * the pieces in `split`. */
int64_t fm_schedule_split(fm_schedule *schedule);

/* It has no queries if other tasks do the block's work. */
fm_piece fm_schedule_task(const fm_schedule *schedule, int64_t task);

#endif
