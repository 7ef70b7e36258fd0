/* From scores to candidate lists: the sample that guesses thresholds, appending and compaction. */
#ifndef FM_INDEXER_SM90_FILTER_CUH
#define FM_INDEXER_SM90_FILTER_CUH

#include "indexer/guess.cuh"
#include "indexer/sm90/scorer.cuh"

namespace fm_indexer_sm90 {

/* Called by all the consumers. */
template <class T>
FM_DEVICE void compact_lists(const arguments &args, const typename T::segment &segment) {
  auto &shared = T::shared();
  const fm_warpgroup group = {fm_warpgroup_index()};
  sync_consumers();
#pragma unroll 1
  for (int i = group.index; i < T::QUERIES; i += WARPGROUPS)
    if (fm_uniform(shared.counts[i]) > (args.topk + args.job.capacity) / 2)
      fm_compact_candidates(group, segment.rows[i].template as<fm_candidate>(), &shared.counts[i],
                            &shared.thresholds[i], args.topk, shared.scratch[group.index]);
  sync_consumers();
}

/* Appends the scores that reach the threshold. */
template <class Scores>
FM_DEVICE void append(const Scores &scores, uint64_t threshold, const row &to, int32_t &count,
                      int key) {
  const fm_score_filter filter(threshold, key);
  bool passes[Scores::COUNT];
  int total = 0;
#pragma unroll
  for (int i = 0; i < Scores::COUNT; i++)
    total += passes[i] = filter.passes(scores.at[i]) & (int)to.has(key + scores.offset(i));
  if (!total)
    return;
  uint32_t place = atomicAdd(&count, total);
#pragma unroll
  for (int i = 0; i < Scores::COUNT; i++)
    if (passes[i])
      to.as<fm_candidate>()[place++] = {scores.at[i], key + scores.offset(i)};
}

/* The keys that the CTA scores ahead of the others, to guess its thresholds. */
template <class T> struct sample {
  static constexpr int MAX_BITS = T::PANELS == 1 ? 10 : 8;
  static_assert(1 << MAX_BITS == STAGES * T::STAGE_KEYS);
  int first_key, length, bits;
  int count; /* 0 if the lists would be short anyway */

  __device__ __forceinline__ sample(const typename T::segment &keys, int k)
      : first_key(keys.first_key), length(fm_uniform(keys.end_key - keys.first_key)),
        bits(min(fm_sample_bits(length), MAX_BITS)),
        count(length >= 2 * k + FM_MAX_SAMPLES ? 1 << bits : 0) {}

  __device__ __forceinline__ int key(int i) const {
    return first_key + fm_sample_offset(length, bits, i);
  }
};

/* Borrows the pipeline's stages, before it starts. A masked key scores NaN, the lowest. */
template <class T>
FM_DEVICE void load_sample(const arguments &args, const typename T::segment &segment) {
  constexpr int PIECES = T::ROW_BYTES / 16;
  auto &shared = T::shared();
  const fm_table_reader &table = args.job.table;
  const sample<T> drawn(segment, args.topk);
#pragma unroll 1
  for (int first = fm_uniform(fm_warp_index()) * FM_WARP_SIZE; first < drawn.count;
       first += CONSUMERS) {
    const int key = drawn.key(first + fm_lane());
    const int stage = first / T::STAGE_KEYS;
    const uint8_t *from =
        (const uint8_t *)args.k.data + key * args.k.stride[0] * args.k.element_size;
    const void *scale = args.k_scale.data ? fm_at(&args.k_scale, key, 0) : nullptr;
    float *scale_to = &shared.k_scales[first + fm_lane()];
    if (T::READS_PAGES) {
      const fm_pending_index page =
          table.request(segment.sequence, key, table.has_sequence(segment.sequence));
      const int page_offset = table.page_size.remainder(key);
      from = table.exists(page) ? fm_cached_key(&args.job.cache, page.low, page_offset) : nullptr;
      scale = from ? fm_cached_scale(&args.job.cache, page.low, page_offset) : nullptr;
      if (!from)
        *scale_to = NAN;
    }
    if (scale)
      fm_cp_async_4(fm_shared_address(scale_to), scale);
    const int byte = fm_lane() % PIECES * 16;
#pragma unroll 1
    for (int step = 0; step < PIECES; step++) {
      const int i = (step * FM_WARP_SIZE + fm_lane()) / PIECES;
      const int row = first % T::STAGE_KEYS + i;
      if (const uint8_t *source = (const uint8_t *)fm_shuffle((uint64_t)from, i))
        fm_cp_async_16(fm_shared_address(shared.keys[stage][byte / T::WIDTH]) +
                           fm_swizzle<T::WIDTH>(row * T::WIDTH + byte % T::WIDTH),
                       source + byte, true);
    }
  }
}

/* Writes the scores to the lists, which are still empty. */
template <class T>
FM_DEVICE void score_sample(const typename T::segment &segment, sample<T> drawn) {
  const scorer<T> lane(segment);
#pragma unroll 1
  for (int tile = lane.part; tile < drawn.count / TILE_KEYS; tile += lane.tile_step) {
    const auto scores = lane.template score<1>(tile);
    const row to = lane.row_in(segment);
#pragma unroll
    for (int i = 0; i < scores.COUNT; i++) {
      const int at = tile * TILE_KEYS + (int)lane.place + scores.offset(i);
      const int key = drawn.key(at);
      if (lane.row < segment.queries && !(T::LANES == 4 && fm_lane() & 2))
        to.as<fm_candidate>()[at] =
            to.has(key) ? fm_candidate{scores.at[i], key} : fm_blank_candidate();
    }
  }
}

/* A warp for each query. */
template <class T>
FM_DEVICE void guess_thresholds(const arguments &args, const typename T::segment &segment,
                                sample<T> drawn) {
  const int index = fm_uniform(fm_warp_index());
  if (index >= fm_uniform(segment.queries))
    return;
  const int wanted = fm_samples_to_pass(args.topk, drawn.count, drawn.length);
  const uint64_t guess =
      fm_guess_threshold(segment.rows[index].template as<fm_candidate>(), drawn.count, wanted);
  if (fm_lane() == 0)
    T::shared().thresholds[index] = guess;
}

/* A list that is short of topk shows that its guess was too high. Sets the thread's query up to be
 * scored again with no threshold if so, or else not at all. */
template <class T>
FM_DEVICE bool reset_wrong_guess(const arguments &args, typename T::segment &segment) {
  auto &shared = T::shared();
  const int index = (int)threadIdx.x;
  if (index >= segment.queries)
    return false;
  args.job.counts[segment.first_list + index * segment.splits] = shared.counts[index];
  const bool is_wrong = shared.thresholds[index] && shared.counts[index] < args.topk;
  if (is_wrong) {
    shared.thresholds[index] = 0;
    shared.counts[index] = 0;
  } else {
    segment.rows[index].keys = 0;
  }
  return is_wrong;
}

} // namespace fm_indexer_sm90

#endif
