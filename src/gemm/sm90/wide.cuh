/* Tiles for many rows of FP8: 128 rows of a by 128, 192 or 256 of b. Each of two consumer
 * warpgroups has 64 rows, wgmma's M side, and promotes one chunk of columns while the other
 * multiplies. All other work, the epilogue included, overlaps the warpgroup's own wgmma. Bound by
 * the tensor cores and by power. */
#ifndef FM_GEMM_SM90_WIDE_CUH
#define FM_GEMM_SM90_WIDE_CUH

#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/scales.cuh"
#include "sm90/wgmma_widths.cuh"

namespace fm_gemm_on_sm90 {

/* A thread's accumulators in a piece of columns. */
constexpr int PIECE_VALUES = PIECE / 2;
/* A tile's first chunk of columns. Its second has the rest, if any. */
constexpr int CHUNK = 2 * PIECE;

template <int COLUMNS, fm_format A = FM_FORMAT_E4M3,
          class Scales = tile_scales<128, 1, piece_scales<COLUMNS, 1>>>
struct wide : tiling<A, FM_FORMAT_E4M3, 128, COLUMNS, 1, 2, CHUNK / PIECE * PIECE_BYTES, Scales> {
  using shared_layout = typename wide::tiling::shared_layout;
  using state = consumer_state<wide::STAGES>;
  using accumulators = float[COLUMNS / 2];
  static constexpr bool CAN_PAIR = true, CAN_SPLIT = false;
  static constexpr int REGISTERS = 232;
  static constexpr int SECOND = COLUMNS - CHUNK;
  static constexpr int LAST_CHUNK = SECOND ? CHUNK : 0;

  template <int FIRST>
  FM_DEVICE void store_chunk(const call &c, const accumulators &acc, shared_layout &shared,
                             const tile &t, int warp) {
    constexpr int BOXES = (FIRST ? SECOND : CHUNK) / PIECE;
    uint8_t *staging = shared.staging[warp];
    const uint32_t rows = fm_uniform(rows_of_warp(t, warp));
    const fm_tma_coord coord = {fm_uniform(t.slab), fm_uniform(t.first_row) + warp * WARP_ROWS,
                                2 * (fm_uniform(t.first_column) + FIRST)};
    const uint32_t lane_byte =
        fm_swizzle<FM_BOX_BYTES>(fm_lane() % 16 * FM_BOX_BYTES + fm_lane() / 16 * 16);
    fm_tma_store_wait();
    fm_warp_sync();
#pragma unroll
    for (int i = 0; i < 4 * BOXES; i++)
      fm_stmatrix(fm_shared_address(staging) + i / 4 * PIECE_BYTES + (lane_byte ^ i % 4 * 32),
                  fm_pack_fragment(&acc[FIRST / 2 + 8 * i]));
    fm_fence_async_proxy();
    fm_warp_sync();
    if (__builtin_expect(rows != 0xffff, 0)) {
      if (rows)
        copy_box_rows(c, staging, BOXES, coord, rows);
    } else if (fm_elect_one()) {
#pragma unroll
      for (int i = 0; i < BOXES; i++)
        fm_tma_store(c.desc_out, {coord.matrix, coord.row, coord.byte + i * FM_BOX_BYTES},
                     staging + i * PIECE_BYTES, fm_cache_policy(c.plan.streams_out));
      fm_tma_store_commit();
    }
  }

  /* Stores what is left of the tile before, if anything. */
  FM_DEVICE void store_pending(const call &c, const accumulators &acc, shared_layout &shared,
                               const state &at, int warp) {
    if (at.has_pending_store)
      store_chunk<LAST_CHUNK>(c, acc, shared, shared.tiles[(at.tiles - 1) % wide::QUEUE], warp);
  }

  /* A lane releases the stage to one CTA of the pair, by that one's barrier. */
  FM_DEVICE uint32_t empty_barrier(const shared_layout &shared, int stage) {
    return fm_map_to_cta(&shared.empty[stage], fm_lane() % 2);
  }

