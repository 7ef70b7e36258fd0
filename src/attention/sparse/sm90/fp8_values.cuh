/* The two warpgroups that accumulate O^T = V^T P^T, each for half of the columns. FP8 wgmma cannot
 * transpose an operand, so V^T is its register operand: ldmatrix transposes pairs of columns, and
 * a byte permutation parts them. A warp has 64 columns in four tiles. Of a tile's 16, a lane's two
 * rows of the wgmma are columns 2 (lane / 4) and the next. */
#ifndef FM_ATTENTION_SPARSE_SM90_FP8_VALUES_CUH
#define FM_ATTENTION_SPARSE_SM90_FP8_VALUES_CUH

#include "attention/sparse/sm90/fp8_stages.cuh"
#include "sm90/wgmma_f16.cuh"

namespace {

constexpr int TILES = 4;

FM_DEVICE int warp_first_column() { return fm_warp_index() % (2 * WARPS) * TILES * FM_TILE; }

/* A tile's values for half of a step. Word j has two keys of the j-th eight, with two columns of
 * each. */
struct value_tile {
  fm_mma_fragment words;

  /* Of the warp's first tile, in a buffer. */
  FM_DEVICE uint32_t lane_offset() {
    return warp_first_column() / WIDTH * PANEL_BYTES +
           fm_swizzle<WIDTH>(fm_lane() * WIDTH + warp_first_column() % WIDTH);
  }

  FM_DEVICE value_tile load(uint32_t lane_address, int tile, int half) {
    return {load_matrices<true>((lane_address ^ tile * FM_TILE) + half * (PANEL_BYTES / 2))};
  }

  __device__ __forceinline__ fm_mma_fragment as_e4m3() const {
    const uint32_t *in = words.pairs;
    return {{__byte_perm(in[0], in[1], 0x6420), __byte_perm(in[0], in[1], 0x7531),
             __byte_perm(in[2], in[3], 0x6420), __byte_perm(in[2], in[3], 0x7531)}};
  }

  /* Of the first or the second 16 keys. */
  __device__ __forceinline__ fm_mma_fragment as_f16(int i) const {
    const uint32_t first = __byte_perm(words.pairs[2 * i], 0, 0x3120);
    const uint32_t second = __byte_perm(words.pairs[2 * i + 1], 0, 0x3120);
    return {{fm_widen_pair(first), fm_widen_upper_pair(first), fm_widen_pair(second),
             fm_widen_upper_pair(second)}};
  }
};

template <int HEADS> struct lane_factors {
  float4 fours[HEADS / FM_TILE];

  __device__ __forceinline__ explicit lane_factors(const head_factors &all) {
#pragma unroll
    for (int i = 0; i < HEADS / FM_TILE; i++)
      fours[i] = *(const float4 *)&all.values[i * FM_TILE + fm_lane() % 4 * 4];
  }

  /* For value i of a tile's accumulator. */
  __device__ __forceinline__ float of(int i) const {
    return (&fours[i / 8].x)[i / 4 % 2 * 2 + i % 2];
  }
};

template <class T> struct accumulators {
  static constexpr int VALUES = T::HEADS / 2;
  using probs_desc = fm_smem_desc<T::PROB_WIDTH>;
  float out[TILES][VALUES] = {};

  __device__ __forceinline__ void scale(const lane_factors<T::HEADS> &factors) {
#pragma unroll
    for (auto &tile : out)
#pragma unroll
      for (int i = 0; i < VALUES; i++)
        tile[i] *= factors.of(i);
  }

  /* Each product starts from zero and is then promoted: added to `out` in fp32. */
  __device__ __forceinline__ void add_in_e4m3(uint32_t values, fm_mbarrier &values_read,
                                              probs_desc probs, const head_factors &corrections) {
    constexpr int BATCH = 64 / T::HEADS;
    value_tile loaded[2 * BATCH];
#pragma unroll
    for (int j = 0; j < 2 * BATCH; j++)
      loaded[j] = value_tile::load(values, j / 2, j % 2);
    const lane_factors<T::HEADS> factors(corrections);
#pragma unroll
    for (int first = 0; first < TILES; first += BATCH) {
      fm_mma_fragment left[BATCH][2];
      float products[BATCH][VALUES];
#pragma unroll
      for (int j = 0; j < 2 * BATCH; j++) {
        left[j / 2][j % 2] = loaded[j].as_e4m3();
        fence_fragment(left[j / 2][j % 2]);
      }
      if (first + BATCH == TILES)
        values_read.arrive();
      fm_wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2; i++)
#pragma unroll
        for (int j = 0; j < BATCH; j++)
          fm_wgmma_rs_any_width<FM_E4M3>(products[j], left[j][i], probs.at(i * FRAGMENT_WIDTH), i);
      fm_wgmma_commit();
      fm_wgmma_wait(products[0]);
      if (first + BATCH < TILES)
#pragma unroll
        for (int j = 0; j < 2 * BATCH; j++)
          loaded[j] = value_tile::load(values, first + BATCH + j / 2, j % 2);
#pragma unroll
      for (int j = 0; j < BATCH; j++) {
        fm_fence_operand(products[j]);
#pragma unroll
        for (int i = 0; i < VALUES; i++)
          out[first + j][i] = fmaf(out[first + j][i], factors.of(i), products[j][i]);
        fm_fence_operand(out[first + j]);
      }
    }
  }

