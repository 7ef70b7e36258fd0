/* The matrix tile's left operand from memory that holds its transpose. */
#ifndef FM_GPU_TILE_TRANSPOSED_CUH
#define FM_GPU_TILE_TRANSPOSED_CUH

#include "gpu/tile.cuh"

/* Stored [k][row]. */
FM_DEVICE fm_tile_operand fm_tile_load_left_transposed(const uint16_t *corner, int pitch) {
  const int lane = fm_lane();
  return fm_load_matrices<true>(&corner[(lane % 8 + lane / 16 * 8) * pitch + (lane & 8)]);
}

#endif