  FM_DEVICE void release(const call &c, uint32_t barrier) {
    if (fm_lane() < c.plan.pair)
      fm_arrive_at(barrier);
  }

  /* Made under the stage before. The tensor cores wait for all that lies between a promotion and
   * the next wgmma, and a load that ptxas puts between two of those costs 14%. */
  struct operands {
    fm_smem_desc<FM_BOX_BYTES> a, b;
    float of_rows[2], of_pieces[wide::PIECES];

    __device__ __forceinline__ operands(const shared_layout &shared, int stage, int warp)
        : a(fm_shared_address(shared.values), 0), b(a) {
      a.low += stage * (sizeof shared.values[0] / 16) + (warp >> 2) * (4 * PIECE_BYTES / 16);
      b.low += stage * (sizeof shared.values[0] / 16) + wide::ROWS * FM_BOX_BYTES / 16;
      asm volatile("" : "+r"(a.low), "+r"(b.low));
    }

    /* Once the stage is full. In aligned chunks, both pieces have one scale. */
    __device__ __forceinline__ void load_scales(const shared_layout &shared, int stage, int warp) {
#pragma unroll
      for (int r = 0; r < 2; r++)
        of_rows[r] = shared.scales[stage].a[0][warp * WARP_ROWS + fm_lane() / 4 + r * 8];
#pragma unroll
      for (int i = 0; i < wide::PIECES; i++)
        of_pieces[i] = shared.scales[stage].b.of_piece[0][COLUMNS % CHUNK ? i : i / 2 * 2];
    }
  };

  template <int VALUES>
  FM_DEVICE void issue_wgmma(float (&partial)[VALUES], const operands &from, int first,
                             bool accumulate = false) {
    fm_wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 32)
      fm_wgmma_e4m3<FP8_TYPE<A>>(partial, from.a.at(k), from.b.at(first * FM_BOX_BYTES + k),
                                 k > 0 || accumulate);
    fm_wgmma_commit();
  }

