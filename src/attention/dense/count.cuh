/* The first steps of planning dense attention, in one CTA. */
#ifndef FM_ATTENTION_DENSE_COUNT_CUH
#define FM_ATTENTION_DENSE_COUNT_CUH

#include "attention/dense/schedule.cuh"

constexpr int FM_COUNT_THREADS = 256;
constexpr int FM_LEAST_DENSE_UNITS = 4; /* in a CTA; fewer cost more to combine than they save */

template <class T> struct fm_scanned {
  T before, total;
};

/* Over the CTA, of values that are at least 0. */
template <class T, class Combine> FM_DEVICE fm_scanned<T> fm_scan_cta(T own, Combine combine) {
  __shared__ T of_warps[FM_COUNT_THREADS / FM_WARP_SIZE];
#pragma unroll
  for (int distance = 1; distance < FM_WARP_SIZE; distance *= 2) {
    const T earlier = fm_shuffle(own, max(fm_lane() - distance, 0));
    own = fm_lane() >= distance ? combine(own, earlier) : own;
  }
  const T previous = fm_shuffle(own, max(fm_lane() - 1, 0));
  __syncthreads();
  if (fm_lane() == FM_WARP_SIZE - 1)
    of_warps[fm_warp_index()] = own;
  __syncthreads();
  fm_scanned<T> result = {fm_lane() ? previous : 0, 0};
#pragma unroll
  for (int warp = 0; warp < FM_COUNT_THREADS / FM_WARP_SIZE; warp++) {
    result.before = combine(result.before, warp < fm_warp_index() ? of_warps[warp] : 0);
    result.total = combine(result.total, of_warps[warp]);
  }
  return result;
}

/* L2 is coherent, so this may precede the PDL wait. */
FM_DEVICE void fm_prefetch_lengths(const fm_dense_problem &p) {
  for (const fm_view &view : {p.q_offsets, p.key_lengths, p.key_offsets})
    if (view.data && (int)threadIdx.x < p.sequences)
      fm_prefetch(fm_at(&view, threadIdx.x, 0));
}

/* Makes p read its q_offsets from `copy`: see fm_dense_ordered_offsets. */
FM_DEVICE void fm_order_offsets(fm_dense_problem &p, int32_t *copy) {
  int32_t highest = 0;
#pragma unroll 1
  for (int first = 0; p.q_offsets.data && first <= p.sequences; first += FM_COUNT_THREADS) {
    const int b = first + (int)threadIdx.x;
    const int32_t own =
        max(b <= p.sequences ? (int32_t)fm_length_or(&p.q_offsets, b, p.queries, 0) : 0, highest);
    const auto [before, total] = fm_scan_cta(own, fm_maximum{});
    if (b <= p.sequences)
      copy[b] = max(before, own);
    highest = total;
  }
  __syncthreads();
  p.q_offsets = fm_dense_ordered_offsets(&p, copy);
}

FM_DEVICE void fm_count_dense_units(const fm_dense_problem &p, const fm_dense_work &work) {
  const int count = fm_dense_sequence_count(&p);
  int64_t sum = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += FM_COUNT_THREADS) {
    const int b = first + (int)threadIdx.x;
    int64_t own = 0;
    if (b < count) {
      const fm_dense_sequence sequence = fm_dense_sequence_at(&p, b);
      const int64_t rows = (int64_t)sequence.queries * work.group;
      own = fm_quotient(rows + work.tile_rows - 1, work.tile_rows) *
            fm_dense_tile_cost(p, work, sequence);
    }
    const auto [before, total] = fm_scan_cta(own, fm_plus{});
    if (b < count)
      work.starts[b] = sum + before;
    sum += total;
  }
  if (threadIdx.x == 0) {
    work.starts[count] = sum;
    *work.counter = 0;
    *work.units_per_cta =
        fm_max(fm_quotient(sum + work.ctas - 1, work.ctas), work.splits ? FM_LEAST_DENSE_UNITS : 1);
  }
}

#endif
