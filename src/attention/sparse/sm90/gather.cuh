/* The producer's work, done by one warpgroup or by the two of P V. A warp gathers 16 rows of its
 * half of the columns by cp.async, and the second half the last panel too. Codes land in the warp's
 * own rows, and a step later it widens them to bf16 where they lie. */
#ifndef FM_ATTENTION_SPARSE_SM90_GATHER_CUH
#define FM_ATTENTION_SPARSE_SM90_GATHER_CUH

#include "attention/sparse/sm90/widen.cuh"
#include "sm90/cp_async.cuh"

namespace {

/* The rows of a step: lanes l and l + 16 know where the warp's row l is. */
struct step_rows {
  fm_kv_row own;
  uint32_t present;

  __device__ __forceinline__ const uint8_t *line(int i) const {
    return (const uint8_t *)fm_shuffle((uintptr_t)own.data, line_row(i)) + fm_lane() % 8 * 16;
  }
  __device__ __forceinline__ bool has_line(int i) const { return present >> line_row(i) & 1; }
};

template <int DIM, int HALVES>
FM_DEVICE void copy_bf16(const step_rows &rows, uint64_t policy, uint32_t panels, int half) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint8_t *from = rows.line(i) + half * VALUE_DIM;
#pragma unroll
    for (int panel = 0; panel <= HALVES * HALF_PANELS; panel++)
      if (panel < HALVES * HALF_PANELS || (DIM > VALUE_DIM && half + HALVES == 2))
        fm_cp_async_16_hinted(line_offset(i, panels) + panel * PANEL_BYTES, from + panel * WIDTH,
                              rows.has_line(i), policy);
  }
}

template <int DIM, bool HAS_TAIL>
FM_DEVICE void copy_fp8(const step_rows &rows, uint64_t policy, uint32_t panels, int half) {
  constexpr bool IS_V4 = HAS_TAIL && DIM == VALUE_DIM;
  constexpr int HALF_CODES = VALUE_DIM / 2;
  constexpr int SCALE_BYTES = IS_V4 ? 4 : 8; /* of a half */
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
      const bool is_code = !IS_V4 || first + fm_lane() % 8 * 16 < TAIL_OFFSET;
      fm_cp_async_16_hinted(code_offset(i, fm_lane() % 8 * 16, panels) + 2 * run * PANEL_BYTES,
                            from + first, rows.has_line(i) && is_code, policy);
    }
    if (HAS_TAIL && half == 1)
      fm_cp_async_16_hinted(line_offset(i, panels) + TAIL_PANEL * PANEL_BYTES, from + TAIL_OFFSET,
                            rows.has_line(i), policy);
  }
}

FM_DEVICE void copy_fp4(const step_rows &rows, uint64_t policy, uint32_t panels, int half) {
  if (fm_lane() < FM_TILE)
    fm_cp_async_16(panels + scales_offset<16>(fm_lane()), rows.own.scales + half * 16,
                   rows.present >> fm_lane() & 1);
#pragma unroll
  for (int i = 0; i < 4; i++)
    fm_cp_async_16_hinted(fp4_offset(i, fm_lane() % 8 * 16, panels), rows.line(i) + half * WIDTH,
                          rows.has_line(i), policy);
}

/* What the lists name. Beside bf16, ANY_ROWS may be V3.2's or V4's, and CODE_ROWS in any format
 * that has scales and no tail. */
enum row_source { BF16_ROWS, ANY_ROWS, CODE_ROWS, UNION_ROWS };

