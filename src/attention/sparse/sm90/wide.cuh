/* The arithmetic for a tile of 64 heads, which are the rows of both products. */
#ifndef FM_ATTENTION_SPARSE_SM90_WIDE_CUH
#define FM_ATTENTION_SPARSE_SM90_WIDE_CUH

#include "attention/sparse/sm90/stages.cuh"

namespace {

/* The halves need 160 registers each, which leaves room for this many pieces of q. */
constexpr int REGISTER_PIECES = 31;

template <int DIM> struct wide_weigher {
  static constexpr int REGISTERS = 184;
  struct scratch {
    uint8_t q_rest[DIM / FM_TILE - REGISTER_PIECES][64 * PIECE_WIDTH];
  };
  using shared_type = shared_layout<scratch>;

  fm_mma_fragment q[REGISTER_PIECES];
  fm_online_softmax softmax[2];
  bool holding = false; /* the halves, back from the latest weights */

  FM_DEVICE bool stores_factors() { return true; }
  FM_DEVICE int first_head() { return warp_first_row(); }

  FM_DEVICE void release_halves() {
#pragma unroll
    for (int half = 0; half < 2; half++)
      fm_named_barrier_arrive(LOGITS_QUEUED + half, 2 * FM_WARPGROUP);
  }

  __device__ __forceinline__ wide_weigher(shared_type &shared, int slot) {
    const int first_row = fm_unhoisted(warp_first_row());
#pragma unroll
    for (int piece = DIM / FM_TILE - 1; piece >= 0; piece--) {
      const fm_mma_fragment loaded =
          fm_load_matrices<false>(shared.stages[slot][0] + piece_offset(first_row, piece));
      if (piece < REGISTER_PIECES)
        q[piece] = loaded;
      else
        fm_stmatrix(fm_shared_address(shared.scratch.q_rest[piece - REGISTER_PIECES]) +
                        first_piece_offset<PIECE_WIDTH>(first_row),
                    loaded);
    }
    fm_fence_async_proxy();
  }

  __device__ __forceinline__ void make_weights(shared_type &shared, int slot, float scale,
                                               float (&corrections)[2]) {
    const uint32_t stage = fm_shared_address(shared.stages[slot]);
    const fm_smem_desc<WIDTH> keys(stage);
    fm_fence_async_proxy();
    float dots[32];
    fm_wgmma_fence();
#pragma unroll
    for (int piece = 0; piece < DIM / FM_TILE; piece++) {
      const uint64_t key_piece = keys.at(piece / 4 * PANEL_BYTES + piece % 4 * PIECE_WIDTH);
      if (piece < REGISTER_PIECES) {
        fm_wgmma_rs<FM_BF16>(dots, q[piece], key_piece, piece > 0);
      } else {
        const uint32_t rest = fm_shared_address(shared.scratch.q_rest[piece - REGISTER_PIECES]);
        fm_wgmma_square<false, false>(dots, fm_smem_desc<PIECE_WIDTH>(rest).at(0), key_piece, true);
      }
    }
    fm_wgmma_commit();
    if (holding)
      release_halves();
    fm_wgmma_wait(dots);

    float largest[2];
    make_logits(dots, scale, *(const uint64_t *)shared.present[slot], largest);
#pragma unroll
    for (int r = 0; r < 2; r++)
      largest[r] = fm_row_largest(softmax[r].hide_if_minor(largest[r]));
    weigh(dots, largest, softmax, corrections);
    if (DIM > VALUE_DIM)
      fm_warpgroup{0}.sync(); /* every warp reads the panel that the weights replace */
#pragma unroll
    for (int piece = 0; piece < FM_STEP / FM_TILE; piece++)
      fm_stmatrix(stage + LAST_PANEL * PANEL_BYTES + piece_offset(warp_first_row(), piece),
                  fm_pack_piece(&dots[8 * piece]));
  }

  __device__ __forceinline__ void find_totals(shared_type &, float (&totals)[2]) const {
    totals[0] = softmax[0].row_total();
    totals[1] = softmax[1].row_total();
  }

  /* Held back until the next logits are under way, the halves' products fill the tensor cores
   * during the next softmax. But if the gather is behind, it must get its stage at once. */
  __device__ __forceinline__ void pace_halves(bool next_is_ready) {
    holding = next_is_ready;
    if (!holding)
      release_halves();
  }
};

/* Half of the output's columns. */
struct wide_sums {
  static constexpr int REGISTERS = 160;
  float out[128] = {};

  FM_DEVICE void await_turn(int half) {
    fm_named_barrier_sync(LOGITS_QUEUED + half, 2 * FM_WARPGROUP);
  }

  __device__ __forceinline__ void scale(const float *factors) {
    const float factor[2] = {factors[sum_row()], factors[sum_row() + 8]};
    if (fm_warp_any(factor[0] != 1.0f || factor[1] != 1.0f))
#pragma unroll
      for (int i = 0; i < 128; i++)
        out[i] *= factor[i / 2 % 2];
    fm_fence_operand(out);
  }

  __device__ __forceinline__ void start_adding(fm_smem_desc<WIDTH> weights,
                                               fm_smem_desc<WIDTH> values) {
    fm_wgmma_fence();
#pragma unroll
    for (int key = 0; key < FM_STEP; key += FM_TILE)
      fm_wgmma_n256_transposed(out, weights.at(2 * key), values.at(key * WIDTH));
    fm_wgmma_commit();
  }

  __device__ __forceinline__ void await_sum() { fm_wgmma_wait(out); }

  /* Through the rows of `panels` that this warp is about to refill, for whole-line stores. */
  __device__ __forceinline__ void store(fm_destination out_rows, int half, uint8_t *panels) const {
#pragma unroll
    for (int piece = 0; piece < 16; piece++)
      fm_stmatrix(fm_shared_address(panels) + piece_offset(warp_first_row(), piece),
                  fm_pack_piece(&out[8 * piece]));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int head = warp_first_row() + line_row(i);
      char *to = out_rows.first + head * out_rows.pitch + half * VALUE_DIM + fm_lane() % 8 * 16;
      if (head < out_rows.heads)
#pragma unroll
        for (int panel = 0; panel < HALF_PANELS; panel++)
          __stcs((uint4 *)&to[panel * WIDTH],
                 *(const uint4 *)&panels[panel * PANEL_BYTES + line_offset(i)]);
    }
    __syncwarp();
  }
};

} // namespace

#endif
