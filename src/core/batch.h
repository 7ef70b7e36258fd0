/* Which sequence, and which position in it, each row of a call belongs to. */
#ifndef FM_CORE_BATCH_H
#define FM_CORE_BATCH_H

#include "core/check.h"
#include "core/pages.h"

FM_BEGIN_C

typedef struct fm_token {
  int32_t sequence;
  int32_t position; /* -1 for padding */
} fm_token;

/* Without `positions`, every sequence starts at 0. */
FM_INLINE fm_token fm_token_at(const fm_page_table *table, const fm_view *positions, int32_t t) {
  const int32_t sequence = fm_sequence_of(table, t);
  const int32_t position =
      positions->data ? fm_index_at(positions, t, 0) : t % table->queries_per_sequence;
  const fm_token token = {sequence,
                          sequence >= 0 && position >= 0 && position < FM_MAX_ROWS ? position : -1};
  return token;
}

/* Checks the block table `name`, and sets `table`, but not its grouping. `capacity` is how many
 * entries a sequence has room for. */
fm_status fm_check_block_table(fm_checker *checker, const char *name, const fm_tensor *tensor,
                               fm_dim *b, int32_t page_size, fm_page_table *table,
                               int32_t *capacity);

/* Deals `t` rows out to the `b` sequences of the argument `name`. Comes after the checks of the
 * table's `sequences` and of all that has T. */
fm_status fm_check_grouping(const char *name, int64_t b, const fm_dim *t, fm_page_table *table);

FM_END_C

#endif
