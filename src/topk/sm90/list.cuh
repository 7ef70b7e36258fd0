/* A list of candidates in shared memory, in order of position, and exact selection among them. */
#ifndef FM_TOPK_SM90_LIST_CUH
#define FM_TOPK_SM90_LIST_CUH

#include "topk/histogram.cuh"
#include "topk/keys.cuh"
#include "topk/numbering.cuh"
#include "topk/sieve.cuh"

namespace fm_topk_sm90_steps {

constexpr int CAPACITY = FM_SIEVE_CAPACITY;
constexpr int DIGIT_BITS = 11;
constexpr int BINS = 1 << DIGIT_BITS;
constexpr int LONGEST_RUN = 16; /* of keys that a thread reads side by side */
constexpr int GAP = 4;          /* after every 32 keys, which keeps those runs on different banks */

struct list_entry {
  int32_t position;
  uint32_t key;
};

struct shared_layout {
  union alignas(16) {
    uint32_t keys[CAPACITY + CAPACITY / 32 * GAP];
    int32_t kept[CAPACITY]; /* places in the list */
  };
  int32_t positions[CAPACITY];
  struct alignas(16) {
    int bins[BINS];
    int overflow; /* counts the keys that earlier digits have ruled out */
  } histogram;
  fm_bin found;
  int partials[2][FM_MAX_GROUP_WARPS];
  int count;    /* for the cluster's leader to read */
  int last_tie; /* its place in the list */
  /* Worked out once for the CTA. */
  int64_t first_element, first_index; /* pointers would lose their address space here */
  int length, parts;
  fm_numbering numbering;

