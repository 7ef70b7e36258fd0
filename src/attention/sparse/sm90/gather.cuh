/* The producer's work, done by one warpgroup or by the two of P V. A warp gathers 16 rows of its
 * half of the columns by cp.async, and the second half the last panel too. FP8 codes land in the
 * warp's own rows of panels 0 and 2 of its half, and their scales in panel 1; a step later it
 * widens them to bf16 where they lie. */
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

/* Two ue8m0 scales, in the low bytes of a word's halves, as a pair of bf16. */
FM_DEVICE uint32_t widen_exponents(uint32_t exponents) {
  uint32_t pair; /* the max makes 0 into 2^-127, and the fma 255 into NaN */
  asm("{ .reg .b32 x; max.bf16x2 x, %1, %2; fma.rn.bf16x2 %0, x, %3, x; }"
      : "=r"(pair)
      : "r"(exponents << 7), "r"(0x00400040), "r"(0));
  return pair;
}

/* fm_widen_codes for a power of two, which may be applied in bf16, to two codes at once. */
FM_DEVICE fm_kv_packet widen_by_power(uint2 codes, uint32_t scale_twice) {
  fm_kv_packet wide = fm_widen_codes(codes.x, codes.y, 1);
#pragma unroll
  for (uint32_t &pair : wide.word)
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(scale_twice));
  return wide;
}

template <int DIM> FM_DEVICE void widen_in_place(uint8_t *panels, int half) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint2 scales = *(const uint2 *)&panels[scales_offset(line_row(i))];
    uint2 codes[HALF_PANELS];
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS; panel++)
      codes[panel] = *(const uint2 *)&panels[panel / 2 * 2 * PANEL_BYTES +
                                             code_offset(i, panel % 2 * 64 + fm_lane() % 8 * 8)];
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS; panel++) {
      fm_kv_packet &wide = *(fm_kv_packet *)&panels[panel * PANEL_BYTES + line_offset(i)];
      if constexpr (DIM == FM_V32_DIM) {
        wide = fm_widen_codes(codes[panel].x, codes[panel].y,
                              fm_float_of(panel < 2 ? scales.x : scales.y));
      } else if (panel < HALF_PANELS - 1 || half == 0) {
        const uint32_t two =
            widen_exponents(fm_byte_perm(scales.x, 0, panel < 2 ? 0x4140 : 0x4342));
        wide = widen_by_power(codes[panel], fm_byte_perm(two, 0, panel % 2 ? 0x3232 : 0x1010));
      }
    }
  }
}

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

template <int DIM>
FM_DEVICE void copy_fp8(const step_rows &rows, uint64_t policy, uint32_t panels, int half) {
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
                            from + first, rows.has_line(i) && is_code, policy);
    }
    if (half == 1)
      fm_cp_async_16_hinted(line_offset(i, panels) + TAIL_PANEL * PANEL_BYTES, from + TAIL_OFFSET,
                            rows.has_line(i), policy);
  }
}

/* What the lists name. */
enum row_source { BF16_ROWS, ANY_ROWS, UNION_ROWS };

/* Walks the CTA's steps ahead of the MMAs. Each piece starts with a step that brings q. */
template <int DIM, int HEADS, row_source SOURCE, int HALVES = 1> struct gatherer {
  static constexpr bool WIDENS = SOURCE == ANY_ROWS;

  int query, last_query;
  bool brings_q = true;
  int lengths[FM_SPARSE_LISTS] = {};
  int step = 0, end_step = 0;
  fm_pending_index index = {}; /* this lane's, loaded a step ahead */
  /* What `locate` has found for `refill`. */
  enum { NOTHING, Q, BF16, FP8 } located = NOTHING;
  step_rows rows = {};
  int masks_number = 0;
  uint32_t fp8_stages = 0, undelivered = 0; /* a bit for each stage */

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
      located = WIDENS && cache.codes ? FP8 : BF16;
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
      if (WIDENS && located == FP8)
        copy_fp8<DIM>(rows, policy, panels, half);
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
        fp8_stages |= (uint32_t)(located == FP8) << stage;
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
    if (fp8_stages >> stage & 1)
      widen_in_place<DIM>(shared.stages[stage][half * HALF_PANELS], half);
    fp8_stages &= ~(1u << stage);
    undelivered &= ~(1u << stage);
    shared.full[stage].arrive();
  }
};

} // namespace

#endif
