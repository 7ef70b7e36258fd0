/* The producer's work, done by the two P V warpgroups. A warp gathers 16 rows of its half of the
 * columns by cp.async, and the second half the last panel too. FP8 codes land in the warp's own
 * rows of panels 0 and 2 of its half, and their scales in panel 1; a step later it widens them to
 * bf16 where they lie. */
#ifndef FM_ATTENTION_SPARSE_SM90_GATHER_CUH
#define FM_ATTENTION_SPARSE_SM90_GATHER_CUH

#include "attention/sparse/sm90/stages.cuh"
#include "kv_cache/cache.cuh"
#include "sm90/cp_async.cuh"

namespace {

/* Odd rows swap their two runs of 64 codes, so that a half-warp reads all the banks. */
FM_DEVICE uint32_t code_offset(int i, int byte, uint32_t panel = 0) {
  const uint32_t at = panel + (warp_first_row() + line_row(0)) * WIDTH + byte;
  return (at ^ (at >> 1 & 64)) + 4 * i * WIDTH;
}
FM_DEVICE uint32_t scales_offset(int row) {
  return PANEL_BYTES + (warp_first_row() + row) * WIDTH + row * 8;
}

template <int DIM, int FIRST_LINE, int END_LINE, int UNROLL = 4>
FM_DEVICE void widen_in_place(uint8_t *panels, int half) {
#pragma unroll(UNROLL)
  for (int i = FIRST_LINE; i < END_LINE; i++) {
    const uint2 scales = *(const uint2 *)&panels[scales_offset(line_row(i))];
    uint2 codes[HALF_PANELS];
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS; panel++)
      codes[panel] = *(const uint2 *)&panels[panel / 2 * 2 * PANEL_BYTES +
                                             code_offset(i, panel % 2 * 64 + fm_lane() % 8 * 8)];
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS; panel++) {
      const float scale = DIM == FM_V32_DIM ? fm_float_of(panel < 2 ? scales.x : scales.y)
                                            : fm_ue8m0_to_float((uint8_t)(scales.x >> 8 * panel));
      if (DIM == FM_V32_DIM || panel < HALF_PANELS - 1 || half == 0)
        *(fm_kv_packet *)&panels[panel * PANEL_BYTES + line_offset(i)] =
            fm_widen_codes(codes[panel].x, codes[panel].y, scale);
    }
  }
}

/* The rows of a step: lanes l and l + 16 know where the warp's row l is. */
struct step_rows {
  fm_kv_row own;
  uint32_t present;
  uint64_t policy;

  __device__ __forceinline__ const uint8_t *line(int i) const {
    return (const uint8_t *)fm_shuffle((uintptr_t)own.data, line_row(i)) + fm_lane() % 8 * 16;
  }
  __device__ __forceinline__ bool has_line(int i) const { return present >> line_row(i) & 1; }
};

template <int DIM> FM_DEVICE void copy_bf16(const step_rows &rows, uint32_t panels, int half) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint8_t *from = rows.line(i) + half * VALUE_DIM;
#pragma unroll
    for (int panel = 0; panel <= HALF_PANELS; panel++)
      if (panel < HALF_PANELS || (DIM > VALUE_DIM && half == 1))
        fm_cp_async_16_hinted(line_offset(i, panels) + panel * PANEL_BYTES, from + panel * WIDTH,
                              rows.has_line(i), rows.policy);
  }
}

template <int DIM> FM_DEVICE void copy_fp8(const step_rows &rows, uint32_t panels, int half) {
  constexpr int HALF_CODES = VALUE_DIM / 2;
  constexpr int SCALE_BYTES = DIM == FM_V32_DIM ? 8 : 4; /* of a half */
  constexpr int TAIL_OFFSET = DIM == FM_V32_DIM ? FM_V32_TAIL_OFFSET : DIM - FM_KV_TAIL;
  constexpr int TAIL_PANEL = (DIM - FM_KV_TAIL) * 2 / WIDTH - HALF_PANELS;
  if (fm_lane() < FM_TILE)
    fm_cp_async_small<SCALE_BYTES>(panels + scales_offset(fm_lane()),
                                   rows.own.scales + half * SCALE_BYTES,
                                   rows.present >> fm_lane() & 1);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint8_t *from = rows.line(i);
#pragma unroll
    for (int run = 0; run < 2; run++) {
      const int first = half * HALF_CODES + run * WIDTH;
      const bool is_code = DIM == FM_V32_DIM || first + fm_lane() % 8 * 16 < TAIL_OFFSET;
      fm_cp_async_16_hinted(code_offset(i, fm_lane() % 8 * 16, panels) + 2 * run * PANEL_BYTES,
                            from + first, rows.has_line(i) && is_code, rows.policy);
    }
    if (half == 1)
      fm_cp_async_16_hinted(line_offset(i, panels) + TAIL_PANEL * PANEL_BYTES, from + TAIL_OFFSET,
                            rows.has_line(i), rows.policy);
  }
}

