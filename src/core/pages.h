/* Finding a query's keys through a block table. */
#ifndef FM_CORE_PAGES_H
#define FM_CORE_PAGES_H

#include "core/view.h"

typedef struct fm_page_table {
  fm_view table;     /* [B, max_pages] */
  fm_view sequences; /* optional [T] */
  int32_t sequence_count;
  int32_t queries_per_sequence; /* at least 1; used if `sequences` is absent */
  int32_t pages, page_size;     /* of the cache; page_size is at least 1 */
} fm_page_table;

/* Query t's row of the table, or -1 if it is masked. */
FM_INLINE int32_t fm_sequence_of(const fm_page_table *table, int32_t t) {
  const int32_t sequence = table->sequences.data ? fm_index_at(&table->sequences, t, 0)
                                                 : t / table->queries_per_sequence;
  return (uint32_t)sequence < (uint32_t)table->sequence_count ? sequence : -1;
}

/* A sequence's page number `entry` as the table has it, which may be out of range. */
FM_INLINE int32_t fm_table_entry(const fm_page_table *table, int32_t sequence, int32_t entry) {
  return fm_index_at(&table->table, sequence, entry);
}

FM_INLINE bool fm_page_exists(const fm_page_table *table, int32_t page) {
  return (uint32_t)page < (uint32_t)table->pages;
}

/* -1 if there is no such page. */
FM_INLINE int32_t fm_slot_in_page(const fm_page_table *table, int32_t page, int32_t position) {
  const int32_t row = (int32_t)((uint32_t)position % (uint32_t)table->page_size);
  return fm_page_exists(table, page) ? page * table->page_size + row : -1;
}

/* The slot of a key within its sequence's length, or -1 if it is masked. */
FM_INLINE int32_t fm_slot_of(const fm_page_table *table, int32_t sequence, int32_t position) {
  const int32_t entry = (int32_t)((uint32_t)position / (uint32_t)table->page_size);
  return fm_slot_in_page(table, fm_table_entry(table, sequence, entry), position);
}

#endif
