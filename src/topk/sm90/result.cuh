/* Writing a row's result, as positions or as slots. */
#ifndef FM_TOPK_SM90_RESULT_CUH
#define FM_TOPK_SM90_RESULT_CUH

#include "topk/sm90/part.cuh"
#include "topk/sm90/rows.cuh"

namespace fm_topk_sm90_steps {

/* The first warp brings some of a range's entries into L1, a line for each lane, by copies that
 * nothing waits for. */
FM_DEVICE void warm_table(const fm_table_reader &table, int sequence, int begin, int end,
                          int32_t *unused) {
  if (threadIdx.x >= FM_WARP_SIZE)
    return;
  const int64_t step = (int64_t)table.page_size.value * (FM_LINE_BYTES / sizeof(int32_t));
  if (const int64_t position = begin + threadIdx.x * step; position < end + step)
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(
                     fm_shared_address(unused + threadIdx.x)),
                 "l"(table.entry(sequence, (int)min(position, (int64_t)end - 1))));
}

/* The CTA's `places` of a row's result, from `first` on: `count` elements, and then padding. */
template <int THREADS> struct result {
  static constexpr int BATCH =
      THREADS > 256 ? MAX_K / THREADS : 8; /* so that the look-ups overlap */
  const rows_argument &rows;
  uint32_t r;
  row_range row;
  int first, count, places;

  /* Returns whether the thread met a page that does not exist, if it looked. */
  template <class PositionAt>
  __device__ __forceinline__ bool write_indices(PositionAt position_at, bool looks = false) const {
    const fm_table_reader &table = rows.table;
    int32_t *to = rows.indices + r * rows.index_pitch + (first + threadIdx.x);
    const int origin = rows.relative || rows.slots ? 0 : row.start;
    bool lacks_page = false;
#pragma unroll 1
    for (int own = (int)threadIdx.x; own < places; own += BATCH * THREADS, to += BATCH * THREADS) {
      int numbers[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        numbers[i] = own + i * THREADS < count ? position_at(own + i * THREADS) + origin : -1;
      if (rows.slots || looks) {
        fm_pending_index pages[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
          pages[i] = table.request(row.sequence, numbers[i], numbers[i] >= 0);
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
          const int entry = table.page_size.quotient(numbers[i]);
          lacks_page |= numbers[i] >= 0 && !table.exists(pages[i]);
          if (rows.slots)
            numbers[i] = table.exists(pages[i]) ? pages[i].low * rows.slots_per_entry +
                                                      (numbers[i] - entry * table.page_size.value)
                                                : -1;
        }
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        if (own + i * THREADS < places)
          to[i * THREADS] = numbers[i];
    }
    return lacks_page;
  }

  template <class PositionAt>
  __device__ __forceinline__ void write_values(const float *x, PositionAt position_at) const {
    float *to = rows.values + r * rows.value_pitch + first;
#pragma unroll 1
    for (int own = (int)threadIdx.x; own < places; own += BATCH * THREADS) {
      float values[BATCH];
#pragma unroll
      for (int i = 0, at = own; i < BATCH; i++, at += THREADS)
        values[i] = at < count ? x[position_at(at)] : -INFINITY * rows.sign;
#pragma unroll
      for (int i = 0, at = own; i < BATCH; i++, at += THREADS)
        if (at < places)
          to[at] = rows.is_scratch && isnan(values[i]) ? fm_key_score(0) : values[i];
    }
  }
};

/* Stages the positions of a short row's keys that are not masked, and returns their number. */
template <class T>
FM_DEVICE int stage_unmasked(shared_of<T> &shared, const fm_table_reader &table,
                             const row_range &row) {
#pragma unroll 1
  for (int first = 0; first < MAX_K; first += T::THREADS) {
    const int i = first + (int)threadIdx.x;
    const uint32_t bits = fm_ballot(table.exists(table.request(row.sequence, i, i < row.length)));
    if (fm_lane() == 0)
      ((uint32_t *)shared.taken)[i / FM_WARP_SIZE] = bits;
  }
  __syncthreads();
  return expand_bits<T>(shared, shared.taken, row.length, MAX_K, 0, shared.staged);
}

} // namespace fm_topk_sm90_steps

#endif