  template <bool OPENS, int VALUES>
  FM_DEVICE void promote(accumulators &acc, int first, const float (&partial)[VALUES],
                         const float (&scales)[wide::PIECES][2]) {
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      const int to = first / 2 + i;
      acc[to] = fmaf(partial[i], scales[to / PIECE_VALUES][i / 2 % 2], OPENS ? 0 : acc[to]);
    }
    fm_fence_operand(acc);
  }

  /* The stage that OPENS a tile stores the last chunk of the tile before. The one that `closes` it
   * stores its first chunk, a stage earlier, so that both fit through the same staging. */
  template <bool OPENS>
  FM_DEVICE void multiply_stage(const call &c, accumulators &acc, shared_layout &shared, state &at,
                                operands &next, const tile &t, int warp, bool closes) {
    /* There are registers to have both chunks in flight only if the second is small. */
    constexpr bool TOGETHER = SECOND == PIECE;
    const int stage = at.pipeline.stage;
    float first[CHUNK / 2];
    [[maybe_unused]] float second[PIECE_VALUES];
    const operands own = next;
    uint32_t empty = 0;
    const auto await_next = [&] {
      at.pipeline.advance();
      next = {shared, at.pipeline.stage, warp};
      empty = empty_barrier(shared, stage);
      shared.full[at.pipeline.stage].wait(at.pipeline.parity);
      next.load_scales(shared, at.pipeline.stage, warp);
    };
    issue_wgmma(first, own, 0);
    if constexpr (TOGETHER)
      issue_wgmma(second, own, CHUNK);
    float scales[wide::PIECES][2];
#pragma unroll
    for (int i = 0; i < 2 * wide::PIECES; i++)
      scales[i / 2][i % 2] = own.of_rows[i % 2] * own.of_pieces[i / 2];
    if constexpr (SECOND == 0 || TOGETHER) {
      if (OPENS)
        store_pending(c, acc, shared, at, warp);
      await_next();
    }
    if constexpr (TOGETHER)
      fm_wgmma_wait_for_older(first);
    else
      fm_wgmma_wait(first);
    if constexpr (SECOND == 0)
      release(c, empty);
    promote<OPENS>(acc, 0, first, scales);
    const auto end_with = [&](auto &partial) {
      fm_wgmma_wait(partial);
      release(c, empty);
      promote<OPENS>(acc, CHUNK, partial, scales);
    };
    if constexpr (TOGETHER) {
      if (__builtin_expect(closes, 0))
        store_chunk<0>(c, acc, shared, t, warp);
      end_with(second);
    } else if constexpr (SECOND > 0) {
      /* Always false, but opaque to ptxas, which therefore keeps to the same registers. */
      issue_wgmma(first, own, CHUNK, c.plan.band < 0);
      if (OPENS)
        store_pending(c, acc, shared, at, warp);
      if (__builtin_expect(closes, 0))
        store_chunk<0>(c, acc, shared, t, warp);
      await_next();
      end_with(first);
    }
  }

  /* Passes over the tile if this warpgroup has none of its rows. */
  FM_DEVICE bool skips(const call &c, const accumulators &acc, shared_layout &shared, state &at,
                       const tile &t, int warp) {
    if (fm_uniform(t.row_mask[warp / 4 * 2] | t.row_mask[warp / 4 * 2 + 1]))
      return false;
    store_pending(c, acc, shared, at, warp);
    at.has_pending_store = false;
#pragma unroll 1
    for (int step = 0; step < c.plan.steps; step++) {
      release(c, empty_barrier(shared, at.pipeline.stage));
      at.await_next(shared);
    }
    return true;
  }

  FM_DEVICE void mainloop(const call &c, accumulators &acc, shared_layout &shared, state &at,
                          const tile &t, int warp) {
    const bool use_tma_store = c.plan.use_tma_store;
    if (skips(c, acc, shared, at, t, warp))
      return;
    operands next = {shared, at.pipeline.stage, warp};
    next.load_scales(shared, at.pipeline.stage, warp);
    multiply_stage<true>(c, acc, shared, at, next, t, warp, use_tma_store && c.plan.steps == 1);
#pragma unroll 1
    for (int left = c.plan.steps - 1; left > 0; left--)
      multiply_stage<false>(c, acc, shared, at, next, t, warp, use_tma_store && left == 1);
    at.has_pending_store = use_tma_store;
  }

  /* Without TMA stores. Transposes each piece in shared memory, so that a lane has whole columns.
   * Storing pairs would tie `acc` to registers whose banks conflict. */
  FM_DEVICE void epilogue(const call &c, const accumulators &acc, shared_layout &shared,
                          const tile &t, int warp) {
    const uint32_t rows = fm_uniform(rows_of_warp(t, warp));
    const auto staged = [&](int row, int column)->volatile float & {
      return ((float *)shared.staging[warp])[row * PIECE + (column ^ row % 4 * 8)];
    };
#pragma unroll 1
    for (int first = 0; rows && first < COLUMNS; first += FM_WARP_SIZE) {
      const int lane = fm_lane();
      fm_warp_sync();
#pragma unroll
      for (int piece = 0; piece < wide::PIECES; piece++)
        if (first == piece * PIECE)
#pragma unroll
          for (int i = 0; i < PIECE_VALUES; i++)
            staged(lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2) =
                acc[piece * PIECE_VALUES + i];
      fm_warp_sync();
      float column[WARP_ROWS];
#pragma unroll
      for (int row = 0; row < WARP_ROWS; row++)
        column[row] = staged(row, first % PIECE + lane);
      store_column(c, t.group, t.first_row + warp * WARP_ROWS, rows, t.first_column + first + lane,
                   column);
    }
  }
};

using widest = wide<2 * CHUNK>;

} // namespace fm_gemm_on_sm90

#endif
