/* A task packs a row of tiles, reading each row in order. Bound by memory bandwidth. */
#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "gemm/pack.h"

static void pack_row(const fm_pack_problem *p, int64_t group, int64_t row) {
  for (int64_t byte = 0; byte < p->row_bytes; byte += FM_GEMM_TILE_ROW_BYTES) {
    uint8_t *to = fm_pack_values_at(p, group, row, byte);
    const int64_t left = row < p->rows ? p->row_bytes - byte : 0;
    if (left >= FM_GEMM_TILE_ROW_BYTES) {
      memcpy(to, fm_operand_values_at(&p->from, group, row, byte), FM_GEMM_TILE_ROW_BYTES);
      continue;
    }
    memset(to, 0, FM_GEMM_TILE_ROW_BYTES);
    if (left)
      memcpy(to, fm_operand_values_at(&p->from, group, row, byte), (size_t)left);
  }
}

static void pack_tile_row(const void *problem, int64_t task, int64_t worker) {
  (void)worker;
  const fm_pack_problem *p = problem;
  const int64_t group = task / p->tiles_down;
  const int64_t tile_row = task % p->tiles_down;
  for (int64_t i = 0; i < FM_GEMM_TILE_ROWS; i++)
    pack_row(p, group, tile_row * FM_GEMM_TILE_ROWS + i);
  for (int64_t index = 0; index < p->scale_count; index++)
    fm_pack_scale(p, group, tile_row, index);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_pack_problem *p = problem;
  fm_parallel_for(exec, p->groups * p->tiles_down, pack_tile_row, p);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_gemm_pack) = {
    .name = FM_ISA_KERNEL_NAME("gemm_pack"), .backend = FM_ISA_BACKEND, .run = run};
