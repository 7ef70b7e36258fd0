/* Gathering rows for the training kernels' matmuls. */
#ifndef FM_TRAIN_BLOCK_CPU_H
#define FM_TRAIN_BLOCK_CPU_H

#include "cpu/matmul.h"
#include "train/keys.h"

enum { FM_BLOCK_KEYS = 192 }; /* whole panels, and whole tiles of rows */

/* Some of a query's keys, without the columns that have none. */
typedef struct fm_key_block {
  int32_t count;
  int32_t columns[FM_BLOCK_KEYS], keys[FM_BLOCK_KEYS];
} fm_key_block;

/* Takes the next keys from `*column` on, and returns false if none comes before `end`. */
static inline bool fm_next_key_block(const fm_key_lists *lists, fm_query_keys own, int64_t *column,
                                     int64_t end, fm_key_block *block) {
  block->count = 0;
  for (*column = fm_max(*column, own.first_column);
       *column < fm_min(end, own.end_column) && block->count < FM_BLOCK_KEYS; ++*column) {
    block->columns[block->count] = (int32_t)*column;
    block->keys[block->count] = fm_key_in(lists, own, *column);
    block->count += block->keys[block->count] >= 0;
  }
  return block->count > 0;
}

/* Their rows k[key, group]. `at` is room for the addresses. */
static inline fm_rows fm_rows_of_keys(const fm_key_block *block, const fm_view *k, int64_t group,
                                      int64_t dim, const void **at) {
  for (int32_t j = 0; j < block->count; j++)
    at[j] = fm_at(k, block->keys[j], group);
  return (fm_rows){at, block->count, dim, FM_BF16, NULL};
}

/* The rows x[t, h, first : first + length] of `heads` heads. */
static inline fm_rows fm_rows_of_heads(const fm_view *x, int64_t t, int64_t heads, int64_t first,
                                       int64_t length, const void **at) {
  for (int64_t h = 0; h < heads; h++)
    at[h] = (const uint16_t *)fm_at(x, t, h) + first;
  return (fm_rows){at, heads, length, FM_BF16, NULL};
}

/* Those of the rows that go into one panel. */
static inline fm_rows fm_rows_of_panel(fm_rows rows, int64_t panel) {
  rows.at += panel * FM_PANEL_WIDTH;
  rows.count = fm_min(rows.count - panel * FM_PANEL_WIDTH, FM_PANEL_WIDTH);
  return rows;
}

#endif
