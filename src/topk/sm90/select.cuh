/* Exact selection among binned candidates, by a CTA or a cluster. Those above the k-th's bin are
 * taken, and the few inside it are ranked. */
#ifndef FM_TOPK_SM90_SELECT_CUH
#define FM_TOPK_SM90_SELECT_CUH

#include "topk/sm90/cut.cuh"

#include <cuda_fp16.h>

namespace fm_topk_sm90_steps {

/* A bit for each of a unit's bins that is above `bin` (in x) and equal to it (in y). Small integers
 * compare as they would as f16. */
FM_DEVICE uint2 compare_bins(const uint4 *unit, int bin) {
  const uint4 low = unit[0];
  const uint4 high = unit[1];
  const uint32_t pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  const __half2 cut = __half2half2(__ushort_as_half((uint16_t)bin));
  uint2 bits = {};
#pragma unroll
  for (int i = 0; i < UNIT / 2; i++) {
    const __half2 pair = *(const __half2 *)&pairs[i];
    bits.x |= __hgt2_mask(pair, cut) & 0x20001 << 2 * i;
    bits.y |= __heq2_mask(pair, cut) & 0x20001 << 2 * i;
  }
  return {(bits.x | bits.x >> 16) & 0xffff, (bits.y | bits.y >> 16) & 0xffff};
}

/* Takes what is above the cut, and lists what is inside it. Ends with a barrier. */
template <class T>
FM_DEVICE void split_at_cut(shared_of<T> &shared, int count, const cut &found, team all) {
  const bool sums_earlier = all.parts > 1 && fm_uniform(fm_warp_index()) == T::WARPS - 1;
  const int earlier = sums_earlier && fm_lane() < all.rank && found.bin
                          ? fm_load_word_from_cta(shared.histogram[found.bin], fm_lane())
                          : 0;
  int above = 0;
#pragma unroll 1
  for (int unit = (int)threadIdx.x; unit * UNIT < count; unit += T::THREADS) {
    const uint2 bits = compare_bins((const uint4 *)shared.bins + 2 * unit, found.bin);
    shared.taken[unit] = (uint16_t)bits.x;
    above += __popc(bits.x);
    if (bits.y && found.bin) {
      uint16_t *to = shared.own_boundary + atomicAdd(&shared.own_inside, __popc(bits.y));
#pragma unroll 1
      for (uint32_t left = bits.y; left; left &= left - 1)
        *to++ = (uint16_t)(unit * UNIT + __popc(~left & (left - 1)));
    }
  }
  if (all.parts > 1) {
    above = fm_warp_sum(above);
    if (fm_lane() == 0)
      atomicAdd(&shared.own_above, above);
    if (sums_earlier)
      shared.inside_earlier = fm_warp_sum(earlier);
  }
  __syncthreads();
}

/* Gives every part the ranks of all that is inside the cut. A part that has them all knows that no
 * other still reads its histogram. */
template <class T>
FM_DEVICE void share_boundary(shared_of<T> &shared, const candidates &among, int inside, team all) {
  if (all.parts == 1) {
    if ((int)threadIdx.x < inside)
      shared.boundary[threadIdx.x] = among.rank_of(shared, shared.own_boundary[threadIdx.x]);
    __syncthreads();
    return;
  }
  const int to = (int)(threadIdx.x % MAX_PARTS);
  uint64_t *own = shared.boundary + shared.inside_earlier;
  if (to < all.parts)
#pragma unroll 1
    for (int i = (int)(threadIdx.x / MAX_PARTS); i < shared.own_inside; i += T::THREADS / MAX_PARTS)
      fm_store_to_cta(own[i], among.rank_of(shared, shared.own_boundary[i]), shared.has_boundary,
                      to);
  if (const int last = T::THREADS - 1 - (int)threadIdx.x; last < all.parts) {
    fm_store_to_cta(shared.above[all.rank], shared.own_above, shared.has_boundary, last);
    if (last == 0)
      shared.has_boundary.arrive_expect_tx(inside * (int)sizeof(uint64_t) +
                                           all.parts * (int)sizeof(int));
  }
  shared.has_boundary.wait(shared.boundary_parity);
}

/* Takes the best `wanted` of the boundary. Ends with a barrier. */
template <class T>
FM_DEVICE void rank_boundary(shared_of<T> &shared, int inside, int wanted, team all) {
  constexpr int LANES = 4; /* for an element */
  constexpr int BATCH = 8;
  const int earlier = all.parts > 1 ? shared.inside_earlier : 0;
#pragma unroll 1
  for (int first = fm_uniform(fm_warp_index()) * (FM_WARP_SIZE / LANES); first < inside;
       first += T::THREADS / LANES) {
    const int place = first + fm_lane() / LANES;
    const uint64_t rank = place < inside ? shared.boundary[place] : 0;
    const bool is_own = (uint32_t)(place - earlier) < (uint32_t)shared.own_inside;
    const uint32_t index = is_own ? shared.own_boundary[place - earlier] : 0;
    int better = 0;
#pragma unroll 1
    for (int others = 0; others < inside; others += BATCH * LANES)
#pragma unroll
      for (int i = 0, other = others + fm_lane() % LANES; i < BATCH; i++, other += LANES)
        better += (other < inside ? shared.boundary[other] : 0) > rank;
    better = fm_warp_reduce(better, fm_plus{}, LANES);
    const bool is_taken = fm_lane() % LANES == 0 && better < wanted && rank >> 32;
    fm_set_bits_if(is_taken && is_own, (uint32_t *)shared.taken + index / 32, 1u << index % 32);
    if (is_taken && better == wanted - 1)
      shared.kth = rank;
    if (all.parts > 1 && is_taken && place < earlier)
      atomicAdd(&shared.taken_earlier, 1);
  }
  __syncthreads();
}

/* How many were taken, by earlier parts and by this one. */
struct selection {
  int earlier, own;
};

/* Stages the offsets of the part's share of the best k, in order, and sets `kth` if there are k.
 * Few are inside the cut. Ends with a barrier, after which no CTA touches another's memory. */
template <class T>
FM_DEVICE selection select(shared_of<T> &shared, const candidates &among, const cut &found, int k,
                           team all) {
  split_at_cut<T>(shared, among.count, found, all);
  share_boundary<T>(shared, among, found.inside, all);
  rank_boundary<T>(shared, fm_uniform(found.inside), k - found.above, all);
  int earlier = 0;
  if (all.parts > 1) {
    earlier =
        shared.taken_earlier + fm_warp_sum(fm_lane() < all.rank ? shared.above[fm_lane()] : 0);
    if (threadIdx.x == 0)
      shared.boundary_parity ^= 1;
  }
  const int own = expand_bits<T>(shared, shared.taken, among.count, k, 0, shared.staged);
  if (among.is_list) {
#pragma unroll 1
    for (int i = (int)threadIdx.x; i < own; i += T::THREADS)
      shared.staged[i] = shared.list.offsets[shared.staged[i]];
    __syncthreads();
  }
  return {earlier, own};
}

} // namespace fm_topk_sm90_steps

#endif
