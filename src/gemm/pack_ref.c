/* The definition of packing weights. */
#include "gemm/pack.h"

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_pack_problem *p = problem;
  for (int64_t group = 0; group < p->groups; group++) {
    for (int64_t row = 0; row < p->tiles_down * FM_GEMM_TILE_ROWS; row++, fm_checkpoint())
      for (int64_t byte = 0; byte < p->tiles_across * FM_GEMM_TILE_ROW_BYTES; byte++)
        *fm_pack_values_at(p, group, row, byte) =
            row < p->rows && byte < p->row_bytes ? *fm_operand_values_at(&p->from, group, row, byte)
                                                 : 0;
    for (int64_t tile_row = 0; tile_row < p->tiles_down; tile_row++)
      for (int64_t index = 0; index < p->scale_count; index++)
        fm_pack_scale(p, group, tile_row, index);
  }
  return FM_OK;
}

const fm_kernel fm_gemm_pack_reference = {
    .name = "gemm_pack.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
