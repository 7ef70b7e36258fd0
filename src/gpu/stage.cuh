/* Bringing rows of any alignment and width from global to shared memory, as MMA operands. */
#ifndef FM_GPU_STAGE_CUH
#define FM_GPU_STAGE_CUH

#include "gpu/tile.cuh"
#include "gpu/vector.cuh"

/* What a tile operand of each stored type is: e4m3 widens exactly to f16. */
template <fm_dtype STORED> constexpr fm_dtype FM_OPERAND_TYPE = STORED == FM_E4M3 ? FM_F16 : STORED;

/* The CTA fills to[ROWS][COLUMNS + FM_TILE_PADDING] with the first `width` elements of each
 * row_at(row), then zeros. A NULL row is all zeros. */
template <fm_dtype STORED, int THREADS, int ROWS, int COLUMNS, class RowAt>
FM_DEVICE void fm_stage_rows(uint16_t *to, int width, RowAt row_at) {
  constexpr int PACKETS = ROWS * COLUMNS / 8;
  constexpr int IN_FLIGHT = 3;
#pragma unroll 1
  for (int first = (int)threadIdx.x; first < PACKETS; first += IN_FLIGHT * THREADS) {
    fm_packet<4, uint16_t> wide[IN_FLIGHT];
    fm_packet<2, uint8_t> narrow[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const int at = (first + i * THREADS) * 8;
      const void *row = at < ROWS * COLUMNS ? row_at(at / COLUMNS) : nullptr;
      const int count = row ? width - at % COLUMNS : 0;
      if constexpr (STORED == FM_E4M3)
        narrow[i] = narrow->load((const uint8_t *)row + at % COLUMNS, count);
      else
        wide[i] = wide->load((const uint16_t *)row + at % COLUMNS, count);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      const int at = (first + i * THREADS) * 8;
      if constexpr (STORED == FM_E4M3)
#pragma unroll
        for (int pair = 0; pair < 4; pair++)
          wide[i].word[pair] = fm_widen_pair(narrow[i].word[pair / 2] >> pair % 2 * 16);
      if (at < ROWS * COLUMNS)
        *(fm_packet<4, uint16_t> *)&to[at + at / COLUMNS * FM_TILE_PADDING] = wide[i];
    }
  }
}

/* The same in bf16, from element_at(row, column). */
template <int THREADS, int ROWS, int COLUMNS, class ElementAt>
FM_DEVICE void fm_stage_elements(uint16_t *to, ElementAt element_at) {
  [[maybe_unused]] constexpr int IN_FLIGHT = FM_SHORT_OF_REGISTERS ? 1 : 4;
#pragma unroll IN_FLIGHT
  for (int at = 2 * (int)threadIdx.x; at < ROWS * COLUMNS; at += 2 * THREADS)
    *(uint32_t *)&to[at + at / COLUMNS * FM_TILE_PADDING] = fm_pack_bf16(
        element_at(at / COLUMNS, at % COLUMNS), element_at(at / COLUMNS, at % COLUMNS + 1));
}

#endif
