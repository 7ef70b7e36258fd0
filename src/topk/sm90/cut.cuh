/* Finding the bin that holds the k-th of a CTA's or a cluster's candidates. */
#ifndef FM_TOPK_SM90_CUT_CUH
#define FM_TOPK_SM90_CUT_CUH

#include "topk/sm90/bins.cuh"

namespace fm_topk_sm90_steps {

/* The CTAs that select together. */
struct team {
  int rank, parts;
};

struct candidates {
  part own;
  int count;
  bool is_list; /* or else an index is an offset */

  template <class Shared>
  __device__ __forceinline__ uint64_t rank_of(const Shared &shared, int index) const {
    const int offset = is_list ? shared.list.offsets[index] : index;
    return own.rank_of(__ldca(own.base + offset), offset);
  }
};

FM_DEVICE int sum_of(int4 four) { return (four.x + four.y) + (four.z + four.w); }

/* Each lane has four bins, and the lanes run downwards. */
template <class T>
FM_DEVICE void find_in_warp(shared_of<T> &shared, int4 four, int through, int k) {
  const int above = through - sum_of(four);
  if (above >= k || k > through)
    return;
  const int top = T::BINS - 1 - 4 * (int)threadIdx.x;
  cut found = {top, above, four.w};
  for (const int count : {four.z, four.y, four.x})
    if (found.above + found.inside < k)
      found = {found.bin - 1, found.above + found.inside, count};
  found.inside = found.bin ? found.inside : 0;
  shared.found = found;
  shared.own_inside = shared.own_above = shared.taken_earlier = 0;
  shared.kth = 0;
}

/* The parts send each other their warps' sums, and the warp that has the k-th reads their bins. */
template <class T> FM_DEVICE void find_in_cluster(shared_of<T> &shared, int warp, int k, team all) {
  const int4 &own = ((const int4 *)shared.histogram)[T::BINS / 4 - 1 - threadIdx.x];
  const int sum = fm_warp_sum(sum_of(own));
  if (fm_lane() < all.parts)
    fm_store_to_cta(shared.bin_sums[warp][all.rank], sum, shared.has_sums, fm_lane());
  if (threadIdx.x == 0)
    shared.has_sums.arrive_expect_tx(all.parts * T::BIN_WARPS * (int)sizeof sum);
  shared.has_sums.wait(shared.sums_parity);

  const int sender = fm_lane() / 4;
  const int parts = sender < T::BIN_WARPS ? all.parts - fm_lane() % 4 * 4 : 0;
  const int4 sums = parts > 0 ? ((const int4 *)shared.bin_sums)[fm_lane()] : int4{};
  const int count =
      sum_of({sums.x, parts > 1 ? sums.y : 0, parts > 2 ? sums.z : 0, parts > 3 ? sums.w : 0});
  const int above = fm_warp_sum(sender < warp ? count : 0);
  if (above >= k || k > fm_warp_sum(sender <= warp ? count : 0))
    return;
  constexpr int BATCH = 8;
  int4 four = {};
#pragma unroll 1
  for (int first = 0; first < all.parts; first += BATCH) {
    int4 each[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      each[i] = first + i < all.parts ? fm_load_from_cta(own, first + i) : int4{};
#pragma unroll
    for (const int4 &more : each)
      four = {four.x + more.x, four.y + more.y, four.z + more.z, four.w + more.w};
  }
  find_in_warp<T>(shared, four, above + fm_warp_scan(sum_of(four)), k);
}

/* Begins and ends with a barrier. With fewer than k candidates it gives bin 0, with none inside. */
template <class T> FM_DEVICE cut find_cut(shared_of<T> &shared, int k, team all) {
  const int warp = fm_uniform(fm_warp_index());
  __syncthreads();
  const bool has_bins = T::WARPS == T::BIN_WARPS || warp < T::BIN_WARPS;
  if (all.parts == 1) {
    const int4 four =
        has_bins ? ((const int4 *)shared.histogram)[T::BINS / 4 - 1 - threadIdx.x] : int4{};
    const int sum = fm_warp_sum(sum_of(four));
    if (fm_lane() == 0)
      shared.partials[warp] = sum;
    __syncthreads();
    const int above = fm_warp_sum(fm_lane() < warp ? shared.partials[fm_lane()] : 0);
    if (above < k && k <= above + sum)
      find_in_warp<T>(shared, four, above + fm_warp_scan(sum_of(four)), k);
  } else if (has_bins) {
    find_in_cluster<T>(shared, warp, k, all);
  }
  __syncthreads();
  if (all.parts > 1 && threadIdx.x == 0)
    shared.sums_parity ^= 1;
  return shared.found;
}

/* The CTA calls visit(index, bin, rank). A rank is right only in bin `ranked`. */
template <class T, class Visit>
FM_DEVICE void for_each_candidate(shared_of<T> &shared, const candidates &among, int ranked,
                                  Visit visit) {
  constexpr int BATCH = 4; /* so that the loads overlap */
#pragma unroll 1
  for (int first = (int)threadIdx.x; first < among.count; first += BATCH * T::THREADS) {
    int bins[BATCH];
    int offsets[BATCH];
    float x[BATCH];
#pragma unroll
    for (int i = 0, index = first; i < BATCH; i++, index += T::THREADS) {
      bins[i] = index < among.count ? shared.bins[index] : -1;
      offsets[i] = among.is_list && bins[i] == ranked ? shared.list.offsets[index] : index;
      x[i] = bins[i] == ranked ? __ldca(among.own.base + offsets[i]) : 0;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (bins[i] >= 0)
        visit(first + i * T::THREADS, bins[i], among.own.rank_of(x[i], offsets[i]));
  }
}

/* Spreads the bins over the ranks inside the cut. Ranks are distinct, so that doing so again and
 * again leaves few there, and a tie is split by position. */
template <class T>
FM_DEVICE void spread_cut(shared_of<T> &shared, const candidates &among, const cut &found,
                          team all) {
  if (threadIdx.x == 0) {
    shared.least = ~0ull;
    shared.most = 0;
  }
  __syncthreads();
  unsigned long long least = ~0ull;
  unsigned long long most = 0;
  for_each_candidate<T>(shared, among, found.bin, [&](int, int bin, unsigned long long rank) {
    least = bin == found.bin ? min(least, rank) : least;
    most = bin == found.bin ? max(most, rank) : most;
  });
  least = fm_warp_reduce(least, fm_minimum{});
  most = fm_warp_reduce(most, fm_maximum{});
  if (fm_lane() == 0) {
    atomicMin(&shared.least, least);
    atomicMax(&shared.most, most);
  }
  if (all.parts > 1) {
    fm_cluster_sync();
    const int from = min(fm_lane(), all.parts - 1);
    least = fm_warp_reduce(fm_load_word_from_cta(shared.least, from), fm_minimum{});
    most = fm_warp_reduce(fm_load_word_from_cta(shared.most, from), fm_maximum{});
  } else {
    __syncthreads();
    least = shared.least;
    most = shared.most;
  }
  int shift = max(__clzll(T::BINS) + 1 - __clzll((long long)(most - least)), 0);
  shift += (most - least) >> shift > T::BINS - 3;
  clear_histogram<T>(shared);
  __syncthreads();
  for_each_candidate<T>(shared, among, found.bin, [&](int index, int bin, uint64_t rank) {
    const uint32_t inside = rank >> 32 ? 1 + (uint32_t)((rank - least) >> shift) : 0;
    put_bin<T>(shared, index, bin == found.bin ? inside : bin > found.bin ? T::BINS - 1 : 0);
  });
}

} // namespace fm_topk_sm90_steps

#endif
