/* The host's part: which problems the main loop takes, and how a tile shape covers one. */
#ifndef FM_GEMM_SM90_PLAN_CUH
#define FM_GEMM_SM90_PLAN_CUH

#include "gemm/sm90/tiling.cuh"

#include <initializer_list>

namespace fm_gemm_on_sm90 {

struct tile_shape {
  int rows, columns, blocks;
  bool can_pair, can_split;
};

/* A tiling's build. Times are microseconds on an H200. */
struct candidate {
  tile_shape shape;
  fm_status (*launch)(const fm_gemm_problem &, const plan &, const fm_exec *);
  float block_time; /* for BLOCK_K of one tile, where memory keeps up */
  float store_time;
};

/* Runs the fastest of them and of one_wave.cuh's shapes, by a cost model. The sums are in that
 * unit. */
fm_status run_fastest(const fm_gemm_problem &p, std::initializer_list<candidate> candidates,
                      const fm_exec *exec, float unit = 1);

fm_status run_mxfp4(const fm_gemm_problem &p, const fm_exec *exec);

/* For 16-bit rows of a. The second is for those that fold their scales into FP4 weights, whose sums
 * the tensor cores truncate, by up to 2^-22 for each 16 terms. */
fm_status run_mixed(const fm_gemm_problem &p, float unit, const fm_exec *exec);
fm_status run_folded(const fm_gemm_problem &p, float unit, const fm_exec *exec);
constexpr int LONGEST_FOLDED = 1 << 15;

bool is_mxfp4(const fm_operand_view &x);

/* The tilings that can take the operands' formats and scales. */
enum tiling_family { NO_TILING, WHOLE_BLOCKS, FINE_BLOCKS, MIXED_WIDTHS };
tiling_family family_of(const fm_gemm_problem &p);

/* What the operands lack for that family, or NULL. */
const char *cannot_implement_operands(const fm_gemm_problem &p, tiling_family family);

fm_stack stack_of_a(const fm_gemm_problem &p);
fm_stack stack_of_b(const fm_gemm_problem &p);
scale_layout layout_of_scales(const fm_operand_view &x, int block = BLOCK_K);

/* The most row tiles that the problem can have, whatever its groups' sizes. */
int64_t most_row_tiles(const fm_gemm_problem &p, int tile_rows);

plan plan_for(const fm_gemm_problem &p, tile_shape shape, int splits, const fm_exec *exec);

b_prefetch b_prefetch_of(const fm_gemm_problem &p, const plan &plan, int stage_bytes);

/* Fills in the TMA descriptors from the problem and the plan. */
fm_status make_tma_descs(call *c, int b_width);

} // namespace fm_gemm_on_sm90

#endif
