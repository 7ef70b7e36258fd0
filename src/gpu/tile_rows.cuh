/* Working on a tile's sums row by row without leaving registers. Shares tile.cuh's secret. */
#ifndef FM_GPU_TILE_ROWS_CUH
#define FM_GPU_TILE_ROWS_CUH

#include "gpu/pairs.cuh"
#include "gpu/tile.cuh"

/* A lane has values in this many of a tile's rows. */
constexpr int FM_TILE_OWN_ROWS = 2;

/* Which of them holds value i, and where own row `own` stands in the tile. */
FM_DEVICE int fm_tile_owner(int i) { return i / 2 % 2; }
FM_DEVICE int fm_tile_own_row(int own) { return fm_tile_row(2 * own); }

/* Over the lanes that share this one's rows. */
template <class Combine> FM_DEVICE float fm_tile_row_reduce(float value, Combine combine) {
  return fm_wave_reduce(value, combine, 4);
}

/* True in one of those lanes. */
FM_DEVICE bool fm_tile_leads_rows() { return fm_lane() % 4 == 0; }

/* Rounds sums to the left operand of another product. */
template <fm_dtype TYPE> FM_DEVICE fm_tile_operand fm_tile_as_left(const fm_tile_sum &tile) {
  fm_tile_operand left;
#pragma unroll
  for (int i = 0; i < 4; i++)
    left.pairs[i] = fm_narrow_pair(TYPE, tile.value[2 * i], tile.value[2 * i + 1]);
  return left;
}

#endif
