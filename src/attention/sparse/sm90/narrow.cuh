/* The MMAs for a tile of 8, 16 or 32 heads. For Q K^T, warps divide the keys, with all of Q in
 * registers. P V is computed transposed, so that the heads are the wgmma's N. */
#ifndef FM_ATTENTION_SPARSE_SM90_NARROW_CUH
#define FM_ATTENTION_SPARSE_SM90_NARROW_CUH

#include "attention/sparse/sm90/stages.cuh"

namespace {

/* The softmax of the first WARP_COUNT warps, which have RUNS runs of 16 heads in turn and divide
 * the keys. */
template <int WARP_COUNT, int RUNS> struct warps_sharing_rows {
  static constexpr int SIZE = WARP_COUNT * FM_WARP_SIZE;
  using board = float[WARP_COUNT][FM_TILE];
  struct scratch {
    board shifts, row_sums, row_maxima;
  };
  using shared_type = shared_layout<scratch>;

  fm_online_softmax<> softmax[2];

  FM_DEVICE bool stores_factors() { return fm_warp_index() < RUNS; }
  FM_DEVICE int first_head() { return fm_warp_index() % RUNS * FM_TILE; }
  FM_DEVICE void pace_halves(bool) {}
  FM_DEVICE void sync() { fm_named_barrier_sync(QK_WARPS, SIZE); }

  /* A sync that tells whether `condition` holds in any thread. */
  FM_DEVICE bool sync_any(bool condition) {
    uint32_t any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, "
                 "1, 0, p; }"
                 : "=r"(any)
                 : "r"((uint32_t)condition), "n"(QK_WARPS), "n"(SIZE)
                 : "memory");
    return any;
  }

  /* Combines what the warps that share this lane's row r have stored for it. */
  template <class Combine> FM_DEVICE float collect(const board &stored, int r, Combine combine) {
    const float *first = &stored[fm_warp_index() % RUNS][fm_lane() / 4 + 8 * r];
    float value = *first;
#pragma unroll
    for (int warp = RUNS; warp < WARP_COUNT; warp += RUNS)
      value = combine(value, first[warp * FM_TILE]);
    return value;
  }

  /* Moves the shifts if any row needs it. Either way it is a sync. */
  __device__ __forceinline__ void advance(shared_type &shared, const float (&lane_max)[2],
                                          float (&corrections)[2]) {
    const float shifts[2] = {new_shift(softmax[0], lane_max[0]),
                             new_shift(softmax[1], lane_max[1])};
    if (!sync_any(fmaxf(shifts[0], shifts[1]) > -INFINITY))
      return;
    store_for_rows(shared.scratch.shifts[fm_warp_index()],
                   {fm_row_max(shifts[0]), fm_row_max(shifts[1])});
    sync();
#pragma unroll
    for (int r = 0; r < 2; r++)
      corrections[r] = softmax[r].advance(collect(shared.scratch.shifts, r, fm_maximum{}));
  }

  __device__ __forceinline__ void reduce_rows(shared_type &shared, float (&row_sums)[2]) {
    store_for_rows(shared.scratch.row_sums[fm_warp_index()],
                   {softmax[0].reduce_sum(), softmax[1].reduce_sum()});
    store_for_rows(shared.scratch.row_maxima[fm_warp_index()],
                   {fm_row_max(softmax[0].true_max), fm_row_max(softmax[1].true_max)});
    sync();
#pragma unroll
    for (int r = 0; r < 2; r++) {
      row_sums[r] = collect(shared.scratch.row_sums, r, fm_plus{});
      softmax[r].true_max = collect(shared.scratch.row_maxima, r, fm_maximum{});
    }
  }
};

/* Stores an accumulator of 16 columns by 8 heads; `to` is the first column of head lane / 4. */
FM_DEVICE void store_transposed(char *to, const float *values, bool wanted) {
  const uint32_t low = fm_movmatrix(fm_pack_bf16(values[0], values[1]));
  const uint32_t high = fm_movmatrix(fm_pack_bf16(values[2], values[3]));
  /* Neighbouring lanes swap, so that each lane has four columns in a row. */
  const bool odd = fm_lane() % 2;
  const uint32_t traded = fm_shuffle_xor(odd ? low : high, 1);
  if (wanted)
    *(uint2 *)&to[fm_lane() % 2 * 16 + fm_lane() / 2 % 2 * 8] =
        odd ? uint2{traded, high} : uint2{low, traded};
}

