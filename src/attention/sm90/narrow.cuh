/* The arithmetic for a tile of 8, 16 or 32 heads. For the logits, warps divide the keys, with all
 * of q in registers; the output is summed transposed, so that the heads are its columns. */
#ifndef FM_ATTENTION_SM90_NARROW_CUH
#define FM_ATTENTION_SM90_NARROW_CUH

#include "attention/sm90/stages.cuh"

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

  fm_tile_operand q[DIM / FM_TILE];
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
    fm_tile_sum sums[2] = {};
#pragma unroll
    for (int piece = 0; piece < DIM / FM_TILE; piece++)
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        const fm_tile_operand keys =
            fm_load_matrices<false>(shared.stages[slot][0] + run * FM_TILE * WIDTH +
                                    piece_offset(first_key_run() * FM_TILE, piece));
        fm_tile_multiply<FM_BF16>(sums[RUNS == 1 ? piece % 2 : run], q[piece],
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
    share(largest, shared.scratch.largest[slot], fm_larger{});
    weigh(dots, largest, softmax, corrections);
#pragma unroll
    for (int run = 0; run < RUNS; run++)
      fm_store_matrices(fm_shared_address(shared.stages[slot][LAST_PANEL]) +
                            piece_offset(first_head(), first_key_run() + run),
                        fm_pack_piece(&dots[FM_TILE_VALUES * run]));
  }

  __device__ __forceinline__ void find_totals(shared_type &shared, float (&totals)[2]) const {
    totals[0] = softmax[0].row_total();
    totals[1] = softmax[1].row_total();
    share(totals, shared.scratch.totals, fm_add{});
  }

  FM_DEVICE void pace_halves(bool) {}
};

/* Half of the output's columns: a sum of 64 of them by the heads for each panel. */
template <int HEADS> struct narrow_sums {
  static constexpr int REGISTERS = 144;
  static constexpr int VALUES = HEADS / 2;
  float out[HALF_PANELS][VALUES] = {};

  FM_DEVICE int head_of(int i) { return i / 4 * 8 + fm_lane() % 4 * 2 + i % 2; }
  /* Counted from this lane's first. */
  FM_DEVICE int column_of(int panel, int i) { return panel * WIDTH / 2 + i / 2 % 2 * 8; }
  FM_DEVICE int first_column(int half) { return half * VALUE_DIM / 2 + sum_row(); }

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
      fm_pin(sum);
  }

  __device__ __forceinline__ void add(fm_matrix<WIDTH> weights, fm_matrix<WIDTH> values) {
    fm_wgmma_begin();
#pragma unroll
    for (int key = 0; key < FM_STEP; key += FM_TILE)
#pragma unroll
      for (int panel = 0; panel < HALF_PANELS; panel++)
        fm_wgmma_transposed_left(out[panel], values.at(panel * PANEL_BYTES + key * WIDTH),
                                 weights.at(2 * key));
    fm_wgmma_commit();
    fm_wgmma_wait(out[0]);
#pragma unroll
    for (auto &sum : out)
      fm_pin(sum);
  }

  __device__ __forceinline__ void store_part(const fm_split &split, int part, int half) const {
    float *first = split.sum_at(part, 0, first_column(half));
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS; panel++)
#pragma unroll
      for (int i = 0; i < VALUES; i++)
        first[(column_of(panel, i) / FM_PART_COLUMNS * HEADS + head_of(i)) * FM_PART_COLUMNS +
              column_of(panel, i) % FM_PART_COLUMNS] = out[panel][i];
  }

  __device__ __forceinline__ void store_output(const fm_sparse_problem &p, int query, int half,
                                               uint8_t *) const {
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      const int head = (int)blockIdx.y * HEADS + head_of(i);
      uint16_t *first = (uint16_t *)fm_at(&p.out, query, head) + first_column(half);
      if (head < p.heads)
#pragma unroll
        for (int panel = 0; panel < HALF_PANELS; panel++)
          first[column_of(panel, i)] = (uint16_t)fm_pack_bf16(out[panel][i], 0);
    }
  }
};

} // namespace

#endif
