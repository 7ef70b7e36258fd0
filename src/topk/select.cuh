/* Exact selection among unordered candidates in global memory, by a group of threads.
 *
 * The k-th rank is bracketed by histograms. The first has equal-width bins over a sample's scores,
 * which on most data settles it in one pass. What is left, ties included, falls to radix steps
 * on the 64-bit ranks: those are all distinct, so any distribution converges. */
#ifndef FM_TOPK_SELECT_CUH
#define FM_TOPK_SELECT_CUH

#include "gpu/numeric.cuh"
#include "topk/histogram.cuh"
#include "topk/rank.h"

struct alignas(8) fm_candidate {
  float score;
  int32_t position;
};

/* Its rank, 0, is below every real one. */
FM_DEVICE fm_candidate fm_blank_candidate() { return {NAN, -1}; }

FM_DEVICE uint64_t fm_rank_of(fm_candidate c) { return fm_rank(c.score, c.position); }

/* One comparison that passes every candidate from `first_position` on whose rank reaches a
 * threshold, and besides them only ties with it. */
struct fm_score_filter {
  float least;
  bool open;

  __device__ __forceinline__ fm_score_filter(uint64_t threshold, int32_t first_position) {
    const uint32_t key =
        (uint32_t)(threshold >> 32) + (~(uint32_t)first_position < (uint32_t)threshold);
    open = key == 0;
    least = fm_key_score(max(key, fm_score_key(-INFINITY)));
  }
  __device__ __forceinline__ bool passes(float score) const { return open | (score >= least); }
};

constexpr int FM_SELECT_BIN_BITS = 10;
constexpr int FM_SELECT_BINS = 1 << FM_SELECT_BIN_BITS;
/* A bracket is narrow enough once it holds no more candidates than this. */
constexpr int FM_BRACKET_SIZE = 256;

/* Ranks from `low` to `high`. The k-th is one of the `inside` candidates; `above` beat them all. */
struct fm_bracket {
  uint64_t low, high;
  int above, inside;
};

/* Shared memory. */
struct fm_select_scratch {
  int bins[FM_SELECT_BINS];
  fm_bin_search search;
  uint32_t least_key, most_key;
  unsigned long long least, most;
  int kept;
};

/* A thread's share of a range of candidates, loaded together so that the latencies overlap. Past
 * the list's end they are blanks. */
template <int SIZE> struct fm_candidate_batch {
  fm_candidate at[SIZE];
  const fm_candidate *own; /* where at[0] came from; the others are `threads` apart */
  int left;                /* in the list, from the range on */
  int threads;

  __device__ __forceinline__ fm_candidate_batch(const fm_candidate *range, int count, int thread,
                                                int step)
      : own(range + thread), left(count), threads(step) {
#pragma unroll
    for (int i = 0; i < SIZE; i++)
      at[i] = i * threads < left - thread ? own[i * threads] : fm_blank_candidate();
  }

  /* visit(candidate, its index in the batch), skipping most blanks. */
  template <class Visit> __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < SIZE; i++) {
      if (i % 4 == 0 && i * threads >= left)
        break;
      visit(at[i], i);
    }
  }
};

constexpr int FM_HEAD_CANDIDATES = 16; /* a thread's */

/* One row's candidates as a group sees them: `lists` arrays, `pitch` apart. The first list's head
 * stays in registers, which is often all there is. */
template <class Group> struct fm_candidates {
  static constexpr int BATCH = 8;
  Group group;
  const fm_candidate *entries;
  const int32_t *counts;
  int lists, pitch;
  fm_candidate_batch<FM_HEAD_CANDIDATES> head = {entries, counts[0], group.thread(), Group::size};

  /* Calls visit(batch) until the group has seen every candidate once. */
  template <class Visit> __device__ __forceinline__ void for_each_batch(Visit visit) const {
    visit(head);
    if (lists == 1 && head.left <= FM_HEAD_CANDIDATES * Group::size)
      return;
    constexpr int WARPS = Group::size / FM_WARP_SIZE;
    const int teams = lists < WARPS ? 1 : WARPS;
    const int threads = lists < WARPS ? Group::size : FM_WARP_SIZE;
#pragma unroll 1
    for (int list = group.thread() / FM_WARP_SIZE & (teams - 1); list < lists; list += teams) {
      const int count = counts[list];
#pragma unroll 1
      for (int first = list ? 0 : FM_HEAD_CANDIDATES * Group::size; first < count;
           first += BATCH * threads)
        visit(fm_candidate_batch<BATCH>(entries + (int64_t)list * pitch + first, count - first,
                                        group.thread() & (threads - 1), threads));
    }
  }

  /* Calls visit(candidate) for each, and for some blanks. */
  template <class Visit> __device__ __forceinline__ void for_each(Visit visit) const {
    for_each_batch(
        [&](const auto &batch) { batch.for_each([&](fm_candidate c, int) { visit(c); }); });
  }
};

