/* From scores to candidate lists: the sample that guesses thresholds, appending and compaction. */
#ifndef FM_INDEXER_SM90_FILTER_CUH
#define FM_INDEXER_SM90_FILTER_CUH

#include "indexer/guess.cuh"
#include "indexer/sm90/scorer.cuh"

namespace fm_indexer_sm90 {

template <class T>
FM_DEVICE void compact_lists(const fm_indexer_problem &p, const fm_indexer_pass &pass,
                             typename T::shared_layout &shared, fm_warpgroup group) {
  const int k = fm_indexer_max_selected(&p);
  group.sync();
#pragma unroll 1
  for (int i = 0; i < T::WARPGROUP_QUERIES; i++) {
    const int row = group.index * T::WARPGROUP_QUERIES + i;
    if (fm_uniform(shared.counts[row]) > (k + pass.capacity) / 2)
      fm_compact_candidates(group, fm_list_of(pass, fm_cta_first_query(pass, T::QUERIES) + row),
                            &shared.counts[row], &shared.thresholds[row], k,
                            shared.scratch[group.index]);
  }
  group.sync();
}

/* Appends the scores that reach the threshold, with one atomic for each query in the warp. */
template <class T>
FM_DEVICE void append(const lane_scores<T> &scores, int key, fm_range range, fm_score_filter filter,
                      fm_candidate *lists, uint32_t list_start, int32_t *count) {
  constexpr int N = lane_scores<T>::COUNT;
  bool passes[N];
#pragma unroll
  for (int i = 0; i < N; i++)
    passes[i] = filter.passes(scores.at[i]) && fm_in_range(range, key + scores.offset(i));
  const int leader = fm_lane() % 4 & -T::LANES;
  const uint32_t same_query = 0x11111111u * ((1 << T::LANES) - 1) << leader;
  const uint32_t earlier = same_query & ((1u << fm_lane()) - 1);
  uint32_t places[N];
  uint32_t total = 0;
#pragma unroll
  for (int i = 0; i < N; i++) {
    const uint32_t passing = __ballot_sync(~0u, passes[i]);
    places[i] = total + __popc(passing & earlier);
    total += __popc(passing & same_query);
  }
  uint32_t base = 0;
  if (fm_lane() == leader)
    base = atomicAdd(count, (int)total);
  base = list_start + fm_shuffle(base, leader);
#pragma unroll
  for (int i = 0; i < N; i++)
    if (passes[i])
      lists[base + places[i]] = {scores.at[i], key + scores.offset(i)};
}

/* The keys that the CTA scores ahead of the others, to guess its thresholds. */
template <class T> struct sample {
  static constexpr int MAX_BITS = T::PANELS == 1 ? 10 : 8;
  static_assert(1 << MAX_BITS == STAGES * T::STAGE_KEYS);
  int first_key, length, bits;
  int count; /* 0 if the lists would be short anyway */

  __device__ __forceinline__ sample(const typename T::key_walk &walk, int k)
      : first_key(walk.first_tile * T::STAGE_KEYS), length(walk.tiles * T::STAGE_KEYS),
        bits(min(fm_sample_bits(length), MAX_BITS)),
        count(T::SELECTS && length >= 2 * k + FM_MAX_SAMPLES ? 1 << bits : 0) {}

  __device__ __forceinline__ int key(int i) const {
    return first_key + fm_sample_offset(length, bits, i);
  }
};

/* Borrows the pipeline's stages, before it starts. */
template <class T>
FM_DEVICE void load_sample(const fm_indexer_problem &p, typename T::shared_layout &shared,
                           sample<T> drawn) {
  constexpr int PIECES = T::ROW_BYTES / 16;
  const int byte = (int)threadIdx.x % PIECES * 16;
#pragma unroll 1
  for (int i = (int)threadIdx.x / PIECES; i < drawn.count; i += THREADS / PIECES) {
    const int key = min(drawn.key(i), p.keys - 1);
    const int stage = i / T::STAGE_KEYS;
    const int row = i % T::STAGE_KEYS;
    fm_cp_async_16(fm_shared_address(shared.keys[stage][byte / T::WIDTH]) +
                       fm_swizzle<T::WIDTH>(row * T::WIDTH + byte % T::WIDTH),
                   (const char *)fm_at(&p.k, key, 0) + byte, true);
    if (byte == 0 && p.k_scale.data)
      fm_cp_async_4(fm_shared_address(&shared.k_scales[stage][row]), fm_at(&p.k_scale, key, 0));
  }
}

/* Writes the scores to the lists, which are still empty. */
template <class T>
FM_DEVICE void score_sample(const fm_indexer_pass &pass, typename T::shared_layout &shared,
                            sample<T> drawn) {
  const scorer<T> lane(shared);
  const int query = fm_cta_first_query(pass, T::QUERIES) + lane.row;
#pragma unroll 1
  for (int stage = 0; stage < drawn.count / T::STAGE_KEYS; stage++) {
    const lane_scores<T> scores = lane.template score<false>(shared, stage);
#pragma unroll
    for (int i = 0; i < scores.COUNT; i++) {
      const int at = stage * T::STAGE_KEYS + lane.first_key + scores.offset(i);
      const int key = drawn.key(at);
      if (query < pass.end_query && !lane.is_duplicate())
        fm_list_of(pass, query)[at] = fm_in_range(shared.ranges[lane.row], key)
                                          ? fm_candidate{scores.at[i], key}
                                          : fm_blank_candidate();
    }
  }
}

/* A list that is short of topk shows that its guess was too high. Sets such queries up to be scored
 * again with no threshold, and returns whether there are any. */
template <class T>
FM_DEVICE bool reset_wrong_guesses(const fm_indexer_problem &p, typename T::shared_layout &shared) {
  __syncthreads();
  const int row = (int)threadIdx.x;
  const bool wrong = row < T::QUERIES && shared.thresholds[row] &&
                     shared.counts[row] < fm_indexer_max_selected(&p);
  if (wrong) {
    shared.thresholds[row] = 0;
    shared.counts[row] = 0;
  } else if (row < T::QUERIES) {
    shared.ranges[row] = {0, 0};
  }
  return fm_uniform(__syncthreads_or(wrong));
}

} // namespace fm_indexer_sm90

#endif
