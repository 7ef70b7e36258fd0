/* The host's part: which problems the main loop takes, and how a tile shape covers one. */
#ifndef FM_GEMM_SM90_PLAN_CUH
#define FM_GEMM_SM90_PLAN_CUH

#include "gemm/sm90/tiling.cuh"

namespace fm_gemm_on_sm90 {

struct tile_shape {
  int rows, columns, blocks;
  bool can_pair, can_split;
};

/* What the operands lack, or NULL. */
const char *cannot_implement_operands(const fm_gemm_problem &p);

/* The most row tiles that the problem can have, whatever its groups' sizes. */
int64_t most_row_tiles(const fm_gemm_problem &p, int tile_rows);

plan plan_for(const fm_gemm_problem &p, tile_shape shape, int splits, const fm_exec *exec);

b_prefetch b_prefetch_of(const fm_gemm_problem &p, const plan &plan, int stage_boxes);

/* Fills in the TMA descriptors from the problem and the plan. */
fm_status make_tma_descs(call *c);

} // namespace fm_gemm_on_sm90

#endif
