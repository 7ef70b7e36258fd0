/* Cutting a long part down to a list: a sample guesses a threshold, and one pass applies it. */
#ifndef FM_TOPK_SM90_FILTER_CUH
#define FM_TOPK_SM90_FILTER_CUH

#include "topk/guess.cuh"
#include "topk/sm90/select.cuh"

namespace fm_topk_sm90_steps {

/* Passes the scores above a sample's, and those equal to it in each chunk that starts at or before
 * it. So whatever passes ranks above all that does not, and if k pass they hold the best. */
struct guess {
  float least, above;
  int last_tie; /* an offset */

  __device__ __forceinline__ float least_in(int chunk) const {
    return chunk * CHUNK <= last_tie ? least : above;
  }
};

/* Lists a sample of the row, the same in every part, and returns its size. */
template <class T> FM_DEVICE int list_sample(shared_of<T> &shared, const part &own, int length) {
  const int bits = min(fm_sieve_sample_bits(length), 31 - __builtin_clz(T::LIST));
#pragma unroll 1
  for (int i = (int)threadIdx.x; i < 1 << bits; i += T::THREADS)
    shared.list.offsets[i] = fm_sample_offset(length, bits, i) - own.origin;
  return 1 << bits;
}

FM_DEVICE guess guess_at(uint64_t rank, const part &own) {
  const uint32_t key = (uint32_t)(rank >> 32);
  if (key < fm_sort_key(-INFINITY, 1)) /* no comparison passes a NaN */
    return {-INFINITY, -INFINITY, 0};
  return {fm_sort_key_score(key), fm_sort_key_score(key + 1), (int)~(uint32_t)rank - own.origin};
}

/* Lists the offsets that pass, and returns their number, or more than LIST if they do not fit. */
template <class T> FM_DEVICE int list_passing(shared_of<T> &shared, const part &own, guess by) {
  constexpr int WINDOW = sizeof shared.list.passing; /* in chunks */
  auto &list = shared.list;
  uint8_t *passing = (uint8_t *)list.passing;
  const int chunks = (own.end + CHUNK - 1) / CHUNK;
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < chunks && count <= T::LIST; first += WINDOW) {
    const int end = min(first + WINDOW, chunks);
    const int whole = max(first, own.begin > 0);
    chunk_reader<T::THREADS> reader(own.base, whole, min(end, own.end / CHUNK));
    if (fm_uniform(fm_warp_index()) == 0) {
      const int edge = own.edge_offset();
      const int chunk = edge / CHUNK;
      const bool is_here = edge >= 0 && first <= chunk && chunk < first + WINDOW;
      const uint32_t bits =
          fm_ballot(is_here && own.has(edge) && own.base[edge] * own.sign >= by.least_in(chunk));
      if (is_here && edge % CHUNK == 0)
        passing[chunk - first] = (uint8_t)(bits >> fm_lane());
    }
    reader.for_each([&](int distance, const float (&x)[CHUNK]) {
      const int chunk = whole + (int)threadIdx.x + distance;
      const float least = by.least_in(chunk);
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < CHUNK; i++)
        bits |= x[i] * own.sign >= least ? 1u << i : 0;
      passing[chunk - first] = (uint8_t)bits;
    });
    __syncthreads();
    count += expand_bits<T>(shared, list.passing, (end - first) * CHUNK, T::LIST - count,
                            first * CHUNK, list.offsets + count);
  }
  return count;
}

/* Selects in a part that is too long for its bins, or else in one whose bins have too many inside
 * the cut. After a wrong guess it lists the best so far and as much more of the part as fits, again
 * and again. All these are turns of one loop, which keeps the code small. */
template <class T>
FM_DEVICE selection select_in_general(shared_of<T> &shared, const part &own, int length, int k,
                                      team all, bool is_long) {
  enum { SAMPLE, BEST_SO_FAR, GUESSED, SURE } listed = is_long ? SAMPLE : SURE;
  candidates among = {own, own.end, is_long};
  if (is_long) {
    if (fm_uniform(fm_warp_index()) == 0) {
      row_sample sample;
      sample.load(own.base - own.origin, length);
      choose_binning<T>(shared, sample, length, k, own.sign);
    }
    among.count = list_sample<T>(shared, own, length);
  }
#pragma unroll 1
  for (int next = own.begin;;) {
    const int wanted = listed == SAMPLE ? fm_samples_to_pass(k, among.count, length) : k;
    const team with = listed >= GUESSED ? all : team{0, 1};
    if (is_long)
      bin_list<T>(shared, own, among.count);
    cut found;
    while (fm_warp_any((found = find_cut<T>(shared, wanted, with)).inside > T::BOUNDARY))
      spread_cut<T>(shared, among, found, with);
    const selection taken = select<T>(shared, among, found, wanted, with);
    /* If the parts' lists come to k, they hold the row's best k. */
    if (listed == SURE || (listed == GUESSED && fm_warp_any(found.bin > 0)))
      return taken;

    if (listed == SAMPLE) {
      among.count = list_passing<T>(shared, own, guess_at(shared.kth, own));
      listed = GUESSED;
      if (among.count <= T::LIST)
        continue;
    }
    const int held = listed == BEST_SO_FAR ? taken.own : 0;
    among.count = min(held + own.end - next, T::LIST);
#pragma unroll 1
    for (int i = (int)threadIdx.x; i < among.count; i += T::THREADS)
      shared.list.offsets[i] = i < held ? shared.staged[i] : next + i - held;
    next += among.count - held;
    listed = next < own.end ? BEST_SO_FAR : SURE;
  }
}

} // namespace fm_topk_sm90_steps

#endif