namespace fm_select_steps {

template <class Group> FM_DEVICE void reset(Group group, fm_select_scratch &scratch) {
  group.sync();
#pragma unroll
  for (int bin = 0; bin < FM_SELECT_BINS; bin += Group::size)
    scratch.bins[bin + group.thread()] = 0;
  if (group.thread() == 0) {
    scratch.least = ~0ull;
    scratch.most = 0;
    scratch.least_key = ~0u;
    scratch.most_key = 0;
  }
  group.sync();
}

/* Finds the bin that holds the k-th rank, and leaves the bracket counting that bin alone. */
template <class Group>
FM_DEVICE int enter_bin(Group group, fm_select_scratch &scratch, int k, fm_bracket &bracket) {
  const fm_bin found = fm_find_bin(group, scratch.bins, k - bracket.above, scratch.search);
  bracket.above += found.above;
  bracket.inside = found.inside;
  return found.index;
}

/* Bin b starts at (first + b) * 2^exponent, which fp32 holds exactly. The end bins are open. */
template <class Group>
FM_DEVICE void narrow_by_score(const fm_candidates<Group> &all, int k, fm_select_scratch &scratch,
                               fm_bracket &bracket) {
  reset(all.group, scratch);
  float least = INFINITY;
  float most = -INFINITY;
#pragma unroll
  for (int i = 0; i < FM_HEAD_CANDIDATES; i += 2) {
    const float sample = fm_finite_or_nan(all.head.at[i].score);
    least = fminf(least, sample);
    most = fmaxf(most, sample);
  }
  const uint32_t least_key = fm_warp_min(fm_score_key(least));
  const uint32_t most_key = fm_warp_max(fm_score_key(most));
  if (fm_lane() == 0) {
    atomicMin(&scratch.least_key, least_key);
    atomicMax(&scratch.most_key, most_key);
  }
  all.group.sync();
  least = fm_key_score(scratch.least_key);
  const float spread = fm_key_score(scratch.most_key) - least;
  if (!(spread > 0x1p-100f && spread < 0x1p100f && fabsf(least) < spread * 0x1p11f))
    return;

  const int exponent = (int)(fm_bits_of(spread) >> 23) - 126 - FM_SELECT_BIN_BITS;
  const float width = fm_float_of((uint32_t)(127 + exponent) << 23);
  const float per_width = fm_float_of((uint32_t)(127 - exponent) << 23);
  const float first = floorf(least * per_width);
  constexpr float ZERO = 0x1p23f; /* the mantissa of ZERO + b is b */
  all.for_each([&](fm_candidate c) {
    const float floor = fm_fma_round_down(c.score, per_width, ZERO - first);
    const float bin = fminf(fmaxf(floor, ZERO), ZERO + (FM_SELECT_BINS - 1)); /* NaN goes low */
    atomicAdd(&scratch.bins[fm_bits_of(bin) - fm_bits_of(ZERO)], 1);
  });
  const int total = bracket.inside;
  const int bin = enter_bin(all.group, scratch, k, bracket);
  bracket.inside = min(bracket.inside, total - bracket.above); /* the lowest bin has the blanks */
  const auto start_of = [&](int b) {
    return (uint64_t)fm_score_key((first + (float)b) * width) << 32;
  };
  if (bin > 0)
    bracket.low = start_of(bin);
  if (bin < FM_SELECT_BINS - 1)
    bracket.high = start_of(bin + 1) - 1;
}

template <class Group>
FM_DEVICE void narrow_by_rank(const fm_candidates<Group> &all, int k, fm_select_scratch &scratch,
                              fm_bracket &bracket) {
  reset(all.group, scratch);
  const uint64_t low = bracket.low;
  const uint64_t span = bracket.high - low;
  const int shift = max(64 - __clzll((long long)span) - FM_SELECT_BIN_BITS, 0);
  /* The extremes let the next step skip all the bits that tied scores share. */
  unsigned long long least = ~0ull;
  unsigned long long most = 0;
  all.for_each([&](fm_candidate c) {
    const unsigned long long offset = fm_rank_of(c) - low;
    if (offset <= span) {
      atomicAdd(&scratch.bins[offset >> shift], 1);
      least = min(least, offset);
      most = max(most, offset);
    }
  });
  least = fm_warp_reduce(least, fm_minimum{});
  most = fm_warp_reduce(most, fm_maximum{});
  if (fm_lane() == 0) {
    atomicMin(&scratch.least, least);
    atomicMax(&scratch.most, most);
  }
  const unsigned long long start = (unsigned long long)enter_bin(all.group, scratch, k, bracket)
                                   << shift;
  bracket.low = low + max(start, scratch.least);
  bracket.high = low + min(start + ((1ull << shift) - 1), scratch.most);
}

} // namespace fm_select_steps

