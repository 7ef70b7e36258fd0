/* How a producer warp loads scales. It prefetches a stage's into registers while the stage is still
 * in use, and then stores them as fp32, so they may have any type and strides. Where all are fp32
 * already, it copies them instead, which takes fewer issue slots from the consumers. */
#ifndef FM_GEMM_SM90_SCALES_CUH
#define FM_GEMM_SM90_SCALES_CUH

#include "gemm/sm90/tiling.cuh"
#include "gpu/numeric.cuh"

namespace fm_gemm_on_sm90 {

/* The last step makes NaN of code 255. */
FM_DEVICE float widen_ue8m0(uint32_t code) {
  return fm_finite_or_nan(fm_float_of(max(code << 23, fm_bits_of(0x1p-127f))));
}

FM_DEVICE float widen_scale(fm_dtype dtype, uint32_t bits) {
  return dtype == FM_F32    ? fm_float_of(bits)
         : dtype == FM_U8   ? widen_ue8m0(bits)
         : dtype == FM_BF16 ? fm_float_of(bits << 16)
         : dtype == FM_F16  ? fm_widen_f16((uint16_t)bits)
                            : 1;
}

/* Within its row. */
FM_DEVICE int64_t offset_of_scale(const row_scale_layout &layout, int scale) {
  return (scale >> layout.run_shift) * layout.run_pitch +
         (scale & ((1 << layout.run_shift) - 1)) * layout.size;
}

/* Of EACH rows for every lane. Blocks past the end of K get 0. */
template <int EACH, int BLOCKS> struct float_scales {
  size_t rows[EACH]; /* global addresses */
  uint32_t bits[BLOCKS][EACH];

  template <class Row>
  __device__ __forceinline__ float_scales(const scale_layout &layout, int group, Row row) {
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      rows[i] = (size_t)layout.data + (uint32_t)group * layout.group_pitch +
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
      const int64_t offset = (uint32_t)(block >> layout.k_shift) * layout.k_pitch;
#pragma unroll
      for (int i = 0; i < EACH; i++)
        bits[j][i] = *(const Bits *)fm_global_pointer(rows[i] + offset);
    }
  }

  __device__ __forceinline__ void fetch(const scale_layout &layout, int first_block,
                                        int last_block) {
    if (__builtin_expect(layout.dtype == FM_F32, 1))
      fetch_as<uint32_t>(layout, first_block, last_block);
    else if (layout.dtype == FM_U8)
      fetch_as<uint8_t>(layout, first_block, last_block);
    else if (layout.dtype != FM_DTYPE_NONE)
      fetch_as<uint16_t>(layout, first_block, last_block);
    else
      for_all([](uint32_t) { return 1.0f; });
  }

  template <int COUNT>
  __device__ __forceinline__ void copy(const scale_layout &layout, int first_block, int last_block,
                                       float (&to)[BLOCKS][COUNT]) const {
#pragma unroll
    for (int j = 0; j < BLOCKS; j++) {
      const int64_t offset = (uint32_t)((first_block + j) >> layout.k_shift) * layout.k_pitch;
#pragma unroll
      for (int i = 0; i < EACH; i++)
        if (fm_lane() < COUNT)
          fm_cp_async_small<4>(fm_shared_address(&to[j][i * FM_WARP_SIZE + fm_lane()]),
                               fm_global_pointer(rows[i] + offset),
                               j == 0 || first_block + j <= last_block);
    }
  }

  template <class Change> __device__ __forceinline__ void for_all(Change change) {
#pragma unroll
    for (int i = 0; i < BLOCKS * EACH; i++)
      bits[i / EACH][i % EACH] = fm_bits_of(change(bits[i / EACH][i % EACH]));
  }

  __device__ __forceinline__ void widen(const scale_layout &layout) {
    if (layout.dtype == FM_U8)
      for_all(widen_ue8m0);
    else if (layout.dtype == FM_BF16)
      for_all([](uint32_t code) { return fm_bf16_to_float(code); });
    else if (layout.dtype == FM_F16)
      for_all([](uint32_t code) { return fm_widen_f16((uint16_t)code); });
  }

  template <int COUNT>
  __device__ __forceinline__ void put(int blocks_left, float (&to)[BLOCKS][COUNT]) const {
#pragma unroll
    for (int j = 0; j < BLOCKS; j++)
#pragma unroll
      for (int i = 0; i < EACH; i++)
        if (fm_lane() < COUNT)
          to[j][i * FM_WARP_SIZE + fm_lane()] =
              j == 0 || j <= blocks_left ? fm_float_of(bits[j][i]) : 0;
  }

  template <int COUNT>
  __device__ __forceinline__ void store(const scale_layout &layout, int blocks_left,
                                        float (&to)[BLOCKS][COUNT]) {
    widen(layout);
    put(blocks_left, to);
  }
};

/* Pieces past the end repeat the last. */
FM_DEVICE int first_row_of_piece(const call &c, int first_column, int piece) {
  return min(first_column + piece % 2 * PIECE + piece / 2 * c.plan.upper_half,
             (c.p.n - 1) & -PIECE);
}

/* A lane's rows of a. Those past the end repeat the last. */
struct lane_rows {
  int first, last;
  __device__ __forceinline__ int operator()(int i) const {
    return min(first + i * FM_WARP_SIZE + fm_lane(), last);
  }
};

/* Those of a tile's rows of a, and of its weights. */
template <int ROWS, int BLOCKS, class Weights> struct tile_scales {
  struct of_stage {
    alignas(16) float a[BLOCKS][ROWS];
    typename Weights::of_stage b;
  };
  float_scales<(ROWS + FM_WARP_SIZE - 1) / FM_WARP_SIZE, BLOCKS> a;
  Weights b;

  __device__ __forceinline__ tile_scales(const call &c, int group, int first_row, int first_column)
      : a(c.plan.a, group, lane_rows{first_row, c.p.m - 1}), b(c, group, first_column) {}

  __device__ __forceinline__ void fetch(const call &c, int first_block) {
    a.fetch(c.plan.a, first_block, c.plan.last_block);
    b.fetch(c, first_block);
  }

  __device__ __forceinline__ void store(const call &c, int first_block, of_stage &to) {
    a.store(c.plan.a, c.plan.last_block - first_block, to.a);
    b.store(c, first_block, to.b);
  }

  __device__ __forceinline__ void copy(const call &c, int first_block, of_stage &to) const {
    a.copy(c.plan.a, first_block, c.plan.last_block, to.a);
    b.scales.copy(c.plan.b, first_block, c.plan.last_block, to.b.of_piece);
  }
};

/* The same where a has none. */
template <class Weights> struct only_of_weights {
  struct of_stage {
    typename Weights::of_stage b;
  };
  Weights b;

  __device__ __forceinline__ only_of_weights(const call &c, int group, int, int first_column)
      : b(c, group, first_column) {}

  __device__ __forceinline__ void fetch(const call &c, int first_block) { b.fetch(c, first_block); }

  __device__ __forceinline__ void store(const call &c, int first_block, of_stage &to) {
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

template <class Scales> constexpr bool CAN_COPY = false;
template <int ROWS, int BLOCKS, int COLUMNS>
constexpr bool CAN_COPY<tile_scales<ROWS, BLOCKS, piece_scales<COLUMNS, BLOCKS>>> = true;

} // namespace fm_gemm_on_sm90

#endif
