/* The producer warps. Each plans for itself and fills one stage by TMA, in boxes that no page
 * boundary cuts, so that their look-ups overlap and the pipeline runs on from segment to segment.
 */
#ifndef FM_INDEXER_SM90_PRODUCER_CUH
#define FM_INDEXER_SM90_PRODUCER_CUH

#include "indexer/sm90/plan.cuh"
#include "indexer/sm90/prefetch.cuh"

namespace fm_indexer_sm90 {

template <class T>
FM_DEVICE void load_flat_scales(const arguments &args, float *to, int first_key) {
  const float *scales = (const float *)args.k_scale.data;
  const int64_t stride = args.k_scale.stride[0];
  if (stride == 1 && (uintptr_t)(scales + (T::KEEPS_MAXIMA ? first_key : 0)) % 16 == 0 &&
      first_key + T::STAGE_KEYS <= args.keys) {
#pragma unroll
    for (int first = 0; first < T::STAGE_KEYS; first += 4 * FM_WARP_SIZE)
      if (const int key = first + 4 * fm_lane(); key < T::STAGE_KEYS)
        fm_cp_async_16(fm_shared_address(&to[key]), &scales[first_key + key], true);
    return;
  }
#pragma unroll 1
  for (int first = 0; first < T::STAGE_KEYS; first += FM_WARP_SIZE)
    if (const int key = first + fm_lane(); first_key + key < args.keys)
      fm_cp_async_4(fm_shared_address(&to[key]), &scales[(first_key + key) * stride]);
}

/* For lists, a segment's stages come this far apart, round and round. So the first sample the whole
 * of it, and no trend in the scores keeps the thresholds low. */
FM_DEVICE uint32_t scattering_stride(uint32_t steps) {
#pragma unroll 1
  for (uint32_t stride = __umulhi(steps, 0x61c88647) + 1;; stride++) { /* the golden section */
    uint2 pair = {steps, stride};
#pragma unroll 1
    while (pair.y)
      pair = {pair.y, pair.x % pair.y};
    if (pair.x == 1)
      return stride;
  }
}

/* Waits until the stage is empty and fills it, a box for each lane. The producers also decide when
 * to compact, so that all the consumers do so at the same stage. */
template <class T>
FM_DEVICE void fill_stage(const arguments &args, int stage, uint32_t parity, stretch keys,
                          bool uses_lists) {
  auto &shared = T::shared();
  const fm_table_reader &table = args.job.table;
  const int place = fm_lane() << args.box_bits;
  const int count = min(keys.end_key - keys.first_key, T::STAGE_KEYS);
  int32_t flags = 0;
  bool loads = place < count;
  fm_tma_coord box = {0, keys.first_key + place, 0};
  if (T::READS_PAGES) {
    const fm_pending_index page =
        table.request(keys.sequence, box.row, loads && table.has_sequence(keys.sequence));
    box = {page.low, table.page_size.remainder(box.row), 0};
    flags = (int32_t)fm_ballot(loads && !table.exists(page));
    loads = table.exists(page);
  }
  const int bytes = fm_warp_count(loads) * T::ROW_BYTES << args.box_bits;
  const uint64_t policy = fm_cache_policy(args.reads_keys_once);
  const uint8_t *scales = fm_cached_scale(&args.job.cache, box.matrix, box.row);

  shared.empty[stage].wait_long(parity ^ 1);
  if (loads)
#pragma unroll
    for (int panel = 0; panel < T::PANELS; panel++)
      fm_tma_load(&shared.keys[stage][panel][place * T::WIDTH], args.k_desc,
                  {box.matrix, box.row, panel * T::WIDTH}, shared.full[stage], policy);
  float *scales_to = &shared.k_scales[stage * T::STAGE_KEYS];
  if (T::READS_PAGES) {
#pragma unroll
    for (int own = 4 * fm_lane(), i = 0; i < 2; i++, own += 4 * FM_WARP_SIZE)
      if (const auto *from =
              (const float *)fm_shuffle(loads ? (uint64_t)scales : 0, own >> args.box_bits))
        fm_cp_async_16(fm_shared_address(&scales_to[own]),
                       from + (own & ((1 << args.box_bits) - 1)), true);
  } else if (args.k_scale.data) {
    load_flat_scales<T>(args, scales_to, keys.first_key);
  }
  shared.full[stage].cp_async_arrive();
  if (uses_lists && fm_warp_any(atomicAdd(&shared.counts[fm_lane() % T::QUERIES], 0) >
                                args.job.capacity - T::IN_FLIGHT_KEYS))
    flags |= COMPACT_AFTER;
  if (fm_elect_one()) {
    shared.stage_infos[stage] = {keys.first_key, flags};
    shared.full[stage].arrive_expect_tx(bytes);
  }
  __syncwarp();
}

template <class T> FM_DEVICE void produce(const arguments &args) {
  auto &shared = T::shared();
  const int stage = fm_uniform(fm_warp_index() % STAGES);
  const bool describes = stage == STAGES - 1; /* its first keys are the last to be needed */
  /* Code that is not in the caches takes as long to arrive as data, and far longer once the keys
   * are streaming. So one warp first runs through fill_stage, with no keys. */
  bool rehearses = stage == STAGES - 2;
  planner<T> plan;
  int step = stage; /* its next in the segment */
  uint32_t parity = 0;
  sync_roles();
#pragma unroll 1
  for (fm_pipeline_state<2> slot;;) {
    stretch own = {args.keys, args.keys, 0};
    int steps = STAGES;
    if (!rehearses) {
      int query = -1;
      if (describes)
        shared.scored[slot.stage].wait_long(slot.parity ^ 1);
      const bool is_found = plan.next(args, own, [&](const planned_stretch<T> &found) {
        if (describes)
          query = describe<T>(args, plan, found, shared.segments[slot.stage]);
      });
      if (describes) {
        if (!is_found && fm_lane() == 0)
          shared.segments[slot.stage].queries = 0;
        shared.planned[slot.stage].arrive();
        if (__builtin_expect(slot.stage || slot.parity, false) && query >= 0)
          fm_prefetch_query(args, T::ROW_BYTES, query);
      }
      if (!is_found)
        break;
      slot.advance();
      steps = (int)((uint32_t)(own.end_key - own.first_key + T::STAGE_KEYS - 1) / T::STAGE_KEYS);
    }

    const bool uses_lists = __builtin_expect(plan.uses_lists, false);
    do {
      uint32_t stride = 1;
      int at = step;
      if (uses_lists) {
        stride = scattering_stride(steps);
        at *= (int)stride;
        meet_at(shared.between_passes); /* the sample has the stages until then */
      }
#pragma unroll 1
      for (; step < steps; step += STAGES, at += (int)(STAGES * stride), parity ^= !rehearses) {
#pragma unroll 1
        while (at >= steps)
          at -= steps;
        fill_stage<T>(args, rehearses ? STAGES : stage, parity,
                      {own.first_key + at * T::STAGE_KEYS, own.end_key, own.sequence}, uses_lists);
      }
      step -= steps;
    } while (uses_lists && T::needs_another_pass());
    rehearses = false;
  }
  fm_cp_async_wait_all();
  if (describes && blockIdx.x == 0 && fm_lane() == 0 && args.job.directory.is_used)
    *args.job.directory.is_used = plan.uses_lists;
}

} // namespace fm_indexer_sm90

#endif
