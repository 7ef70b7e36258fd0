/* The wgmmas for a tile of 64 heads, which are the M of both Q K^T and P V. */
#ifndef FM_ATTENTION_SPARSE_SM90_WIDE_CUH
#define FM_ATTENTION_SPARSE_SM90_WIDE_CUH

#include "attention/sparse/sm90/stages.cuh"

namespace {

/* The P V warpgroups need 160 registers each, which leaves room for this many fragments of Q. */
constexpr int REGISTER_FRAGMENTS = 31;

/* A query's weight of 0 on a row that only its neighbour lists would not hide NaN or infinity, so
 * those become zeros, in the warp's rows. Whoever lists such a row has it in its logit already. */
FM_DEVICE void clear_non_finite(uint8_t (*panels)[PANEL_BYTES]) {
  constexpr int WORDS = FM_TILE * WIDTH / 4; /* of the warp in a panel */
#pragma unroll 1
  for (int i = fm_unhoisted(fm_lane()); i < LAST_PANEL * WORDS; i += FM_WARP_SIZE) {
    uint32_t &pair = ((uint32_t *)panels[i / WORDS])[own_warp() * WORDS + i % WORDS];
    pair &= __vcmpne2(pair & 0x7f807f80, 0x7f807f80);
  }
}

/* If GROUPED, the tile holds the heads of several queries, and its list is their union. */
template <int DIM, bool GROUPED = false> struct wide_qk_group {
  static constexpr int REGISTERS = 184;
  static constexpr bool USES_WGMMA = true, FEEDS_WGMMA = true;
  static constexpr int SIZE = FM_WARPGROUP;
  static constexpr int RUNS = FM_STEP / FM_TILE; /* of 16 keys, in a warp */
  struct scratch {
    uint8_t q_rest[DIM / FM_TILE - REGISTER_FRAGMENTS][64 * FRAGMENT_WIDTH];
  };
  struct masked_scratch : scratch {
    fm_step_masks masks[STAGES];
  };
  using shared_type = shared_layout<std::conditional_t<GROUPED, masked_scratch, scratch>>;

  fm_mma_fragment q[REGISTER_FRAGMENTS];
  fm_online_softmax<> softmax[2];
  bool holding = false; /* the P V warpgroups, back from the latest P */

  FM_DEVICE void sync() { fm_named_barrier_sync(QK_WARPS, SIZE); }
  FM_DEVICE bool stores_factors() { return true; }
  FM_DEVICE int first_head() { return warp_first_row(); }
  FM_DEVICE int first_key_run() { return 0; }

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

  __device__ __forceinline__ void issue_scores(shared_type &shared, int stage,
                                               float (&scores)[32]) {
    fm_wgmma_fence();
#pragma unroll
    for (int fragment = 0; fragment < DIM / FM_TILE; fragment++) {
      const uint64_t keys = key_fragment(shared.stages[stage], fragment);
      if (fragment < REGISTER_FRAGMENTS) {
        fm_wgmma_rs<FM_BF16>(scores, q[fragment], keys, fragment > 0);
      } else {
        const uint32_t rest =
            fm_shared_address(shared.scratch.q_rest[fragment - REGISTER_FRAGMENTS]);
        fm_wgmma_n64<false, false>(scores, fm_smem_desc<FRAGMENT_WIDTH>(rest).at(0), keys, true);
      }
    }
    fm_wgmma_commit();
    if (holding)
      release_halves();
  }

  __device__ __forceinline__ void compute_scores(shared_type &shared, int stage,
                                                 float (&scores)[32]) {
    issue_scores(shared, stage, scores);
    fm_wgmma_wait(scores);
  }

  __device__ __forceinline__ void compute_probs(const job &work, shared_type &shared, int stage,
                                                float (&corrections)[2]) {
    compute_probs(shared, stage, corrections, work.p.scale, work.most_headroom, GROUPED,
                  [&](int r) {
                    if constexpr (GROUPED)
                      return shared.scratch.masks[stage]
                          .of[work.masks.query_of(fm_unhoisted(acc_row()) + 8 * r)];
                    else
                      return *(const uint64_t *)shared.present[stage];
                  });
  }

  /* seen_by(r) has a bit for each key that counts in this lane's row r. Only if the step `hides`
   * may the stage hold keys that do not. */
  template <class SeenBy>
  __device__ __forceinline__ void compute_probs(shared_type &shared, int stage,
                                                float (&corrections)[2], float scale,
                                                float most_headroom, bool hides, SeenBy seen_by) {
    float scores[32];
    issue_scores(shared, stage, scores);
    uint64_t present[2];
    float headroom[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
      present[r] = seen_by(r);
      /* A probability within the lane's sum so far cannot dominate either. */
      headroom[r] = fminf(fmaxf(__log2f(softmax[r].lane_sum), LEAST_HEADROOM), most_headroom);
    }
    fm_wgmma_wait(scores);

    float probe = 0; /* a row that is not finite spoils its score for every head */
    if (hides)
#pragma unroll
      for (int i = 0; i < 32; i += 4)
        probe += scores[i] + scores[i + 1];
    float shifts[2];
    make_logits(scores, scale, present, shifts);
#pragma unroll
    for (int r = 0; r < 2; r++)
      shifts[r] = new_shift(softmax[r], shifts[r], headroom[r]);
    if (fm_warp_any(fmaxf(shifts[0], shifts[1]) > -INFINITY))
#pragma unroll
      for (int r = 0; r < 2; r++)
        corrections[r] = softmax[r].advance(fm_row_max(shifts[r]));
    make_probs(scores, softmax);
    if (DIM > VALUE_DIM || hides)
      sync(); /* every warp reads the panels that are about to change */
    const uint32_t first = fm_unhoisted((int)fragment_offset(warp_first_row(), 0));
#pragma unroll
    for (int fragment = 0; fragment < FM_STEP / FM_TILE; fragment++)
      fm_stmatrix(fm_shared_address(shared.stages[stage][LAST_PANEL]) +
                      (first ^ fragment * FRAGMENT_WIDTH),
                  fm_pack_fragment(&scores[8 * fragment]));
    if (hides && fm_warp_any(!isfinite(probe)))
      clear_non_finite(shared.stages[stage]);
  }

  __device__ __forceinline__ void reduce_rows(shared_type &, float (&row_sums)[2]) const {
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
