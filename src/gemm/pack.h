/* What the kernels that pack weights share. */
#ifndef FM_GEMM_PACK_H
#define FM_GEMM_PACK_H

#include "quant/operand.h"

FM_BEGIN_C

typedef struct fm_pack_problem {
  fm_operand_view from, to;
  int64_t groups, rows, row_bytes, blocks;
  int64_t tiles_down, tiles_across;
  int64_t scale_count; /* in one row of tiles of `to`, with the padding */
  int32_t scale_size;
} fm_pack_problem;

/* Where a byte of a row goes. */
FM_INLINE uint8_t *fm_pack_values_at(const fm_pack_problem *p, int64_t group, int64_t row,
                                     int64_t byte) {
  return (uint8_t *)fm_operand_values_at(&p->to, group, row, byte);
}

/* Writes scale number `index` of a row of tiles. */
FM_INLINE void fm_pack_scale(const fm_pack_problem *p, int64_t group, int64_t tile_row,
                             int64_t index) {
  const int shift = p->to.run_shift;
  const int row_shift = p->to.scales_by_row ? 6 : 0;
  const int64_t row = tile_row * FM_GEMM_TILE_ROWS + (index >> shift & ((1 << row_shift) - 1));
  const int64_t block = (index >> (shift + row_shift) << shift) + (index & ((1 << shift) - 1));
  const int64_t to = fm_operand_scale_row_offset(&p->to, group, row) +
                     fm_operand_scale_block_offset(&p->to, block);
  const int64_t from = fm_operand_scale_row_offset(&p->from, group, row) +
                       fm_operand_scale_block_offset(&p->from, block);
  const bool real = row < p->rows && block < p->blocks;
  if (p->scale_size == 4)
    ((uint32_t *)p->to.scales)[to] = real ? ((const uint32_t *)p->from.scales)[from] : 0;
  else if (p->scale_size == 2)
    ((uint16_t *)p->to.scales)[to] = real ? ((const uint16_t *)p->from.scales)[from] : 0;
  else
    ((uint8_t *)p->to.scales)[to] = real ? ((const uint8_t *)p->from.scales)[from] : 0;
}

extern const fm_kernel fm_gemm_pack_reference, fm_gemm_pack_gpu;
FM_DECLARE_CPU_KERNELS(fm_gemm_pack);

FM_END_C

#endif
