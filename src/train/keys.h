/* Which keys each query has, in the one form that all training kernels read. A query's keys stand
 * in columns: the places of its list, or without lists the keys' own positions. */
#ifndef FM_TRAIN_KEYS_H
#define FM_TRAIN_KEYS_H

#include "core/view.h"

/* Any of the sizes may be 0, and any of the views absent. */
typedef struct fm_key_lists {
  fm_view starts, ends, indices, lengths;
  int32_t queries, keys, columns;
  bool listed;
} fm_key_lists;

typedef struct fm_query_keys {
  const void *list;
  int32_t start, end;               /* of the keys that count */
  int32_t first_column, end_column; /* equal if there are none */
} fm_query_keys;

FM_INLINE fm_query_keys fm_keys_of(const fm_key_lists *lists, int64_t t) {
  const int32_t start = (int32_t)fm_length_or(&lists->starts, t, lists->keys, 0);
  const int32_t end =
      (int32_t)fm_max(start, fm_length_or(&lists->ends, t, lists->keys, lists->keys));
  fm_query_keys own = {NULL, start, end, start, end};
  if (lists->listed && lists->columns)
    own.list = fm_at(&lists->indices, t, 0);
  if (lists->listed) {
    own.first_column = 0;
    own.end_column = (int32_t)fm_length_or(&lists->lengths, t, lists->columns, lists->columns);
  }
  return own;
}

/* The key in any column, or -1 if that has none. */
FM_INLINE int32_t fm_key_in(const fm_key_lists *lists, fm_query_keys own, int64_t column) {
  if (column < own.first_column || column >= own.end_column)
    return -1;
  const int32_t s =
      own.list ? fm_load_index(own.list, lists->indices.dtype, column * lists->indices.stride[1])
               : (int32_t)column;
  return own.start <= s && s < own.end ? s : -1;
}

/* Whether some of `count` columns may have a key. */
FM_INLINE bool fm_may_have_keys(fm_query_keys own, int64_t first, int64_t count) {
  return fm_max(first, own.first_column) < fm_min(first + count, own.end_column);
}

#endif
