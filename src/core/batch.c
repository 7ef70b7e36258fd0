#include "core/batch.h"

#include "core/status.h"

#include <inttypes.h>

fm_status fm_check_block_table(fm_checker *checker, const char *name, const fm_tensor *tensor,
                               fm_dim *b, int32_t page_size, fm_page_table *table,
                               int32_t *capacity) {
  table->page_size = page_size;
  table->pages = (int32_t)(FM_MAX_ROWS / page_size);
  fm_dim max_pages = FM_DIM("max_pages", 0, table->pages);
  const fm_tensor_rule rule = {name, tensor, &table->table, FM_INDICES, 0, {b, &max_pages}};
  FM_TRY(fm_check_tensors(checker, &rule, 1));
  *capacity = (int32_t)max_pages.size * page_size;
  return FM_OK;
}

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
