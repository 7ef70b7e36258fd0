/* The wgmmas for a tile of 64 heads, which are the M of both Q K^T and P V. */
#ifndef FM_ATTENTION_SPARSE_SM90_WIDE_CUH
#define FM_ATTENTION_SPARSE_SM90_WIDE_CUH

#include "attention/sparse/sm90/stages.cuh"

namespace {

/* The P V warpgroups need 160 registers each, which leaves room for this many fragments of Q. */
constexpr int REGISTER_FRAGMENTS = 31;

template <int DIM> struct wide_qk_group {
  static constexpr int REGISTERS = 184;
  struct scratch {
    uint8_t q_rest[DIM / FM_TILE - REGISTER_FRAGMENTS][64 * FRAGMENT_WIDTH];
  };
  using shared_type = shared_layout<scratch>;

  fm_mma_fragment q[REGISTER_FRAGMENTS];
  fm_online_softmax<> softmax[2];
  bool holding = false; /* the P V warpgroups, back from the latest P */

  FM_DEVICE bool stores_factors() { return true; }
  FM_DEVICE int first_head() { return warp_first_row(); }

  FM_DEVICE void release_halves() {
#pragma unroll
    for (int half = 0; half < 2; half++)
      fm_named_barrier_arrive(QK_ISSUED + half, 2 * FM_WARPGROUP);
  }

  __device__ __forceinline__ wide_qk_group(shared_type &shared, int stage) {
    const int first_row = fm_unhoisted(warp_first_row());
#pragma unroll
    for (int fragment = DIM / FM_TILE - 1; fragment >= 0; fragment--) {
      const fm_mma_fragment loaded =
          fm_load_matrices<false>(shared.stages[stage][0] + fragment_offset(first_row, fragment));
      if (fragment < REGISTER_FRAGMENTS)
        q[fragment] = loaded;
      else
        fm_stmatrix(fm_shared_address(shared.scratch.q_rest[fragment - REGISTER_FRAGMENTS]) +
                        first_fragment_offset<FRAGMENT_WIDTH>(first_row),
                    loaded);
    }
    fm_fence_async_proxy();
  }

  __device__ __forceinline__ void compute_probs(shared_type &shared, int stage, float scale,
                                                float (&corrections)[2]) {
    const uint32_t stage_address = fm_shared_address(shared.stages[stage]);
    const fm_smem_desc<WIDTH> keys(stage_address);
    fm_fence_async_proxy();
    float scores[32];
    fm_wgmma_fence();
#pragma unroll
    for (int fragment = 0; fragment < DIM / FM_TILE; fragment++) {
      const uint64_t key_fragment =
          keys.at(fragment / 4 * PANEL_BYTES + fragment % 4 * FRAGMENT_WIDTH);
      if (fragment < REGISTER_FRAGMENTS) {
        fm_wgmma_rs<FM_BF16>(scores, q[fragment], key_fragment, fragment > 0);
      } else {
        const uint32_t rest =
            fm_shared_address(shared.scratch.q_rest[fragment - REGISTER_FRAGMENTS]);
        fm_wgmma_n64<false, false>(scores, fm_smem_desc<FRAGMENT_WIDTH>(rest).at(0), key_fragment,
                                   true);
      }
    }
    fm_wgmma_commit();
    if (holding)
      release_halves();
    fm_wgmma_wait(scores);

    float tile_max[2];
    make_logits(scores, scale, *(const uint64_t *)shared.present[stage], tile_max);
#pragma unroll
    for (int r = 0; r < 2; r++)
      tile_max[r] = fm_row_max(softmax[r].hide_if_minor(tile_max[r]));
    softmax_step(scores, tile_max, softmax, corrections);
    if (DIM > VALUE_DIM)
      fm_warpgroup{0}.sync(); /* every warp reads the panel that P replaces */
#pragma unroll
    for (int fragment = 0; fragment < FM_STEP / FM_TILE; fragment++)
      fm_stmatrix(stage_address + LAST_PANEL * PANEL_BYTES +
                      fragment_offset(warp_first_row(), fragment),
                  fm_pack_fragment(&scores[8 * fragment]));
  }

  __device__ __forceinline__ void reduce_row_sums(shared_type &, float (&row_sums)[2]) const {
    row_sums[0] = softmax[0].reduce_sum();
    row_sums[1] = softmax[1].reduce_sum();
  }

  /* Held back until the next Q K^T is issued, the two halves of P V fill the tensor cores during
   * the next softmax. But if the gather is behind, it must get its stage at once. */
  __device__ __forceinline__ void pace_halves(bool next_is_ready) {
    holding = next_is_ready;
    if (!holding)
      release_halves();
  }
};

/* Half of the output's columns. */
struct wide_accumulators {
  static constexpr int REGISTERS = 160;
  float out[128] = {};

  FM_DEVICE void await_turn(int half) { fm_named_barrier_sync(QK_ISSUED + half, 2 * FM_WARPGROUP); }

  __device__ __forceinline__ void scale(const float *factors) {
    const float factor[2] = {factors[acc_row()], factors[acc_row() + 8]};
    if (fm_warp_any(factor[0] != 1.0f || factor[1] != 1.0f))
#pragma unroll
      for (int i = 0; i < 128; i++)
        out[i] *= factor[i / 2 % 2];
    fm_fence_operand(out);
  }

  __device__ __forceinline__ void issue_pv(fm_smem_desc<WIDTH> probs, fm_smem_desc<WIDTH> values) {
    fm_wgmma_fence();
#pragma unroll
    for (int key = 0; key < FM_STEP; key += FM_TILE)
      fm_wgmma_n256_transposed(out, probs.at(2 * key), values.at(key * WIDTH));
    fm_wgmma_commit();
  }

  __device__ __forceinline__ void await_pv() { fm_wgmma_wait(out); }

  /* Staged through the rows of `panels` that this warp is about to refill, for whole-line
   * stores. */
  __device__ __forceinline__ void store(fm_destination out_rows, int half, uint8_t *panels) const {
#pragma unroll
    for (int fragment = 0; fragment < 16; fragment++)
      fm_stmatrix(fm_shared_address(panels) + fragment_offset(warp_first_row(), fragment),
                  fm_pack_fragment(&out[8 * fragment]));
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
