#include "core/batch.h"

#include "core/status.h"

#include <inttypes.h>

fm_status fm_check_grouping(const char *name, int64_t b, const fm_dim *t, fm_page_table *table) {
  table->sequence_count = (int32_t)b;
  table->queries_per_sequence = (int32_t)fm_max(t->size / fm_max(b, 1), 1);
  if (table->sequences.dtype != FM_DTYPE_NONE || t->size == 0)
    return FM_OK;
  /* Without `sequences`, the shapes alone must say which rows each sequence has. */
  if (t->groups_source && t->groups != b)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected B = %" PRId64 " from %s, got %" PRId64 " rows", name, t->groups,
                   t->groups_source, b);
  if (b == 0 || t->size % b)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "%s: expected a B that divides %s = %" PRId64
                   " unless sequences is given, got %" PRId64 " rows",
                   name, t->name, t->size, b);
  return FM_OK;
}
