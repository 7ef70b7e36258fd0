/* The portable MMA: a warp multiplies 16 x 16 matrices of bf16 or f16 into fp32 on tensor cores.
 * The fragment layout differs between vendors. */
#ifndef FM_GPU_TILE_CUH
#define FM_GPU_TILE_CUH

#include "gpu/numeric.cuh"

constexpr int FM_TILE = 16;
constexpr int FM_TILE_VALUES = FM_TILE * FM_TILE / FM_WARP_SIZE;
/* Added to a shared-memory row's length, in elements, so that tile loads spread over the banks. */
constexpr int FM_TILE_PADDING = 8;

struct fm_mma_fragment {
  uint32_t pairs[FM_TILE_VALUES / 2];
};

struct fm_mma_accumulator {
  float value[FM_TILE_VALUES];
};

/* Where value i of this lane's fm_mma_accumulator stands. An even one has the next to its right. */
FM_DEVICE int fm_tile_row(int i);
FM_DEVICE int fm_tile_column(int i);

/* A lane has values in FM_TILE_OWN_ROWS rows. These say which of them holds value i, where own row
 * `own` stands in the tile, and what the lane's values in it add up to. */
FM_DEVICE int fm_tile_owner(int i);
FM_DEVICE int fm_tile_own_row(int own);
FM_DEVICE float fm_tile_lane_sum(const fm_mma_accumulator &tile, int own);

/* Over the FM_TILE_ROW_LANES lanes that share this one's rows, by pairs of neighbouring seats. */
template <class Combine> FM_DEVICE float fm_tile_row_reduce(float value, Combine combine);
FM_DEVICE int fm_tile_seat();
FM_DEVICE bool fm_tile_leads_rows() { return fm_tile_seat() == 0; }

/* Operands come from shared memory whose rows are `pitch` elements apart and 16-byte aligned.
 * The left one is stored [row][k] and the right one [column][k], or the other way if transposed. */
FM_DEVICE fm_mma_fragment fm_tile_load_left(const uint16_t *corner, int pitch);
FM_DEVICE fm_mma_fragment fm_tile_load_left_transposed(const uint16_t *corner, int pitch);
FM_DEVICE fm_mma_fragment fm_tile_load_right(const uint16_t *corner, int pitch);
FM_DEVICE fm_mma_fragment fm_tile_load_right_transposed(const uint16_t *corner, int pitch);

/* acc += left * right, both FM_BF16 or both FM_F16. */
template <fm_dtype TYPE>
FM_DEVICE void fm_mma(fm_mma_accumulator &acc, const fm_mma_fragment &left,
                      const fm_mma_fragment &right);

/* These also say, by FM_SHORT_OF_REGISTERS, whether a kernel that fills a lane's registers on
 * NVIDIA's GPUs has to hold less. */
#ifdef FM_WITH_HIP
#include "gpu/amd/tile.cuh"
#else
#include "gpu/nvidia/tile.cuh"
#endif

constexpr int FM_TILE_ROW_LANES = FM_WARP_SIZE * FM_TILE_OWN_ROWS / FM_TILE;

/* Rounds an accumulator to the left operand of another product. */
template <fm_dtype TYPE> FM_DEVICE fm_mma_fragment fm_tile_as_left(const fm_mma_accumulator &tile) {
  fm_mma_fragment left;
#pragma unroll
  for (int i = 0; i < FM_TILE_VALUES / 2; i++)
    left.pairs[i] = fm_narrow_pair(TYPE, tile.value[2 * i], tile.value[2 * i + 1]);
  return left;
}

/* Writes the sums of the tile's 16 rows to totals[0 : 16]. */
FM_DEVICE void fm_tile_store_row_sums(const fm_mma_accumulator &tile, float *totals) {
#pragma unroll
  for (int own = 0; own < FM_TILE_OWN_ROWS; own++) {
    const float total = fm_tile_row_reduce(fm_tile_lane_sum(tile, own), fm_plus{});
    if (fm_tile_leads_rows())
      totals[fm_tile_own_row(own)] = total;
  }
}

/* The same sum of a row in two steps, which meet in shared memory and so wait for no other lane. */
struct alignas(4 * FM_TILE_ROW_LANES) fm_tile_row_parts {
  float of_seat[FM_TILE_ROW_LANES];

  __device__ __forceinline__ float total() const {
    const float pair = of_seat[0] + of_seat[1];
    return FM_TILE_ROW_LANES == 2
               ? pair
               : pair + (of_seat[FM_TILE_ROW_LANES - 2] + of_seat[FM_TILE_ROW_LANES - 1]);
  }
};

FM_DEVICE void fm_tile_store_row_parts(const fm_mma_accumulator &tile, fm_tile_row_parts *rows) {
#pragma unroll
  for (int own = 0; own < FM_TILE_OWN_ROWS; own++)
    rows[fm_tile_own_row(own)].of_seat[fm_tile_seat()] = fm_tile_lane_sum(tile, own);
}

#endif
