/* The ring that brings a block its keys and their scales. */
#ifndef FM_INDEXER_SM90_RING_CUH
#define FM_INDEXER_SM90_RING_CUH

#include "indexer/sm90/tiling.cuh"
#include "sm90/copy.cuh"

namespace fm_indexer_sm90 {

/* Warp 0 loads the next stage. It also decides when to compact, so that all warpgroups do so at
 * the same stage, with no barrier between them, and none holds up the ring alone. */
template <class T>
FM_DEVICE void feed(typename T::shared_layout &shared, const CUtensorMap &keys,
                    const fm_indexer_problem &p, int capacity) {
  const int row = fm_lane() % T::QUERIES;
  const fm_range range = shared.ranges[row];
  typename T::feeder_state state = shared.feeder;
  if (fm_uniform(state.finished))
    return;
  const int slot = fm_uniform(state.ring.slot);
  const int first_key = fm_uniform(state.walk.next());
  const uint32_t rows =
      __ballot_sync(~0u, first_key >= 0 && fm_meets_range(range, first_key, T::STAGE_KEYS));
  shared.empty[slot].wait(fm_uniform((int)state.ring.parity) ^ 1);
  state.ring.advance();
  state.finished = first_key < 0;

  if (p.k_scale.data && rows) {
    const int64_t stride = p.k_scale.stride[0];
    const float *from = (const float *)p.k_scale.data + (first_key + fm_lane()) * stride;
#pragma unroll
    for (int key = 0; key < T::STAGE_KEYS; key += FM_WAVE, from += FM_WAVE * stride)
      if (key < p.keys - first_key - fm_lane())
        fm_copy_4(fm_shared_address(&shared.k_scales[slot][key + fm_lane()]), from);
  }
  shared.full[slot].arrive_after_copies();

  bool compact = false;
  if (T::SELECTS && fm_wave_any(--state.unchecked_stages < 0)) {
    compact = fm_wave_any(atomicAdd(&shared.counts[row], 0) + T::UNSEEN_KEYS > capacity);
    state.unchecked_stages = compact ? STAGES - 1 : 0;
  }
  __syncwarp();
  if (fm_elect()) {
    shared.feeder = state;
    shared.commands[slot] = {first_key,
                             (int32_t)(rows % COMPACT_FIRST) | (compact ? COMPACT_FIRST : 0)};
    shared.full[slot].arrive_expecting(rows ? (int)sizeof shared.keys[0] : 0);
    if (rows)
#pragma unroll
      for (int panel = 0; panel < T::PANELS; panel++)
        fm_copy_box(shared.keys[slot][panel], keys, first_key, panel * T::WIDTH, shared.full[slot]);
  }
  __syncwarp();
}

template <class T>
FM_DEVICE command await_stage(typename T::shared_layout &shared, fm_ring<STAGES> ring) {
  shared.full[ring.slot].wait(ring.parity);
  const command stage = shared.commands[ring.slot];
  return {fm_uniform(stage.first_key), fm_uniform(stage.flags)};
}

/* By one warp. The others may touch the ring after the block's next barrier. */
template <class T>
FM_DEVICE void start_ring(const CUtensorMap &keys, const fm_indexer_problem &p,
                          const fm_indexer_pass &pass, typename T::shared_layout &shared,
                          bool again) {
  if (fm_elect()) {
    shared.feeder = {shared.feeder.walk, {}, pass.capacity / T::STAGE_KEYS, false};
    shared.feeder.walk.step = 0;
    for (int slot = 0; slot < STAGES; slot++) {
      if (again) {
        shared.full[slot].retire();
        shared.empty[slot].retire();
      }
      shared.full[slot].init(1 + FM_WAVE);
      shared.empty[slot].init(THREADS);
    }
    fm_fence_async_proxy();
  }
  __syncwarp();
#pragma unroll 1
  for (int ahead = 0; ahead < STAGES - 1; ahead++)
    feed<T>(shared, keys, p, pass.capacity);
}

} // namespace fm_indexer_sm90

#endif
