/* Bringing what a CTA will soon need into L2. */
#ifndef FM_INDEXER_SM90_PREFETCH_CUH
#define FM_INDEXER_SM90_PREFETCH_CUH

#include "gpu/memory.cuh"
#include "sm90/tma.cuh"

/* For anything with an indexer problem's q, weights, q_scale, heads and keys. */
template <class Problem>
FM_DEVICE void fm_prefetch_query(const Problem &p, int row_bytes, int query) {
  if (p.q.stride[1] * p.q.element_size == row_bytes)
    fm_bulk_prefetch(fm_at(&p.q, query, 0), p.heads * row_bytes);
  for (const int head : {0, p.heads - 1}) {
    fm_prefetch(fm_at(&p.weights, query, head));
    if (p.q_scale.data)
      fm_prefetch(fm_at(&p.q_scale, query, head));
  }
}

/* A small batch is bound by the latency of lengths, table and keys in turn. So while the lengths
 * load, each CTA fetches a query and the start of a table's row that some CTA may need. That is for
 * threads 32 to 96; entry(sequence, key) is an address in the table, or null if there is none. */
template <class Problem, class Entry>
FM_DEVICE void fm_prefetch_blindly(const Problem &p, int row_bytes, int first_query, int queries,
                                   int page_size, Entry entry) {
  const int cta = (int)blockIdx.x;
  const uint32_t line = threadIdx.x - FM_WARP_SIZE;
  if (queries > (int)gridDim.x || cta >= queries)
    return;
  if (line == 2 * FM_WARP_SIZE)
    fm_prefetch_query(p, row_bytes, first_query + cta);
  const int64_t key = (int64_t)line * (FM_LINE_BYTES / sizeof(int32_t)) * page_size;
  if (line < 2 * FM_WARP_SIZE && key < p.keys)
    if (const void *address = entry(cta, (int)key))
      fm_prefetch(address);
}

#endif