  __device__ __forceinline__ uint32_t &key(uint32_t i) { return keys[i + i / 32 * GAP]; }
};

FM_DEVICE shared_layout &list() { return fm_shared<shared_layout>(); }

/* Sets the list to fetch(i) for i under `count`, and then blanks up to a whole batch of a warp. The
 * loads past the end repeat the last, since branches would keep them from overlapping. */
template <int THREADS, int BATCH, class Fetch> FM_DEVICE void fill_list(int count, Fetch fetch) {
#pragma unroll 1
  for (int begin = fm_warp_index() * BATCH * FM_WARP_SIZE; begin < count;
       begin += BATCH * THREADS) {
    const int own = begin + fm_lane();
    list_entry entries[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; j++)
      entries[j] = fetch(min(own + j * FM_WARP_SIZE, count - 1));
    __syncwarp(); /* `fetch` may have read those places */
    uint32_t *keys = &list().key(own);
#pragma unroll
    for (int j = 0; j < BATCH; j++) {
      keys[j * (FM_WARP_SIZE + GAP)] = own + j * FM_WARP_SIZE < count ? entries[j].key : 0;
      list().positions[own + j * FM_WARP_SIZE] = entries[j].position;
    }
  }
}

/* A thread's neighbouring bins. */
template <int THREADS> struct alignas(BINS / THREADS * sizeof(int)) bin_run {
  static constexpr int SIZE = BINS / THREADS;
  int counts[SIZE];

  FM_DEVICE bin_run &of_thread(int thread) { return ((bin_run *)list().histogram.bins)[thread]; }

  __device__ __forceinline__ int total() const {
    int sum = 0;
    for (const int count : counts)
      sum += count;
    return sum;
  }
};

template <int THREADS> FM_DEVICE void clear_histogram() {
  bin_run<THREADS>::of_thread((int)threadIdx.x) = {};
}

/* Like fm_find_bin, but one warp scans: all of them would be bound by instruction issue. */
template <int THREADS> FM_DEVICE fm_bin find_bin(int k) {
  using run = bin_run<THREADS>;
  constexpr int WARPS = THREADS / FM_WARP_SIZE;
  shared_layout &shared = list();
  __syncthreads();
  const int warp_total = fm_warp_sum(run(run::of_thread((int)threadIdx.x)).total());
  if (fm_lane() == 0)
    shared.partials[0][WARPS - 1 - fm_warp_index()] = warp_total;
  __syncthreads();
  if (fm_warp_index() == 0) {
    const int of_warp = fm_lane() < WARPS ? shared.partials[0][fm_lane()] : 0;
    const bool is_higher = fm_warp_scan(of_warp) < k;
    const int thread = THREADS - 1 - fm_warp_count(is_higher) * FM_WARP_SIZE - fm_lane();
    const run own = run::of_thread(thread);
    int above = fm_warp_sum(is_higher ? of_warp : 0) + fm_warp_scan(own.total()) - own.total();
#pragma unroll
    for (int i = run::SIZE - 1; i >= 0; above += own.counts[i--])
      if (above < k && k <= above + own.counts[i])
        shared.found = {thread * run::SIZE + i, above, own.counts[i]};
  }
  __syncthreads();
  return shared.found;
}

/* Radix select among `count` keys, which may just have been written, and have blanks after them up
 * to a multiple of LONGEST_RUN. Takes the histogram clear and leaves it so. Not inlined: fetching
 * the code costs as much as running it. */
template <int THREADS> static __device__ __noinline__ fm_cutoff find_cutoff(int count, int keep) {
  shared_layout &shared = list();
  const int thread = (int)threadIdx.x;
  __syncthreads();
  if (count <= keep)
    return {0, 0};
  uint32_t prefix = 0;
#pragma unroll 1
  for (int shift = 2 * DIGIT_BITS;; shift -= DIGIT_BITS) {
    const uint32_t first_bin = prefix >> shift;
#pragma unroll 1
    for (int i = 4 * thread; i < count; i += 4 * THREADS) {
      const uint4 four = *(const uint4 *)&shared.key(i);
      for (const uint32_t key : {four.x, four.y, four.z, four.w})
        atomicAdd((int *)&shared.histogram + min((key >> shift) - first_bin, (uint32_t)BINS), 1);
    }
    const fm_bin bin = find_bin<THREADS>(keep);
    clear_histogram<THREADS>();
    prefix += (uint32_t)bin.index << shift;
    keep -= bin.above;
    if (bin.inside == keep)
      return {max(prefix, 1u) - 1, 0};
    if (shift == 0)
      return {prefix, prefix ? keep : 0};
    __syncthreads();
  }
}

/* Puts `kept` in place of the keys, and returns its length. Ends with a barrier. */
template <int THREADS> FM_DEVICE int apply_cutoff(int count, fm_cutoff cutoff) {
  constexpr int RUN = CAPACITY / THREADS;
  static_assert(RUN <= LONGEST_RUN);
  shared_layout &shared = list();
  const int first = (int)threadIdx.x * RUN;
  uint32_t above = 0;
  uint32_t tied = 0;
  if (first < count)
#pragma unroll
    for (int i = 0; i < RUN; i += 4) {
      const uint4 four = *(const uint4 *)(&shared.key(first) + i);
      const uint32_t keys[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int j = 0; j < 4; j++) {
        above |= keys[j] > cutoff.key ? 1u << (i + j) : 0;
        tied |= keys[j] == cutoff.key ? 1u << (i + j) : 0;
      }
    }
  const bool has_ties = cutoff.ties > 0;
  const fm_kept_bits kept =
      fm_count_kept(fm_cta<THREADS>{}, above, has_ties ? tied : 0, cutoff.ties, shared.partials[0]);
  if (kept.bits) {
    int32_t *to = &shared.kept[kept.before];
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (kept.bits >> i & 1)
        *to++ = first + i;
  }
  if (kept.bits & tied)
    atomicMax(&shared.last_tie, first + 31 - __clz((int)(kept.bits & tied)));
  __syncthreads();
  return kept.total;
}

} // namespace fm_topk_sm90_steps

#endif
