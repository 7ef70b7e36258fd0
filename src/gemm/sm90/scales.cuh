/* How a producer warp loads scales. It prefetches a stage's into registers while the stage is still
 * in use, and then stores them as fp32, so they may have any type and strides. */
#ifndef FM_GEMM_SM90_SCALES_CUH
#define FM_GEMM_SM90_SCALES_CUH

#include "gemm/sm90/tiling.cuh"

namespace fm_gemm_on_sm90 {

/* Of EACH rows for every lane. Blocks past the end of K get 0. */
template <int EACH, int BLOCKS> struct float_scales {
  int64_t rows[EACH]; /* where each starts, in bytes */
  uint32_t bits[BLOCKS][EACH];

  template <class Row>
  __device__ __forceinline__ float_scales(const scale_layout &layout, int group, Row row) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      rows[i] = (uint32_t)group * layout.group_pitch +
                (uint32_t)(row(i) >> layout.row_shift) * layout.row_pitch;
      asm volatile("" : "+l"(rows[i])); /* or it is computed again for each stage */
    }
  }

  template <class Bits>
  __device__ __forceinline__ void fetch_as(const scale_layout &layout, int first_block,
                                           int last_block) {
#pragma unroll
    for (int j = 0; j < BLOCKS; j++) {
      const int block = j ? min(first_block + j, last_block) : first_block;
      const char *column = layout.data + (uint32_t)(block >> layout.k_shift) * layout.k_pitch;
#pragma unroll
      for (int i = 0; i < EACH; i++)
        bits[j][i] = *(const Bits *)(column + rows[i]);
    }
  }

  __device__ __forceinline__ void fetch(const scale_layout &layout, int first_block,
                                        int last_block) {
    if (__builtin_expect(layout.dtype == FM_F32, 1))
      fetch_as<uint32_t>(layout, first_block, last_block);
    else if (layout.dtype == FM_U8)
      fetch_as<uint8_t>(layout, first_block, last_block);
    else if (layout.dtype == FM_BF16)
      fetch_as<uint16_t>(layout, first_block, last_block);
    else
      for_all([](uint32_t) { return 1.0f; });
  }

  template <class Change> __device__ __forceinline__ void for_all(Change change) {
#pragma unroll
    for (int i = 0; i < BLOCKS * EACH; i++)
      bits[i / EACH][i % EACH] = fm_bits_of(change(bits[i / EACH][i % EACH]));
  }

  template <int COUNT>
  __device__ __forceinline__ void store(const scale_layout &layout, int blocks_left,
                                        float (&to)[BLOCKS][COUNT]) {
    if (layout.dtype == FM_U8)
      for_all([](uint32_t code) { return fm_ue8m0_to_float(code); });
    else if (layout.dtype == FM_BF16)
      for_all([](uint32_t code) { return fm_bf16_to_float(code); });
#pragma unroll
    for (int j = 0; j < BLOCKS; j++)
#pragma unroll
      for (int i = 0; i < EACH; i++)
        if (fm_lane() < COUNT)
          to[j][i * FM_WARP_SIZE + fm_lane()] =
              j == 0 || j <= blocks_left ? fm_float_of(bits[j][i]) : 0;
  }
};

/* Pieces past the end repeat the last. */
FM_DEVICE int first_row_of_piece(const call &c, int first_column, int piece) {
  return min(first_column + piece % 2 * PIECE + piece / 2 * c.plan.upper_half,
             (c.p.n - 1) & -PIECE);
}

/* Those of a tile's rows of a, and of its weights. */
template <int ROWS, int BLOCKS, class Weights> struct tile_scales {
  struct of_stage {
    alignas(16) float a[BLOCKS][ROWS];
    typename Weights::of_stage b;
  };
  float_scales<(ROWS + FM_WARP_SIZE - 1) / FM_WARP_SIZE, BLOCKS> a;
  Weights b;

  __device__ __forceinline__ tile_scales(const call &c, int group, int first_row, int first_column)
      : a(c.plan.a, group,
          [&](int i) { return min(first_row + i * FM_WARP_SIZE + fm_lane(), c.p.m - 1); }),
        b(c, group, first_column) {}

  __device__ __forceinline__ void fetch(const call &c, int first_block) {
    a.fetch(c.plan.a, first_block, c.plan.last_block);
    b.fetch(c, first_block);
  }

  __device__ __forceinline__ void store(const call &c, int first_block, of_stage &to) {
    a.store(c.plan.a, c.plan.last_block - first_block, to.a);
    b.store(c, first_block, to.b);
  }
};

/* Of FP8 weights. */
template <int COLUMNS, int BLOCKS> struct piece_scales {
  struct alignas(16) of_stage {
    float of_piece[BLOCKS][COLUMNS / PIECE];
  };
  float_scales<1, BLOCKS> scales;

  __device__ __forceinline__ piece_scales(const call &c, int group, int first_column)
      : scales(c.plan.b, group, [&](int) {
          return first_row_of_piece(c, first_column, min(fm_lane(), COLUMNS / PIECE - 1));
        }) {}

  __device__ __forceinline__ void fetch(const call &c, int first_block) {
    scales.fetch(c.plan.b, first_block, c.plan.last_block);
  }

  __device__ __forceinline__ void store(const call &c, int first_block, of_stage &to) {
    scales.store(c.plan.b, c.plan.last_block - first_block, to.of_piece);
  }
};

} // namespace fm_gemm_on_sm90

#endif