/* Walks the CTA's steps ahead of the MMAs. Each piece starts with a step that brings q. */
template <int DIM, int HEADS, bool WIDENS> struct gatherer {
  /* Of the warp's four lines of rows, it widens these before it starts a product, and the rest
   * while that runs. */
  static constexpr int EARLY_LINES = HEADS == 64 ? 3 : 4;

  int query, last_query;
  bool brings_q = true;
  int lengths[FM_SPARSE_LISTS] = {};
  int step = 0, end_step = 0;
  fm_pending_index index = {}; /* this lane's, loaded a step ahead */
  uint32_t fp8_stages = 0;     /* a bit for each stage that awaits widening */

  FM_DEVICE int lane_row() { return warp_first_row() + fm_lane() % FM_TILE; }

  __device__ __forceinline__ void advance(const job &work, const fm_cta_range &range) {
    if (brings_q) {
      const fm_piece piece = piece_of(work, range, query);
      lengths[0] = piece.lengths[0];
      lengths[1] = piece.lengths[1];
      step = piece.step;
      end_step = piece.end_step;
    } else {
      step++;
    }
    brings_q = step == end_step;
    const fm_step_start next(lengths, step);
    if (brings_q)
      query = fm_next_query(work.split, query);
    else
      index =
          fm_sparse_entry(&work.p.lists[next.list], query, next.entry + lane_row(), next.length);
  }

  template <class Shared>
  __device__ __forceinline__ void request(const job &work, Shared &shared, int half, int stage) {
    const fm_sparse_problem &p = work.p;
    const fm_kv_cache &cache = p.lists[fm_step_start(lengths, step).list].cache;
    const bool fp8 = WIDENS && !brings_q && cache.format != FM_KV_BF16;
    step_rows rows = {};
    if (brings_q) {
      const int head = (int)blockIdx.y * HEADS + lane_row();
      rows.own.data = (uint8_t *)fm_at(&p.q, query, head);
      rows.present = fm_ballot(lane_row() < HEADS && head < p.heads);
    } else {
      const int32_t own_slot = fm_settle_index(index);
      rows.own = fm_kv_locate(&cache, own_slot);
      rows.present = fm_ballot(fm_kv_has_slot(&cache, own_slot));
    }
    rows.policy =
        !brings_q && work.rereads_rows ? fm_evict_last_policy() : fm_cache_policy(brings_q);
    advance(work, shared.range); /* first, because the next index is long in coming */

    if (half == 0 && fm_lane() == 0)
      shared.present[stage][own_warp()] = (uint16_t)rows.present;
    const uint32_t panels = fm_shared_address(shared.stages[stage][half * HALF_PANELS]);
    if (fp8)
      copy_fp8<DIM>(rows, panels, half);
    else
      copy_bf16<DIM>(rows, panels, half);
    if (WIDENS)
      fp8_stages |= (uint32_t)fp8 << stage;
    else
      shared.full[stage].cp_async_arrive();
  }

  /* Issues the copies of the next step's rows into a free stage. */
  template <class Shared>
  __device__ __forceinline__ void refill(const job &work, Shared &shared, int half, int stage) {
    if (query <= last_query)
      request(work, shared, half, stage);
    if (WIDENS)
      fm_cp_async_commit();
  }

  /* The prologue: fills the pipeline, and leaves stage 1 for finish_delivery. Runs once, so its
   * code is short. */
  template <class Shared>
  __device__ __forceinline__ void start(const job &work, Shared &shared, int half) {
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++) {
      refill(work, shared, half, stage);
      if (WIDENS && stage > 0)
        fm_cp_async_wait<1>();
      if (WIDENS && stage == 1)
        shared.full[0].arrive();
    }
    if (!WIDENS || !(fp8_stages & 2))
      return;
    __syncwarp();
    widen_in_place<DIM, 0, 4, 1>(shared.stages[1][half * HALF_PANELS], half);
    fp8_stages ^= 2;
  }

  /* With finish_delivery, hands over the stage that was refilled before the latest. */
  template <class Shared>
  __device__ __forceinline__ void start_delivery(Shared &shared, int half, int stage) const {
    if (!WIDENS)
      return;
    fm_cp_async_wait<1>();
    __syncwarp();
    if (fp8_stages >> stage & 1)
      widen_in_place<DIM, 0, EARLY_LINES>(shared.stages[stage][half * HALF_PANELS], half);
  }

  template <class Shared>
  __device__ __forceinline__ void finish_delivery(Shared &shared, int half, int stage) {
    if (!WIDENS)
      return;
    if (fp8_stages >> stage & 1)
      widen_in_place<DIM, EARLY_LINES, 4>(shared.stages[stage][half * HALF_PANELS], half);
    fp8_stages &= ~(1u << stage);
    shared.full[stage].arrive();
  }
};

} // namespace

#endif
