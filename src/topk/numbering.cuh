/* From positions in a row's range to the indices that the caller asked for. */
#ifndef FM_TOPK_NUMBERING_CUH
#define FM_TOPK_NUMBERING_CUH

#include "gpu/warp.cuh"
#include "topk/topk.h"

struct fm_numbering {
  const char *entries; /* the row's, in the block table */
  int origin;

  FM_DEVICE fm_numbering of_row(const fm_topk_problem &p, int row) {
    if (p.slots)
      return {(const char *)fm_at(&p.table.table, fm_topk_sequence(&p, row), 0), 0};
    return {nullptr, fm_topk_origin(&p, row)};
  }

  /* Leaves -1 as it is. Takes several, so that their look-ups overlap. */
  template <int N>
  __device__ __forceinline__ void apply(const fm_topk_problem &p, int (&positions)[N]) const {
    if (!p.slots) {
#pragma unroll
      for (int &position : positions)
        position += position < 0 ? 0 : origin;
      return;
    }
    const uint32_t size = p.table.page_size;
    uint32_t places[N]; /* in the table */
    fm_pending_index pages[N];
#pragma unroll
    for (int i = 0; i < N; i++)
      places[i] = (uint32_t)positions[i] >> __popc(size - 1);
    if (size & (size - 1))
#pragma unroll
      for (int i = 0; i < N; i++)
        places[i] = (uint32_t)positions[i] / size;
    const int64_t step = p.table.table.stride[1] * p.table.table.element_size;
#pragma unroll
    for (int i = 0; i < N; i++)
      pages[i] =
          fm_request_index(entries + places[i] * step, p.table.table.dtype, 0, positions[i] >= 0);
#pragma unroll
    for (int i = 0; i < N; i++) {
      const int page = fm_settle_index(pages[i]);
      positions[i] =
          fm_page_exists(&p.table, page) ? (int)((page - places[i]) * size + positions[i]) : -1;
    }
  }
};

#endif