/* A warp has one run of 16 heads, and as many runs of 16 keys as there are of heads. */
template <int DIM, int HEADS, int HEAD_RUNS = (HEADS + FM_TILE - 1) / FM_TILE>
struct narrow_qk_group : warps_sharing_rows<WARPS, HEAD_RUNS> {
  static constexpr int REGISTERS = 216;
  static constexpr int RUNS = HEAD_RUNS;
  /* With two runs, mma.sync would read the keys twice, and wgmma's idle rows cost less. */
  static constexpr bool USES_WGMMA = RUNS > 1, FEEDS_WGMMA = true;
  using rows = warps_sharing_rows<WARPS, RUNS>;
  using rows::first_head;
  using typename rows::shared_type;

  fm_mma_fragment q[DIM / FM_TILE];

  FM_DEVICE int first_key_run() { return own_warp() / RUNS * RUNS; }

  __device__ __forceinline__ narrow_qk_group(shared_type &shared, int stage) {
#pragma unroll
    for (int fragment = 0; fragment < DIM / FM_TILE; fragment++)
      q[fragment] = fm_load_matrices<false>(shared.stages[stage][0] +
                                            fragment_offset(first_head(), fragment));
  }

  __device__ __forceinline__ void compute_scores(shared_type &shared, int stage,
                                                 float (&scores)[RUNS * FM_TILE_VALUES]) const {
    if constexpr (USES_WGMMA) {
      float all[32];
      fm_wgmma_fence();
#pragma unroll
      for (int fragment = 0; fragment < DIM / FM_TILE; fragment++)
        fm_wgmma_rs<FM_BF16>(all, q[fragment], key_fragment(shared.stages[stage], fragment),
                             fragment > 0);
      fm_wgmma_commit();
      fm_wgmma_wait(all);
#pragma unroll
      for (int i = 0; i < 16; i++)
        scores[i] = first_key_run() ? all[16 + i] : all[i];
    } else {
      fm_mma_accumulator acc[2] = {}; /* which hide each other's latency */
#pragma unroll
      for (int fragment = 0; fragment < DIM / FM_TILE; fragment++) {
        const fm_mma_fragment keys = fm_load_matrices<false>(
            shared.stages[stage][0] + fragment_offset(first_key_run() * FM_TILE, fragment));
        fm_mma<FM_BF16>(acc[fragment % 2], q[fragment],
                        {{keys.pairs[0], keys.pairs[2], keys.pairs[1], keys.pairs[3]}});
      }
#pragma unroll
      for (int i = 0; i < FM_TILE_VALUES; i++)
        scores[i] = acc[0].value[i] + acc[1].value[i];
    }
  }

  __device__ __forceinline__ void compute_probs(const job &work, shared_type &shared, int stage,
                                                float (&corrections)[2]) {
    const uint64_t present = *(const uint64_t *)shared.present[stage] >> first_key_run() * FM_TILE;
    float scores[RUNS * FM_TILE_VALUES];
    compute_scores(shared, stage, scores);
    float lane_max[2];
    make_logits(scores, work.p.scale, {present, present}, lane_max);
    this->advance(shared, lane_max, corrections);
    make_probs(scores, this->softmax);
#pragma unroll
    for (int run = 0; run < RUNS; run++)
      fm_stmatrix(fm_shared_address(shared.stages[stage][LAST_PANEL]) +
                      fragment_offset(first_head(), first_key_run() + run),
                  fm_pack_fragment(&scores[FM_TILE_VALUES * run]));
  }
};

/* An accumulator of 64 columns by HEADS for each of some panels: half of them, by default. */
template <int HEADS, int PANELS = HALF_PANELS> struct narrow_accumulators {
  static constexpr int REGISTERS = 144;
  static constexpr int VALUES = HEADS / 2;
  float out[PANELS][VALUES] = {};

  FM_DEVICE int head_of(int i) { return i / 4 * 8 + fm_lane() % 4 * 2 + i % 2; }

  FM_DEVICE void await_turn(int) {}

  __device__ __forceinline__ void scale(const float *factors) {
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      const float factor = factors[head_of(i)];
#pragma unroll
      for (int panel = 0; panel < PANELS; panel++)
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
      for (int panel = 0; panel < PANELS; panel++)
        if constexpr (HEADS == 64)
          fm_wgmma_n64<true, false>(out[panel], values.at(panel * PANEL_BYTES + key * WIDTH),
                                    probs.at(2 * key), true);
        else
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
      char *to = out_rows.first + head * out_rows.pitch + half * VALUE_DIM + 2 * warp_first_row();
#pragma unroll
      for (int panel = 0; panel < PANELS; panel++)
        store_transposed(to + panel * WIDTH, &out[panel][first], head < out_rows.heads);
    }
  }
};

} // namespace

#endif