  /* A tile is widened while the one before it is multiplied. */
  __device__ __forceinline__ void add_in_f16(uint32_t values, fm_mbarrier &values_read,
                                             probs_desc probs) {
#pragma unroll
    for (auto &tile : out)
      fm_fence_operand(tile);
    value_tile loaded = value_tile::load(values, 0, 0);
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
      if (i >= 2)
        fm_wgmma_wait_for_older(out[(i - 2) % TILES]);
      fm_mma_fragment left[2] = {loaded.as_f16(0), loaded.as_f16(1)};
      fence_fragment(left[0]);
      fence_fragment(left[1]);
      if (i + 1 < 2 * TILES)
        loaded = value_tile::load(values, (i + 1) % TILES, (i + 1) / TILES);
      else
        values_read.arrive();
      fm_wgmma_fence();
#pragma unroll
      for (int j = 0; j < 2; j++)
        fm_wgmma_rs_f16(out[i % TILES], left[j], probs.at((i / TILES * 2 + j) * FRAGMENT_WIDTH));
      fm_wgmma_commit();
    }
    fm_wgmma_wait(out[0]);
#pragma unroll
    for (auto &tile : out)
      fm_fence_operand(tile);
  }

  __device__ __forceinline__ void store(fm_destination to) const {
    const int first_head = fm_lane() % 4 * 2;
    char *first = to.first + first_head * to.pitch + 2 * warp_first_column() + fm_lane() / 4 * 4;
#pragma unroll
    for (int j = 0; j < VALUES / 2; j++) {
      const int head = j / 2 * 8 + j % 2, i = j / 2 * 4 + j % 2;
      if (first_head + head < to.heads)
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
          __stcs((uint32_t *)(first + head * to.pitch + tile * 2 * FM_TILE),
                 fm_pack_bf16(out[tile][i], out[tile][i + 2]));
    }
  }
};

template <class T> FM_DEVICE void run_values(const job &work, shared_layout<T> &shared) {
  stage_cursor<T> rows;
  fm_pipeline_state<PROB_SLOTS> probs;
  while (true) {
    shared.full[rows.stage].wait(rows.parity);
    const piece_note &note = shared.pieces[rows.stage];
    int steps = fm_uniform(note.steps);
    if (steps == 0)
      return;
    const int query = fm_uniform(note.query), partial = fm_uniform(note.partial);
    shared.empty[rows.stage].arrive();
    rows.advance(true);

    accumulators<T> acc;
#pragma unroll 1
    for (; steps > 0; steps--) {
      shared.probs_full[probs.stage].wait(probs.parity);
      fm_fence_async_proxy();
      const uint32_t values = rows.buffer(shared) + value_tile::lane_offset();
      const fm_smem_desc<T::PROB_WIDTH> desc(fm_shared_address(shared.probs[probs.stage]));
      if constexpr (T::ROUNDS) {
        acc.add_in_e4m3(values, shared.empty[rows.stage], desc, shared.factors[probs.stage]);
      } else {
        if (*(const uint32_t *)shared.rescales[probs.stage])
          acc.scale(lane_factors<T::HEADS>(shared.factors[probs.stage]));
        acc.add_in_f16(values, shared.empty[rows.stage], desc);
      }
      shared.probs_empty[probs.stage].arrive();
      rows.advance(false);
      probs.advance();
    }
    shared.probs_full[probs.stage].wait(probs.parity);
    acc.scale(lane_factors<T::HEADS>(shared.factors[probs.stage]));
    shared.probs_empty[probs.stage].arrive();
    probs.advance();
    acc.store(fm_destination(work.p, work.split, query, partial));
  }
}

} // namespace

#endif