/* Walks the CTA's steps ahead of the MMAs. Each piece starts with a step that brings q. */
template <int DIM, int HEADS, row_source SOURCE, int HALVES = 1> struct gatherer {
  static constexpr bool WIDENS = SOURCE == ANY_ROWS || SOURCE == CODE_ROWS;

  int query, last_query;
  bool brings_q = true;
  int lengths[FM_SPARSE_LISTS] = {};
  int step = 0, end_step = 0;
  fm_pending_index index = {}; /* this lane's, loaded a step ahead */
  /* What `locate` has found for `refill`. */
  enum { NOTHING, Q, BF16, CODES } located = NOTHING;
  uint32_t scale_type = 0; /* of codes */
  step_rows rows = {};
  int masks_number = 0;
  uint32_t scale_types = 0, undelivered = 0; /* two bits, and one, for each stage */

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
      query = query_after(work, query);
    else
      index =
          fm_sparse_entry(&work.p.lists[next.list], query, next.entry + lane_row(), next.length);
  }

  /* Finds the next step's rows. It is a long chain of short instructions, so call it while there is
   * something else to wait for. */
  __device__ __forceinline__ void locate(const job &work, const fm_cta_range &range) {
    const fm_sparse_problem &p = work.p;
    located = NOTHING;
    if (query > last_query)
      return;
    if (brings_q) {
      const int head = (int)blockIdx.y * HEADS + lane_row();
      rows.own.data = (uint8_t *)fm_at(&p.q, query, head);
      rows.present = fm_ballot(lane_row() < HEADS && head < fm_query_heads(p, work.split, query));
      located = Q;
    } else {
      const fm_kv_cache &cache = p.lists[fm_step_start(lengths, step).list].cache;
      const int32_t own_slot = fm_settle_index(index);
      rows.own = fm_kv_locate(&cache, own_slot);
      rows.present = fm_ballot(fm_kv_has_slot(&cache, own_slot));
      located = WIDENS && cache.codes ? CODES : BF16;
      scale_type = SOURCE == CODE_ROWS ? cache.encoding.scale_type : 1;
      masks_number = query * work.masks.steps + step;
    }
    advance(work, range);
  }

  /* Issues the copies of those rows into a free stage. */
  template <class Shared>
  __device__ __forceinline__ void refill(const job &work, Shared &shared, int half, int stage) {
    if (located != NOTHING) {
      const uint64_t policy = located != Q && work.rereads_rows ? fm_evict_last_policy()
                                                                : fm_cache_policy(located == Q);
      const uint32_t panels = fm_shared_address(shared.stages[stage][half * HALF_PANELS]);
      if (SOURCE == CODE_ROWS && located == CODES && scale_type == FM_KV_E4M3_SCALES)
        copy_fp4(rows, policy, panels, half);
      else if (WIDENS && located == CODES)
        copy_fp8<DIM, SOURCE == ANY_ROWS>(rows, policy, panels, half);
      else if (HALVES == 1 || located != Q || fm_uniform(warp_first_row()) < HEADS)
        copy_bf16<DIM, HALVES>(rows, policy, panels, half);

      if constexpr (SOURCE == UNION_ROWS) {
        if (threadIdx.x - FM_WARPGROUP < FM_MAX_GROUP / 2)
          fm_cp_async_16(fm_shared_address(&shared.scratch.masks[stage].of[2 * fm_lane()]),
                         &work.masks.data[masks_number].of[2 * fm_lane()], located != Q);
      } else if (half == 0 && fm_lane() == 0) {
        shared.present[stage][own_warp()] = (uint16_t)rows.present;
      }
      if (WIDENS) {
        scale_types |= (located == CODES ? scale_type : 0) << 2 * stage;
        undelivered |= 1u << stage;
      } else {
        shared.full[stage].cp_async_arrive();
      }
    }
    if (WIDENS)
      fm_cp_async_commit();
  }

  /* Hands over the stage that was refilled before the latest. */
  template <class Shared>
  __device__ __forceinline__ void deliver(Shared &shared, int half, int stage) {
    if (!WIDENS || !(undelivered >> stage & 1))
      return;
    fm_cp_async_wait<1>();
    __syncwarp();
    uint8_t *panels = shared.stages[stage][half * HALF_PANELS];
    const uint32_t type = scale_types >> 2 * stage & 3;
    if constexpr (SOURCE == ANY_ROWS) {
      if (type)
        widen_fp8<DIM == FM_V32_DIM ? BY_F32 : BY_64>(panels, half);
    } else if (type == FM_KV_UE8M0_SCALES) {
      widen_fp8<BY_32>(panels, half);
    } else if (type == FM_KV_E4M3_SCALES) {
      widen_fp4(panels);
    } else if (type) {
      widen_fp8<BY_F32>(panels, half);
    }
    scale_types &= ~(3u << 2 * stage);
    undelivered &= ~(1u << stage);
    shared.full[stage].arrive();
  }
};

} // namespace

#endif
