/* The MMAs for a tile of 8, 16 or 32 heads. For Q K^T, warps divide the keys, with all of Q in
 * registers. P V is computed transposed, so that the heads are the wgmma's N. */
#ifndef FM_ATTENTION_SPARSE_SM90_NARROW_CUH
#define FM_ATTENTION_SPARSE_SM90_NARROW_CUH

#include "attention/sparse/sm90/stages.cuh"

namespace {

template <int DIM, int HEADS> struct narrow_qk_group {
  static constexpr int REGISTERS = 216;
  /* A warp has one run of 16 heads, and as many runs of 16 keys as there are of heads. */
  static constexpr int RUNS = (HEADS + FM_TILE - 1) / FM_TILE;
  struct scratch {
    float tile_max[STAGES][WARPS][FM_TILE];
    float row_sums[WARPS][FM_TILE];
  };
  using shared_type = shared_layout<scratch>;

  fm_mma_fragment q[DIM / FM_TILE];
  fm_online_softmax<> softmax[2];

  FM_DEVICE bool stores_factors() { return own_warp() < RUNS; }
  FM_DEVICE int first_head() { return own_warp() % RUNS * FM_TILE; }
  FM_DEVICE int first_key_run() { return own_warp() / RUNS * RUNS; }

  /* Combines the values of each of this lane's two rows over the warps that share them. */
  template <class Combine>
  FM_DEVICE void share(float (&values)[2], float (&board)[WARPS][FM_TILE], Combine combine) {
    store_for_rows(board[own_warp()], values);
    fm_warpgroup{0}.sync();
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const float *first = &board[own_warp() % RUNS][fm_lane() / 4 + 8 * r];
      values[r] = *first;
#pragma unroll
      for (int warp = RUNS; warp < WARPS; warp += RUNS)
        values[r] = combine(values[r], first[warp * FM_TILE]);
    }
  }

  __device__ __forceinline__ narrow_qk_group(shared_type &shared, int stage) {
#pragma unroll
    for (int fragment = 0; fragment < DIM / FM_TILE; fragment++)
      q[fragment] = fm_load_matrices<false>(shared.stages[stage][0] +
                                            fragment_offset(first_head(), fragment));
  }

  __device__ __forceinline__ void compute_probs(shared_type &shared, int stage, float scale,
                                                float (&corrections)[2]) {
    /* Two accumulators hide each other's latency. */
    fm_mma_accumulator acc[2] = {};
#pragma unroll
    for (int fragment = 0; fragment < DIM / FM_TILE; fragment++)
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        const fm_mma_fragment keys =
            fm_load_matrices<false>(shared.stages[stage][0] + run * FM_TILE * WIDTH +
                                    fragment_offset(first_key_run() * FM_TILE, fragment));
        fm_mma<FM_BF16>(acc[RUNS == 1 ? fragment % 2 : run], q[fragment],
                        {{keys.pairs[0], keys.pairs[2], keys.pairs[1], keys.pairs[3]}});
      }
    float scores[RUNS * FM_TILE_VALUES];
#pragma unroll
    for (int i = 0; i < RUNS * FM_TILE_VALUES; i++)
      scores[i] = RUNS == 1 ? acc[0].value[i] + acc[1].value[i]
                            : acc[i / FM_TILE_VALUES].value[i % FM_TILE_VALUES];

    float tile_max[2];
    make_logits(scores, scale,
                *(const uint64_t *)shared.present[stage] >> first_key_run() * FM_TILE, tile_max);
#pragma unroll
    for (float &value : tile_max)
      value = fm_row_max(value);
    share(tile_max, shared.scratch.tile_max[stage], fm_maximum{});
    softmax_step(scores, tile_max, softmax, corrections);
#pragma unroll
    for (int run = 0; run < RUNS; run++)
      fm_stmatrix(fm_shared_address(shared.stages[stage][LAST_PANEL]) +
                      fragment_offset(first_head(), first_key_run() + run),
                  fm_pack_fragment(&scores[FM_TILE_VALUES * run]));
  }

  __device__ __forceinline__ void reduce_row_sums(shared_type &shared, float (&row_sums)[2]) const {
    row_sums[0] = softmax[0].reduce_sum();
    row_sums[1] = softmax[1].reduce_sum();
    share(row_sums, shared.scratch.row_sums, fm_plus{});
  }

  FM_DEVICE void pace_halves(bool) {}
};

/* Half of the output's columns: an accumulator of 64 columns by HEADS for each panel. */
template <int HEADS> struct narrow_accumulators {
  static constexpr int REGISTERS = 144;
  static constexpr int VALUES = HEADS / 2;
  float out[HALF_PANELS][VALUES] = {};

  FM_DEVICE int head_of(int i) { return i / 4 * 8 + fm_lane() % 4 * 2 + i % 2; }

  FM_DEVICE void await_turn(int) {}

  __device__ __forceinline__ void scale(const float *factors) {
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      const float factor = factors[head_of(i)];
#pragma unroll
      for (int panel = 0; panel < HALF_PANELS; panel++)
        out[panel][i] *= factor;
    }
#pragma unroll
    for (auto &acc : out)
      fm_fence_operand(acc);
  }

  __device__ __forceinline__ void issue_pv(fm_smem_desc<WIDTH> probs, fm_smem_desc<WIDTH> values) {
    fm_wgmma_fence();
#pragma unroll
    for (int key = 0; key < FM_STEP; key += FM_TILE)
#pragma unroll
      for (int panel = 0; panel < HALF_PANELS; panel++)
        fm_wgmma_transposed_left(out[panel], values.at(panel * PANEL_BYTES + key * WIDTH),
                                 probs.at(2 * key));
    fm_wgmma_commit();
  }

  __device__ __forceinline__ void await_pv() {
    fm_wgmma_wait(out[0]);
#pragma unroll
    for (auto &acc : out)
      fm_fence_operand(acc);
  }

  __device__ __forceinline__ void store(fm_destination out_rows, int half, uint8_t *) const {
#pragma unroll
    for (int first = 0; first < VALUES; first += 4) {
      const int head = 2 * first + fm_lane() / 4;
      char *to = out_rows.first + head * out_rows.pitch + half * VALUE_DIM + 2 * warp_first_row() +
                 fm_lane() % 2 * 16 + fm_lane() / 2 % 2 * 8;
#pragma unroll
      for (int panel = 0; panel < HALF_PANELS; panel++) {
        const float *values = &out[panel][first];
        const uint32_t low = fm_movmatrix(fm_pack_bf16(values[0], values[1]));
        const uint32_t high = fm_movmatrix(fm_pack_bf16(values[2], values[3]));
        /* Neighbouring lanes swap, so that each lane has four columns in a row. */
        const bool odd = fm_lane() % 2;
        const uint32_t traded = fm_shuffle_xor(odd ? low : high, 1);
        if (head < out_rows.heads)
          *(uint2 *)&to[panel * WIDTH] = odd ? uint2{traded, high} : uint2{low, traded};
      }
    }
  }
};

} // namespace

#endif