/* Brackets the k-th of `total` candidates, where 1 <= k <= total. */
template <class Group>
FM_DEVICE fm_bracket fm_bracket_kth(const fm_candidates<Group> &all, int total, int k,
                                    fm_select_scratch &scratch) {
  fm_bracket bracket = {1, ~0ull, 0, total};
  const auto settled = [&] {
    return bracket.inside <= FM_BRACKET_SIZE || bracket.above + bracket.inside == k;
  };
  if (!settled())
    fm_select_steps::narrow_by_score(all, k, scratch, bracket);
  while (!settled())
    fm_select_steps::narrow_by_rank(all, k, scratch, bracket);
  return bracket;
}

/* Drops all of one list but its best k and at most FM_BRACKET_SIZE more. Sets `threshold` to a rank
 * that k of them reach. It and `count`, which is at least k, are in shared memory. */
template <class Group>
FM_DEVICE void fm_compact_candidates(Group group, fm_candidate *list, int32_t *count,
                                     uint64_t *threshold, int k, fm_select_scratch &scratch) {
  const int total = *count;
  if (group.thread() == 0)
    scratch.kept = 0;
  uint64_t low = fm_bracket_kth<Group>({group, list, count, 1, 0}, total, k, scratch).low;
  const bool keeps_nan = low >> 32 == 0;
  if (!keeps_nan) /* the keys between NaN's and -inf's stand for no score */
    low = max(low, (uint64_t)fm_score_key(-INFINITY) << 32);
  const float low_score = fm_rank_score(low);
  const uint32_t last_tie = ~(uint32_t)low;
  const auto reaches = [&](fm_candidate c) {
    const bool early = (uint32_t)c.position <= last_tie;
    return keeps_nan ? !isnan(c.score) | early
                     : (c.score > low_score) | ((c.score == low_score) & early);
  };
#pragma unroll 1
  for (int first = 0; first < total; first += FM_HEAD_CANDIDATES * Group::size) {
    const fm_candidate_batch<FM_HEAD_CANDIDATES> batch(list + first, total - first, group.thread(),
                                                       Group::size);
    uint32_t keep = 0;
    batch.for_each([&](fm_candidate c, int i) { keep |= (uint32_t)reaches(c) << i; });
    group.sync(); /* what is kept lands on entries that have been read */
    const int through = fm_warp_scan(__popc(keep));
    const int base = fm_lane() == FM_WARP_SIZE - 1 ? atomicAdd(&scratch.kept, through) : 0;
    int to = fm_shuffle(base, FM_WARP_SIZE - 1) + through - __popc(keep);
#pragma unroll
    for (int i = 0; i < FM_HEAD_CANDIDATES; i++)
      if (keep >> i & 1)
        list[to++] = batch.at[i];
  }
  group.sync();
  if (group.thread() == 0) {
    *count = scratch.kept;
    *threshold = max(*threshold, low);
  }
  group.sync();
}

/* Has the group call take(candidate, true) for exactly the best k of `total`, in no order, among
 * calls with false. `boundary` is shared memory for FM_BRACKET_SIZE ranks. */
template <class Group, class Take>
FM_DEVICE void fm_select_candidates(const fm_candidates<Group> &all, int total, int k,
                                    fm_select_scratch &scratch, uint64_t *boundary, Take take) {
  const Group group = all.group;
  if (group.thread() == 0)
    scratch.kept = 0;
  const fm_bracket bracket = fm_bracket_kth(all, total, k, scratch);
  const bool takes_bracket = bracket.above + bracket.inside == k;
  const uint64_t last_unsure = takes_bracket ? bracket.low - 1 : bracket.high;
  /* Most are decided by score alone. An end that is NaN here decides nothing. */
  const float low_score = fm_rank_score(bracket.low);
  const float high_score = total == k             ? -INFINITY
                           : last_unsure == ~0ull ? NAN
                                                  : fm_rank_score(last_unsure);
  group.sync();
  all.for_each_batch([&](const auto &batch) {
    uint32_t undecided = 0;
    batch.for_each([&](fm_candidate c, int i) {
      take(c, c.score > high_score);
      if (!(c.score > high_score) & !(c.score < low_score) & (c.position >= 0))
        undecided |= 1u << i;
    });
    for (; undecided; undecided &= undecided - 1) {
      const fm_candidate c = batch.own[(__ffs((int)undecided) - 1) * batch.threads];
      const uint64_t rank = fm_rank_of(c);
      take(c, rank > last_unsure);
      if (bracket.low <= rank && rank <= last_unsure)
        boundary[atomicAdd(&scratch.kept, 1)] = rank;
    }
  });
  group.sync();
  if (takes_bracket)
    return;
  for (int i = group.thread(); i < bracket.inside; i += Group::size) {
    const uint64_t rank = boundary[i];
    int better = bracket.above;
#pragma unroll 4
    for (int other = 0; other < bracket.inside; other++)
      better += boundary[other] > rank;
    take(fm_candidate{fm_rank_score(rank), fm_rank_position(rank)}, better < k);
  }
  group.sync();
}

#endif
