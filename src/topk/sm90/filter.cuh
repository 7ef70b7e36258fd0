/* Cutting a long row down to a list: a sample guesses a threshold, and one pass applies it. */
#ifndef FM_TOPK_SM90_FILTER_CUH
#define FM_TOPK_SM90_FILTER_CUH

#include "sm90/cluster.cuh"
#include "topk/guess.cuh"
#include "topk/sm90/list.cuh"

namespace fm_topk_sm90_steps {

constexpr int LANE_ELEMENTS = 32; /* in a step of the pass: one for each bit of a word */
constexpr int WARP_ELEMENTS = LANE_ELEMENTS * FM_WARP_SIZE;

/* A row's range. It holds sort keys if KEYED, and otherwise floats. */
template <int THREADS_, bool KEYED_> struct row_reader {
  static constexpr int THREADS = THREADS_, WARPS = THREADS / FM_WARP_SIZE;
  static constexpr bool KEYED = KEYED_;
  const uint32_t *elements;
  int length;
  float sign;

  __device__ __forceinline__ list_entry entry(int position) const {
    const uint32_t bits = elements[position];
    return {position, KEYED ? bits : fm_sort_key(fm_float_of(bits), sign)};
  }

  __device__ __forceinline__ bool reaches(uint32_t bits, uint32_t least_key) const {
    return KEYED ? bits >= least_key : fm_float_of(bits) * sign >= fm_sort_key_score(least_key);
  }

  /* Sets the list to the elements at position_of(i). */
  template <int BATCH, class PositionOf>
  __device__ __forceinline__ void gather(int count, PositionOf position_of) const {
    fill_list<THREADS, BATCH>(count, [&](int i) { return entry(position_of(i)); });
  }
};

/* Passes the keys above `key`, and those equal to it in each warp's step that starts at or before
 * `last_tie`. So whatever passes ranks above all that does not, and if k pass they hold the best.
 */
struct guess {
  uint32_t key;
  int last_tie;
};

template <class Row> FM_DEVICE guess guess_from_sample(const Row &row, int k) {
  const int bits = fm_sieve_sample_bits(row.length);
  const int samples = 1 << bits;
  row.template gather<4>(samples, [&](int i) { return fm_sample_offset(row.length, bits, i); });
  const fm_cutoff cutoff =
      find_cutoff<Row::THREADS>(samples, fm_samples_to_pass(k, samples, row.length));
  const uint32_t lowest = fm_sort_key(-INFINITY, 1); /* no comparison passes a NaN */
  if (!cutoff.ties || cutoff.key < lowest)
    return {max(cutoff.key, lowest - 1), -1};
  apply_cutoff<Row::THREADS>(samples, cutoff);
  return {cutoff.key, fm_sample_offset(row.length, bits, list().last_tie)};
}

/* Bit i of lane j changes places with bit j of lane i. */
FM_DEVICE uint32_t transpose_bits(uint32_t bits) {
#pragma unroll
  for (uint32_t distance = 16, low = 0xffff; distance; distance /= 2, low ^= low << distance) {
    const bool is_upper = fm_lane() & distance;
    const uint32_t other = fm_shuffle_xor(bits, (int)distance);
    const uint32_t own = is_upper ? ~low : low;
    bits = (bits & own) | ((is_upper ? other >> distance : other << distance) & ~own);
  }
  return bits;
}

/* Prefetches into L2 the CTA's step that starts at `first`. */
template <class Row> FM_DEVICE void prefetch_step(const Row &row, int first, int end) {
  if (const int own = first + (int)threadIdx.x * LANE_ELEMENTS; own < end)
    fm_prefetch(row.elements + own);
}

FM_DEVICE void load_step(uint32_t (&bits)[LANE_ELEMENTS], const uint32_t *elements, int left) {
  const uint32_t *own = elements + fm_lane();
  if (left >= WARP_ELEMENTS)
#pragma unroll
    for (int i = 0; i < LANE_ELEMENTS; i++)
      bits[i] = own[i * FM_WARP_SIZE];
  else if (left > 0)
#pragma unroll
    for (int i = 0; i < LANE_ELEMENTS; i++)
      if (i * FM_WARP_SIZE < left - fm_lane())
        bits[i] = own[i * FM_WARP_SIZE];
}

/* Lists the positions from `begin` to `end` that pass, and returns their number. If that is over
 * CAPACITY, the list is incomplete. Ends with a barrier. */
template <class Row> FM_DEVICE int list_passing(const Row &row, guess by, int begin, int end) {
  constexpr int STEP = Row::THREADS * LANE_ELEMENTS;
  shared_layout &shared = list();
  uint32_t bits[LANE_ELEMENTS] = {};
  uint32_t word = 0; /* which of the thread's 32 neighbouring elements passed, a step ago */
  int count = 0;
#pragma unroll 1
  for (int step = begin, turn = 0;; step += STEP, turn ^= 1) {
    const int first = step + fm_warp_index() * WARP_ELEMENTS;
    load_step(bits, row.elements + first, end - first);
    prefetch_step(row, step + STEP, end);
    if (step > begin) { /* while those loads are in flight */
      const fm_cta<Row::THREADS> cta = {};
      int place = count + fm_group_scan(cta, __popc(word), shared.partials[turn]);
      count += fm_group_total(cta, shared.partials[turn]);
      const int before = step - STEP + (int)threadIdx.x * LANE_ELEMENTS - 1;
      for (; word && count <= CAPACITY; word &= word - 1)
        shared.positions[place++] = before + __ffs((int)word);
      if (step >= end || count > CAPACITY)
        break;
    }
    if (first >= end)
      continue;
    const uint32_t least_key = by.key + (first > by.last_tie);
#pragma unroll
    for (int i = 0; i < LANE_ELEMENTS; i++)
      word |= row.reaches(bits[i], least_key) ? 1u << i : 0;
    const int left = end - first - fm_lane() * LANE_ELEMENTS;
    word = transpose_bits(word) & __funnelshift_lc(~0u, 0, max(left, 0));
  }
  __syncthreads();
  return count;
}

/* Warp `warp` of `warps` does its share of copying a part's list to this one, from `first` on. */
FM_DEVICE void pull_list(int part, int first, int count, int warp, int warps) {
  constexpr int BATCH = 4;
  shared_layout &shared = list();
#pragma unroll 1
  for (int own = warp * BATCH * FM_WARP_SIZE + fm_lane(); own < count;
       own += warps * BATCH * FM_WARP_SIZE) {
    list_entry entries[BATCH]; /* that list ends with a whole batch */
#pragma unroll
    for (int j = 0; j < BATCH; j++)
      entries[j] = {fm_load_word_from_cta(shared.positions[own + j * FM_WARP_SIZE], part),
                    fm_load_word_from_cta((&shared.key(own))[j * (FM_WARP_SIZE + GAP)], part)};
#pragma unroll
    for (int j = 0; j < BATCH; j++)
      if (const int i = own + j * FM_WARP_SIZE; i < count) {
        shared.positions[first + i] = entries[j].position;
        shared.key(first + i) = entries[j].key;
      }
  }
}

/* The first CTA of the cluster appends the other parts' lists to its own, if all of them fit.
 * Returns their total length. */
template <int WARPS> FM_DEVICE int join_lists(int count, int rank, int parts) {
  shared_layout &shared = list();
  if (threadIdx.x == 0)
    shared.count = count;
  fm_cluster_sync();
  if (rank == 0) {
    const int own = fm_lane() < parts ? fm_load_word_from_cta(shared.count, fm_lane()) : 0;
    const int through = fm_warp_scan(own);
    const int teams = WARPS / (parts - 1);
    const int team = fm_warp_index() / (parts - 1);
    const int part = 1 + fm_warp_index() % (parts - 1);
    count = fm_shuffle(through, parts - 1);
    if (count <= CAPACITY && team < teams)
      pull_list(part, fm_shuffle(through, part - 1), fm_shuffle(own, part), team, teams);
    if (count <= CAPACITY && (int)threadIdx.x < (-count & (LONGEST_RUN - 1)))
      shared.key(count + threadIdx.x) = 0;
  }
  fm_cluster_sync_relaxed(); /* a CTA's shared memory goes when it exits */
  return count;
}

/* Leaves the first CTA a list, and returns its length to that CTA. The list holds the row's best k
 * if that length is from k to CAPACITY. */
template <class Row> FM_DEVICE int filter_row(const Row &row, int k, int rank, int parts) {
  const int share = (int)fm_round_up((row.length + parts - 1) / parts, WARP_ELEMENTS);
  const int begin = min(rank * share, row.length);
  const int end = min(begin + share, row.length);
  prefetch_step(row, begin, end);
  const int count = list_passing(row, guess_from_sample(row, k), begin, end);
  if (count <= CAPACITY)
    row.template gather<8>(count, [](int i) { return list().positions[i]; });
  return parts > 1 ? join_lists<Row::WARPS>(count, rank, parts) : count;
}

} // namespace fm_topk_sm90_steps

#endif
