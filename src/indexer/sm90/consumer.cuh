/* The consumer warpgroups, which score segment after segment. */
#ifndef FM_INDEXER_SM90_CONSUMER_CUH
#define FM_INDEXER_SM90_CONSUMER_CUH

#include "indexer/sm90/filter.cuh"

namespace fm_indexer_sm90 {

/* Each of a lane's scores is in a block that it shares with every fourth lane. They halve the
 * blocks between them as they meet, until each has one. `key` is the lane's first. */
template <class Scores>
FM_DEVICE void put_maxima(Scores scores, const row &range, float *to, int key) {
#pragma unroll
  for (int mask = 4, count = Scores::COUNT / 2; mask < FM_WARP_SIZE; mask *= 2, count /= 2) {
    const bool is_upper = fm_lane() & mask;
#pragma unroll
    for (int i = 0; i < max(count, 1); i++) {
      const float lower = scores.at[2 * i], upper = scores.at[count ? 2 * i + 1 : 0];
      scores.at[i] =
          fmaxf(is_upper ? upper : lower, fm_shuffle_xor(is_upper ? lower : upper, mask));
    }
  }
  const int own = fm_lane() / 4;
  if (const int first = key - own + Scores::offset(own); own < Scores::COUNT && range.has(first)) {
    __builtin_assume(__isGlobal(to));
    to[first >> BLOCK_BITS] = scores.at[0];
  }
}

/* Scores TILES tiles, from `tile` of the stage on, and stores or lists them. */
template <class T, bool LISTS, int TILES>
FM_DEVICE void score_and_put(const arguments &args, const typename T::segment &segment,
                             const scorer<T> &lane, int stage, int tile) {
  auto &shared = T::shared();
  auto scores = lane.template score<TILES>(stage * T::STAGE_TILES + tile);
  const stage_info info = shared.stage_infos[stage];
  const int place = tile * TILE_KEYS + (int)lane.place;
  const int key = info.first_key + place;
  row to = lane.row_in(segment);
  if (T::READS_PAGES && TILES == 1 && info.flags >> (place >> args.box_bits) & 1) {
    to.keys = LISTS ? 0 : to.keys;
#pragma unroll
    for (float &score : scores.at)
      score = fm_float_of(args.job.masked);
  }
  if constexpr (T::KEEPS_MAXIMA)
    put_maxima(scores, lane.row_in(segment), segment.maxima[lane.row], key);
  if constexpr (LISTS)
    append(scores, shared.thresholds[lane.row], to, shared.counts[lane.row], key);
  else
#pragma unroll
    for (int i = 0; i < scores.COUNT; i++)
      if (to.has(key + scores.offset(i)))
        (to.as<float>() + key)[scores.offset(i)] = scores.at[i];
}

/* The main loop. Scores the tiles from `first`, which starts a stage, to `end`, or to the end of a
 * stage that asks for compaction; returns the start of the next stage. Tiles count from the CTA's
 * first. Compaction needs the registers, so they are all reloaded here. */
template <class T, bool LISTS>
FM_DEVICE uint32_t score_tiles(const arguments &args, const typename T::segment &segment,
                               uint32_t first, uint32_t end) {
  /* In a long prefill the chip is short of power, and every instruction counts. But with narrower
   * rows, unrolling lets ptxas overlap two tiles, which spills. */
  constexpr bool UNROLLS = T::ROW_BYTES == 128;
  constexpr int UNROLLED =
      T::LANES == 1 && LISTS ? 2 : T::STAGE_TILES; /* the registers hold no more */
  auto &shared = T::shared();
  const scorer<T> lane(segment);
#pragma unroll 1
  for (; (int32_t)(end - first) > 0; first += T::STAGE_TILES) {
    const int stage = (int)(first / T::STAGE_TILES % STAGES);
    const int tiles = lane.has_queries ? min((int32_t)(end - first), T::STAGE_TILES) : 0;
    shared.full[stage].wait(first / (T::STAGE_TILES * STAGES) % 2);
    const int32_t flags = T::READS_PAGES || LISTS ? fm_uniform(shared.stage_infos[stage].flags) : 0;
    if (UNROLLS && lane.tile_step == 1 && tiles == T::STAGE_TILES && !flags)
#pragma unroll 1
      for (int tile = 0; tile < T::STAGE_TILES; tile += UNROLLED)
        score_and_put<T, LISTS, UNROLLED>(args, segment, lane, stage, tile);
    else
#pragma unroll 1
      for (int tile = lane.part; tile < tiles; tile += lane.tile_step)
        score_and_put<T, LISTS, 1>(args, segment, lane, stage, tile);
    shared.empty[stage].arrive();
    if (LISTS && flags & COMPACT_AFTER)
      end = first;
  }
  return first;
}

/* The queries and the sample are loaded. Returns the next tile's number. */
template <class T>
FM_DEVICE uint32_t filter_segment(const arguments &args, typename T::segment &segment,
                                  uint32_t next, int tiles) {
  const sample<T> drawn(segment, args.topk);
  if (drawn.count)
    score_sample<T>(segment, drawn);
  for (bool guesses = drawn.count;; guesses = false) {
    meet_at(T::shared().between_passes);
    if (guesses) {
      guess_thresholds<T>(args, segment, drawn);
      sync_consumers();
    }
    const uint32_t end = (next + tiles + T::STAGE_TILES - 1) & ~(T::STAGE_TILES - 1u);
    while ((next = score_tiles<T, true>(args, segment, next, end)) != end)
      compact_lists<T>(args, segment);
    sync_consumers();
    const bool is_wrong = fm_warp_any(reset_wrong_guess<T>(args, segment));
    if (threadIdx.x == 0) /* its warp has all the queries */
      T::shared().has_wrong_guess = is_wrong;
    if (!T::needs_another_pass())
      return next;
  }
}

template <class T> FM_DEVICE void consume(const arguments &args) {
  auto &shared = T::shared();
  uint32_t next = 0; /* tile */
#pragma unroll 1
  for (fm_pipeline_state<2> slot;; slot.advance()) {
    shared.planned[slot.stage].wait(slot.parity);
    typename T::segment &segment = shared.segments[slot.stage];
    if (fm_warp_any(!segment.queries))
      return;
    const bool uses_lists = fm_warp_any(segment.uses_lists);
    sync_consumers(); /* none still reads the last segment's queries */
    load_queries<T>(args, segment);
    const int tiles = fm_uniform((segment.end_key - segment.first_key + TILE_KEYS - 1) / TILE_KEYS);
    if (__builtin_expect(uses_lists, false)) {
      load_sample<T>(args, segment);
      if (threadIdx.x < T::QUERIES) {
        shared.thresholds[threadIdx.x] = 0;
        shared.counts[threadIdx.x] = 0;
      }
    }
    fm_cp_async_wait_all();
    fm_fence_async_proxy();
    sync_consumers();
    if (__builtin_expect(uses_lists, false)) {
      next = filter_segment<T>(args, segment, next, tiles);
    } else {
      next = score_tiles<T, false>(args, segment, next, next + tiles);
    }
    shared.scored[slot.stage].arrive();
  }
}

} // namespace fm_indexer_sm90

#endif
