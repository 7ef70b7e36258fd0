/* The general epilogue: scales of columns, bias, accumulation and any type. */
#ifndef FM_GEMM_SM90_EPILOGUE_CUH
#define FM_GEMM_SM90_EPILOGUE_CUH

#include "gemm/sm90/tiling.cuh"
#include "gpu/numeric.cuh"
#include "sm90/wgmma.cuh"

namespace fm_gemm_on_sm90 {

/* The dtype of a tensor of 16 bits. The usual build is given no f16. */
FM_DEVICE fm_dtype half_type(fm_dtype dtype) { return FM_ANY_TYPES ? dtype : FM_BF16; }

FM_DEVICE float load_float(const void *data, fm_dtype dtype, int64_t offset) {
  return dtype == FM_F32 ? ((const float *)data)[offset]
                         : fm_load_wide(data, half_type(dtype), offset);
}

FM_DEVICE float scale_of_column(const fm_operand_view &b, int group, int column) {
  const int64_t row =
      b.tiled ? column / PIECE * b.scale_row_stride + column % PIECE : column * b.scale_row_stride;
  return load_float(b.scales, b.scale_dtype, group * b.scale_group_stride + row);
}

FM_DEVICE float bias_of_column(const fm_gemm_problem &p, int group, int column) {
  return load_float(p.bias.data, p.bias.dtype,
                    group * p.bias.stride[0] + column * p.bias.stride[1]);
}

/* Stores acc[i] in row first_row + i of one column, where bit i of the mask is set. */
template <int N>
FM_DEVICE void store_column(const call &c, int group, int first_row, uint32_t mask, int column,
                            float (&acc)[N]) {
  const fm_gemm_problem &p = c.p;
  if (column >= p.n)
    return;
  const int64_t first = group * p.out.stride[0] + first_row * p.out.stride[1] + column;
  const auto for_rows = [&](auto action) {
#pragma unroll
    for (int i = 0; i < N; i++)
      if (mask >> i & 1)
        action(acc[i], first + i * p.out.stride[1]);
  };
  float *floats = (float *)p.out.data;
  uint16_t *halves = (uint16_t *)p.out.data;
  if (__builtin_expect(c.plan.scales_columns || p.bias.data || p.accumulate, 0)) {
    const float factor = c.plan.scales_columns ? scale_of_column(p.b, group, column) : 1;
    const float bias = p.bias.data ? bias_of_column(p, group, column) : 0;
    float old[N] = {};
#pragma unroll
    for (int i = 0; i < N; i++)
      if (p.accumulate && mask >> i & 1)
        old[i] = load_float(p.out.data, p.out.dtype, first + i * p.out.stride[1]);
#pragma unroll
    for (int i = 0; i < N; i++)
      acc[i] = fmaf(acc[i], factor, bias) + old[i];
  }
  if (p.out.dtype == FM_F32)
    for_rows([&](float sum, int64_t at) { floats[at] = sum; });
  else
    for_rows([&](float sum, int64_t at) {
      halves[at] = (uint16_t)fm_narrow_pair(half_type(p.out.dtype), sum, 0);
    });
}

/* The mask of the tile's WARP_ROWS rows of that number. */
FM_DEVICE uint32_t rows_of_warp(const tile &t, int warp) {
  return ((const uint16_t *)t.row_mask)[warp];
}

/* Plain stores, where a TMA store would overwrite rows that are not the tile's. */
FM_DEVICE void copy_box_rows(const call &c, const uint8_t *boxes, int count, fm_tma_coord coord,
                             uint32_t rows) {
  const fm_view &out = c.p.out;
#pragma unroll 1
  for (uint32_t at = fm_lane() * 16; at < (uint32_t)count * PIECE_BYTES; at += FM_WARP_SIZE * 16) {
    const int row = at / FM_BOX_BYTES % WARP_ROWS;
    const int byte = coord.byte + at / PIECE_BYTES * FM_BOX_BYTES + at % FM_BOX_BYTES;
    if (rows >> row & 1 && byte < 2 * c.p.n)
      *(uint4 *)((char *)out.data + byte +
                 2 * (coord.matrix * out.stride[0] + (coord.row + row) * out.stride[1])) =
          *(const uint4 *)&boxes[fm_swizzle<FM_BOX_BYTES>(at)];
  }
}

/* A lane's four neighbouring columns of a tile, in rows that are multiples of eight apart. */
struct four_columns {
  int row, column; /* the first in the tile, and the first in the result */
  char *out;
  float bias[4] = {};

  __device__ __forceinline__ four_columns(const call &c, const tile &t, int row, int tile_column)
      : row(row), column(t.first_column + tile_column),
        out((char *)fm_at(&c.p.out, (uint32_t)t.group, (uint32_t)(t.first_row + row)) +
            (int64_t)column * c.p.out.element_size) {
    if (__builtin_expect(c.p.bias.data != nullptr, 0))
#pragma unroll
      for (int i = 0; i < 4; i++)
        bias[i] = bias_of_column(c.p, t.group, min(column + i, c.p.n - 1));
  }

  __device__ __forceinline__ bool has_row(const tile &t, int eight) const {
    return ((const uint8_t *)t.row_mask)[(uint32_t)row / 8 + eight] >> (uint32_t)row % 8 & 1;
  }

  /* Stores vectors[i * FM_WARP_SIZE], 8 i rows down, for every `step`-th i below `count`. */
  template <int AT_ONCE>
  __device__ __forceinline__ void store(const call &c, const tile &t, const float4 *vectors,
                                        int count, int step) const {
    if (column >= c.p.n)
      return;
    if (__builtin_expect(!c.plan.stores_vectors, 0))
      return store_scalars(c, t, vectors, count, step);
    const int64_t pitch = 8 * c.p.out.stride[1] * c.p.out.element_size;
#pragma unroll 1
    for (int first = 0; first < count; first += AT_ONCE * step) {
      float4 acc[AT_ONCE];
      bool wanted[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int eight = min(first + i * step, count - 1);
        const float4 sum = vectors[eight * FM_WARP_SIZE];
        acc[i] = {sum.x + bias[0], sum.y + bias[1], sum.z + bias[2], sum.w + bias[3]};
        wanted[i] = has_row(t, eight) & (first + i * step < count);
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        char *to = out + (uint32_t)(first + i * step) * pitch;
        if (wanted[i] && c.p.out.dtype == FM_F32)
          *(float4 *)to = acc[i];
        if (wanted[i] && c.p.out.dtype != FM_F32)
          *(uint2 *)to = {fm_narrow_pair(half_type(c.p.out.dtype), acc[i].x, acc[i].y),
                          fm_narrow_pair(half_type(c.p.out.dtype), acc[i].z, acc[i].w)};
      }
    }
  }

  __device__ __forceinline__ void store_scalars(const call &c, const tile &t, const float4 *vectors,
                                                int count, int step) const {
#pragma unroll 1
    for (int eight = 0; eight < count; eight += step)
#pragma unroll 1
      for (int i = 0; i < 4; i++) {
        float sum[] = {((const float *)&vectors[eight * FM_WARP_SIZE])[i]};
        store_column(c, t.group, t.first_row + row + 8 * eight, has_row(t, eight), column + i, sum);
      }
  }
};

} // namespace fm_gemm_on_sm90

#endif
