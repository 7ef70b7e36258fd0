/* FP4 by FP4 on Hopper, which has no such instruction. The rows of a are widened to bf16 in the
 * workspace, exactly, and then multiplied as any others. */
#include "core/arena.h"
#include "gemm/sm90/plan.cuh"
#include "gemm/sm90/widen.cuh"
#include "gpu/convert.cuh"
#include "gpu/divisor.cuh"
#include "gpu/launch.cuh"

namespace fm_gemm_on_sm90 {
namespace {

constexpr int THREADS = 256, EACH = 4; /* words of eight codes */

/* A word of a becomes a packet of `to`. */
__global__ __launch_bounds__(THREADS) void widen_rows(const __grid_constant__ fm_gemm_problem p,
                                                      fm_divisor words, fm_divisor32 rows,
                                                      int64_t count, fm_eight_wide *to) {
  const fm_operand_view &a = p.a;
  const int64_t first = (int64_t)blockIdx.x * (EACH * THREADS) + threadIdx.x;
  uint32_t codes[EACH], scales[EACH];
  bool wanted[EACH];
  fm_grid_dependency_sync();
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    int64_t number = min(first + i * THREADS, count - 1);
    const int word = (int)words.split(number);
    const int slab = rows.quotient((int)number), row = (int)number - slab * p.m;
    wanted[i] = first + i * THREADS < count &&
                (p.grouping != FM_GEMM_GROUP_COUNTS || row < fm_gemm_group_limit(&p, slab));
    const uint8_t *scale = a.nvfp4 ? a.fine.data + slab * a.fine.group_stride +
                                         row * a.fine.row_stride + word / 2 * a.fine.k_stride
                                   : (const uint8_t *)a.scales + slab * a.scale_group_stride +
                                         row * a.scale_row_stride + word / 4 * a.scale_k_stride;
    const auto *of_row = (const uint32_t *)(a.values + slab * a.group_stride + row * a.row_stride);
    codes[i] = wanted[i] ? of_row[word] : 0;
    scales[i] = wanted[i] ? *scale : 0;
  }
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const float fine = fm_widen_f16((uint16_t)fm_widen_pair(scales[i]));
    const uint32_t scale =
        a.nvfp4 ? fm_pack_bf16(fine, fine)
                : multiply_bf16(scale_as_pair(scales[i]), (127 - 2) * EXPONENT_OF_BOTH);
    fm_eight_wide wide = fm_widen_e2m1<FM_BF16>(codes[i]);
#pragma unroll
    for (uint32_t &pair : wide.word)
      pair = multiply_bf16(pair, scale);
    if (wanted[i])
      to[first + i * THREADS] = wide;
  }
}

int64_t words_of(const fm_gemm_problem &p) { return (int64_t)fm_gemm_slabs(&p) * p.m * (p.k / 8); }

/* NVFP4 keeps its global scale. */
fm_gemm_problem with_wide_rows(const fm_gemm_problem &p, fm_arena *arena) {
  fm_gemm_problem wide = p;
  if (!p.a.nvfp4) {
    wide.a = {};
    wide.a.block_rows = wide.a.block_k = FM_MAX_ROWS;
  }
  wide.a.nvfp4 = false;
  wide.a.format = FM_FORMAT_BF16;
  wide.a.values = (const uint8_t *)fm_arena_take(arena, words_of(p), sizeof(fm_eight_wide));
  wide.a.row_stride = 2 * (int64_t)p.k;
  wide.a.group_stride = p.m * wide.a.row_stride;
  return wide;
}

const char *cannot_implement(const void *problem) {
  const fm_gemm_problem &p = *(const fm_gemm_problem *)problem;
  if (!(p.a.nvfp4 && p.b.nvfp4) && !(is_mxfp4(p.a) && is_mxfp4(p.b) && p.k <= LONGEST_FOLDED))
    return "MXFP4 by MXFP4 with K of at most 2^15, or NVFP4 by NVFP4";
  if (p.k % 8 || p.chunks.signals || !fm_tma_can_address_3d(stack_of_a(p)))
    return "FP4 rows of a aligned to 16 bytes, with K a multiple of 8 and no chunk_signals";
  fm_arena counting = {};
  return cannot_implement_operands(with_wide_rows(p, &counting), MIXED_WIDTHS);
}

size_t workspace(const void *problem, const fm_exec *) {
  fm_arena counting = {};
  with_wide_rows(*(const fm_gemm_problem *)problem, &counting);
  return fm_arena_bytes(&counting);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_gemm_problem &p = *(const fm_gemm_problem *)problem;
  fm_arena arena = fm_arena_of(exec);
  const fm_gemm_problem wide = with_wide_rows(p, &arena);
  const fm_grid grid = {(unsigned)fm_ceil_div(words_of(p), EACH * THREADS), THREADS, 0, true};
  FM_TRY(fm_launch(widen_rows, grid, exec, p, fm_divisor::of(p.k / 8), fm_divisor32::of(p.m),
                   words_of(p), (fm_eight_wide *)wide.a.values));
  return run_mixed(wide, p.a.nvfp4 ? 1 : MXFP4_UNIT, exec);
}

} // namespace
} // namespace fm_gemm_on_sm90

const fm_kernel fm_gemm_fp4_rows_sm90 = {"gemm.sm90", FM_BACKEND_SM90,
                                         fm_gemm_on_sm90::cannot_implement,
                                         fm_gemm_on_sm90::workspace, fm_gemm_on_sm90::run};
