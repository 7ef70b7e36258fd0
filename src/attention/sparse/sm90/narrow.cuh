/* The arithmetic for a tile of 8, 16 or 32 heads. For the logits, warps divide the keys, with all
 * of q in registers; the output is summed transposed, so that the heads are its columns. */
#ifndef FM_ATTENTION_SPARSE_SM90_NARROW_CUH
#define FM_ATTENTION_SPARSE_SM90_NARROW_CUH

#include "attention/sparse/sm90/stages.cuh"

namespace {

template <int DIM, int HEADS> struct narrow_weigher {
  static constexpr int REGISTERS = 216;
  /* A warp has one run of 16 heads, and as many runs of 16 keys as there are of heads. */
  static constexpr int RUNS = (HEADS + FM_TILE - 1) / FM_TILE;
  struct scratch {
    float largest[STAGES][WARPS][FM_TILE];
    float totals[WARPS][FM_TILE];
  };
  using shared_type = shared_layout<scratch>;

  fm_mma_fragment q[DIM / FM_TILE];
  fm_online_softmax softmax[2];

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

  __device__ __forceinline__ narrow_weigher(shared_type &shared, int slot) {
#pragma unroll
    for (int piece = 0; piece < DIM / FM_TILE; piece++)
      q[piece] =
          fm_load_matrices<false>(shared.stages[slot][0] + piece_offset(first_head(), piece));
  }

  __device__ __forceinline__ void make_weights(shared_type &shared, int slot, float scale,
                                               float (&corrections)[2]) {
    /* Two sums at a time hide each other's latency. */
    fm_mma_accumulator sums[2] = {};
#pragma unroll
    for (int piece = 0; piece < DIM / FM_TILE; piece++)
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        const fm_mma_fragment keys =
            fm_load_matrices<false>(shared.stages[slot][0] + run * FM_TILE * WIDTH +
                                    piece_offset(first_key_run() * FM_TILE, piece));
        fm_mma<FM_BF16>(sums[RUNS == 1 ? piece % 2 : run], q[piece],
                        {{keys.pairs[0], keys.pairs[2], keys.pairs[1], keys.pairs[3]}});
      }
    float dots[RUNS * FM_TILE_VALUES];
#pragma unroll
    for (int i = 0; i < RUNS * FM_TILE_VALUES; i++)
      dots[i] = RUNS == 1 ? sums[0].value[i] + sums[1].value[i]
                          : sums[i / FM_TILE_VALUES].value[i % FM_TILE_VALUES];

    float largest[2];
    make_logits(dots, scale, *(const uint64_t *)shared.present[slot] >> first_key_run() * FM_TILE,
                largest);
#pragma unroll
    for (float &value : largest)
      value = fm_row_largest(value);
    share(largest, shared.scratch.largest[slot], fm_maximum{});
    weigh(dots, largest, softmax, corrections);
#pragma unroll
    for (int run = 0; run < RUNS; run++)
      fm_stmatrix(fm_shared_address(shared.stages[slot][LAST_PANEL]) +
                      piece_offset(first_head(), first_key_run() + run),
                  fm_pack_piece(&dots[FM_TILE_VALUES * run]));
  }

  __device__ __forceinline__ void find_totals(shared_type &shared, float (&totals)[2]) const {
    totals[0] = softmax[0].row_total();
    totals[1] = softmax[1].row_total();
    share(totals, shared.scratch.totals, fm_plus{});
  }

  FM_DEVICE void pace_halves(bool) {}
};

/* Half of the output's columns: a sum of 64 of them by the heads for each panel. */
template <int HEADS> struct narrow_sums {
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
    for (auto &sum : out)
      fm_fence_operand(sum);
  }

  __device__ __forceinline__ void start_adding(fm_smem_desc<WIDTH> weights,
                                               fm_smem_desc<WIDTH> values) {
    fm_wgmma_fence();
#pragma unroll
    for (int key = 0; key < FM_STEP; key += FM_TILE)
#pragma unroll
      for (int panel = 0; panel < HALF_PANELS; panel++)
        fm_wgmma_transposed_left(out[panel], values.at(panel * PANEL_BYTES + key * WIDTH),
                                 weights.at(2 * key));
    fm_wgmma_commit();
  }

  __device__ __forceinline__ void await_sum() {
    fm_wgmma_wait(out[0]);
#pragma unroll
    for (auto &sum : out)
      fm_fence_operand(sum);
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
        /* Neighbours trade, so that each lane has four columns in a row. */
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
