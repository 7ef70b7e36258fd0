/* Spreads the prefetch of some rows over the steps of a product. */
#ifndef FM_CPU_PREFETCHER_H
#define FM_CPU_PREFETCHER_H

#include "cpu/matmul.h"

enum { FM_CACHE_LINE = 64 };

typedef struct fm_prefetcher {
  const void *const *row;
  int64_t rows_left, row_bytes, offset;
  int64_t lines_per_step;
} fm_prefetcher;

FM_INLINE fm_prefetcher fm_prefetcher_of(fm_rows rows, int64_t steps) {
  const int64_t row_bytes = fm_row_bytes(rows);
  const int64_t lines = rows.count * fm_ceil_div(row_bytes, FM_CACHE_LINE);
  return (fm_prefetcher){rows.at, rows.count, row_bytes, 0, lines ? fm_ceil_div(lines, steps) : 0};
}

/* A few lines at a time, because a burst would fill the miss buffers and stall the product. */
FM_FORCE_INLINE void fm_prefetch_some(fm_prefetcher *ahead) {
  for (int64_t i = 0; i < ahead->lines_per_step && ahead->rows_left; i++) {
    __builtin_prefetch((const char *)*ahead->row + ahead->offset, 0, 2);
    ahead->offset += FM_CACHE_LINE;
    if (ahead->offset >= ahead->row_bytes) {
      /* A row that starts inside a line reaches into one more. */
      if ((uintptr_t)*ahead->row % FM_CACHE_LINE)
        __builtin_prefetch((const char *)*ahead->row + ahead->row_bytes - 1, 0, 2);
      ahead->offset = 0;
      ahead->row++;
      ahead->rows_left--;
    }
  }
}

#endif
