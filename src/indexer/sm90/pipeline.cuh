/* The pipeline that loads a CTA's keys by TMA, and their scales by cp.async. */
#ifndef FM_INDEXER_SM90_PIPELINE_CUH
#define FM_INDEXER_SM90_PIPELINE_CUH

#include "indexer/sm90/tiling.cuh"
#include "sm90/tma.cuh"

namespace fm_indexer_sm90 {

template <class T>
FM_DEVICE void load_scales(const fm_indexer_problem &p, float *to, int first_key) {
  const float *scales = (const float *)p.k_scale.data;
  const int64_t stride = p.k_scale.stride[0];
  if (stride == 1 && (uintptr_t)scales % 16 == 0 && first_key + T::STAGE_KEYS <= p.keys) {
#pragma unroll
    for (int first = 0; first < T::STAGE_KEYS; first += 4 * FM_WARP_SIZE)
      if (const int key = first + 4 * fm_lane(); key < T::STAGE_KEYS)
        fm_cp_async_16(fm_shared_address(&to[key]), &scales[first_key + key], true);
    return;
  }
#pragma unroll
  for (int first = 0; first < T::STAGE_KEYS; first += FM_WARP_SIZE)
    if (const int key = first + fm_lane(); first_key + key < p.keys)
      fm_cp_async_4(fm_shared_address(&to[key]), &scales[(first_key + key) * stride]);
}

/* The producer warp loads the next keys into the stage, which is empty. It also decides when to
 * compact, so that all warpgroups do so at the same stage, with no barrier between them, and none
 * stalls the pipeline alone. */
template <class T>
FM_DEVICE void produce(typename T::shared_layout &shared, const CUtensorMap &k_desc,
                       const fm_indexer_problem &p, int capacity, int stage_index) {
  const int row = fm_lane() % T::QUERIES;
  const fm_range range = shared.ranges[row];
  typename T::producer_state state = shared.producer;
  if (fm_warp_any(state.finished))
    return;
  const int first_key = fm_uniform(state.walk.next());
  const uint32_t rows =
      __ballot_sync(~0u, first_key >= 0 && fm_meets_range(range, first_key, T::STAGE_KEYS));
  state.finished = first_key < 0;
  if (p.k_scale.data && rows)
    load_scales<T>(p, shared.k_scales[stage_index], first_key);
  shared.full[stage_index].cp_async_arrive();

  bool compact = false;
  if (T::SELECTS && fm_warp_any(--state.unchecked_stages < 0)) {
    compact = fm_warp_any(atomicAdd(&shared.counts[row], 0) + T::IN_FLIGHT_KEYS > capacity);
    state.unchecked_stages = compact ? STAGES - 1 : 0;
  }
  __syncwarp();
  if (fm_elect_one()) {
    shared.producer = state;
    shared.stage_infos[stage_index] = {first_key, (int32_t)(rows % COMPACT_FIRST) |
                                                      (compact ? COMPACT_FIRST : 0)};
    shared.full[stage_index].arrive_expect_tx(rows ? (int)sizeof shared.keys[0] : 0);
    if (rows)
#pragma unroll
      for (int panel = 0; panel < T::PANELS; panel++)
        fm_tma_load(shared.keys[stage_index][panel], k_desc, first_key, panel * T::WIDTH,
                    shared.full[stage_index]);
  }
  __syncwarp();
}

/* Releases the current stage. The warpgroups take turns as the producer that refills the previous
 * stage, so that none falls behind; the arrival here hands the producer's state on to the next. */
template <class T>
FM_DEVICE void consumer_release(typename T::shared_layout &shared, const CUtensorMap &k_desc,
                                const fm_indexer_problem &p, int capacity,
                                fm_pipeline_state<STAGES> pipeline, int warp) {
  static_assert(STAGES == WARPGROUPS);
  if (warp == pipeline.stage * 5) { /* each on a different warp scheduler */
    const int before = (pipeline.stage + STAGES - 1) % STAGES;
    shared.empty[before].wait(pipeline.parity ^ (pipeline.stage == 0));
    produce<T>(shared, k_desc, p, capacity, before);
  }
  shared.empty[pipeline.stage].arrive();
}

template <class T>
FM_DEVICE stage_info consumer_wait(typename T::shared_layout &shared,
                                   fm_pipeline_state<STAGES> pipeline) {
  shared.full[pipeline.stage].wait(pipeline.parity);
  const stage_info stage = shared.stage_infos[pipeline.stage];
  return {fm_uniform(stage.first_key), fm_uniform(stage.flags)};
}

/* Called by one warp. The others may use the pipeline after the next __syncthreads. */
template <class T>
FM_DEVICE void start_pipeline(const CUtensorMap &k_desc, const fm_indexer_problem &p,
                              const fm_indexer_pass &pass, typename T::shared_layout &shared,
                              bool again) {
  if (fm_elect_one()) {
    shared.producer = {shared.producer.walk, pass.capacity / T::STAGE_KEYS, false};
    shared.producer.walk.step = 0;
    for (int stage_index = 0; stage_index < STAGES; stage_index++) {
      if (again) {
        shared.full[stage_index].invalidate();
        shared.empty[stage_index].invalidate();
      }
      shared.full[stage_index].init(1 + FM_WARP_SIZE);
      shared.empty[stage_index].init(THREADS);
    }
    fm_fence_async_proxy();
  }
  __syncwarp();
#pragma unroll 1
  for (int ahead = 0; ahead < STAGES - 1; ahead++)
    produce<T>(shared, k_desc, p, pass.capacity, ahead);
}

} // namespace fm_indexer_sm90

#endif
