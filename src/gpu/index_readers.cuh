/* Lengths and block tables as small kernel arguments. Their loads are requested first and settled
 * later, so that a kernel whose time is latency can overlap them. */
#ifndef FM_GPU_INDEX_READERS_CUH
#define FM_GPU_INDEX_READERS_CUH

#include "core/pages.h"
#include "gpu/divisor.cuh"

/* An optional vector of either width. What is negative reads as -1, and the rest up to `limit`. */
struct fm_index_reader {
  const char *data;
  int64_t pitch;
  int32_t is_wide;
  int32_t limit;

  static fm_index_reader of(const fm_view &view, int64_t first, int32_t limit) {
    return {view.data ? (const char *)fm_at(&view, first, 0) : nullptr,
            view.stride[0] * view.element_size, view.dtype == FM_I64, limit};
  }

  __device__ __forceinline__ fm_pending_index request(int i, int absent) const {
    const int32_t *words = (const int32_t *)(data + (uint32_t)i * pitch);
    return {data ? __ldca(words) : absent, is_wide ? __ldca(words + 1) : 0};
  }

  __device__ __forceinline__ int settle(fm_pending_index index) const {
    if ((is_wide ? index.high : index.low) < 0)
      return -1;
    return (int)min(index.high ? ~0u : (uint32_t)index.low, (uint32_t)limit);
  }
};

struct fm_table_reader {
  const char *data;
  int64_t row_pitch, entry_pitch; /* in bytes */
  fm_divisor32 page_size, sequence_queries;
  int32_t sequences, pages;
  bool is_given, is_wide;

  static fm_table_reader of(const fm_page_table &table) {
    const fm_view &entries = table.table;
    return {(const char *)entries.data,
            entries.stride[0] * entries.element_size,
            entries.stride[1] * entries.element_size,
            fm_divisor32::of((int32_t)fm_max(table.page_size, 1)),
            fm_divisor32::of((int32_t)fm_max(table.queries_per_sequence, 1)),
            table.sequence_count,
            table.pages,
            table.page_size > 0,
            entries.dtype == FM_I64};
  }

  __device__ __forceinline__ bool has_sequence(int sequence) const {
    return (uint32_t)sequence < (uint32_t)sequences;
  }

  __device__ __forceinline__ const char *entry(int sequence, int position) const {
    return data + (uint32_t)sequence * row_pitch +
           (uint32_t)page_size.quotient(position) * entry_pitch;
  }

  __device__ __forceinline__ fm_pending_index request(int sequence, int position,
                                                      bool wanted) const {
    return fm_request_index(entry(sequence, position), is_wide ? FM_I64 : FM_I32, 0, wanted);
  }

  __device__ __forceinline__ bool exists(fm_pending_index page) const {
    return (uint32_t)fm_settle_index(page) < (uint32_t)pages;
  }
};

#endif
