/* The layer's first product on Hopper: the widest tiling of gemm/sm90, with SwiGLU and quantization
 * as its epilogue. A tile's 256 columns are 128 gates and their ups, so a thread's accumulators
 * hold matching pairs, and four lanes hold a row's whole block of 128. Bound by the tensor cores,
 * and in the epilogue by the SFUs' exponentials and reciprocals. */
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/wide.cuh"
#include "gpu/convert.cuh"
#include "moe/fused.h"
#include "moe/gate.cuh"
#include "quant/quantize.h"

namespace {

using namespace fm_gemm_on_sm90;

constexpr int CHUNK_BYTES = 16;
constexpr int ROW_CHUNKS = FM_BOX_BYTES / CHUNK_BYTES;
constexpr int ROWS_AT_ONCE = FM_WARP_SIZE / ROW_CHUNKS;
/* With fewer rows in a group, the narrow tiles are faster. */
constexpr int LEAST_ROWS = 65;

struct gated : widest {
  static constexpr int VALUES = FM_ACTIVATION_BLOCK / 4; /* of one row, in a thread */
  static_assert(COLUMNS == 2 * FM_ACTIVATION_BLOCK && FM_BOX_BYTES == FM_ACTIVATION_BLOCK);

  /* Stages the codes of this thread's row `r`, 0 or 1, and returns their scale. */
  FM_DEVICE float encode_row(const fm_swiglu_problem &p, const accumulators &acc, int r,
                             uint8_t *staging) {
    const auto rounded = [&](int i) {
      return fm_float_of(fm_pack_bf16(0, acc[i / 2 * 4 + 2 * r + i % 2]));
    };
    fm_lane_floats<VALUES> values;
    float ups[VALUES];
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      values.at[i] = rounded(i);
      ups[i] = rounded(VALUES + i);
    }
    if (p.gating.limit < INFINITY) {
#pragma unroll
      for (int i = 0; i < VALUES; i++)
        fm_clamp_to_limit(p.gating, values.at[i], ups[i]);
    }
#pragma unroll
    for (int i = 0; i < VALUES; i++)
      values.at[i] = fm_gate_unclamped(p.gating, values.at[i], ups[i]);
    const float scale =
        fm_quantize_scale(fm_warp_reduce(values.largest_finite(), fm_maximum{}, 4), p.power_of_two);
    const auto codes = values.to_e4m3(1.0f / scale);
    const uint32_t first =
        fm_swizzle<FM_BOX_BYTES>((fm_lane() / 4 + 8 * r) * FM_BOX_BYTES + fm_lane() % 4 * 4);
#pragma unroll
    for (int chunk = 0; chunk < ROW_CHUNKS; chunk++)
      *(uint32_t *)&staging[first ^ chunk * CHUNK_BYTES] = codes.word[chunk];
    return scale;
  }

  /* Word q of a staged chunk has its columns 2 q, 2 q + 1, 2 q + 8 and 2 q + 9. */
  FM_DEVICE uint4 in_order(uint4 chunk) {
    return {__byte_perm(chunk.x, chunk.y, 0x5410), __byte_perm(chunk.z, chunk.w, 0x5410),
            __byte_perm(chunk.x, chunk.y, 0x7632), __byte_perm(chunk.z, chunk.w, 0x7632)};
  }

  FM_DEVICE void epilogue(const call &, const accumulators &acc, shared_layout &shared,
                          const tile &t, int warp, const fm_swiglu_problem &p) {
    const uint32_t rows = fm_uniform(rows_of_warp(t, warp));
    if (!rows)
      return;
    const int first_row = t.first_row + warp * WARP_ROWS;
    const int first_column = t.first_column;
    uint8_t *staging = shared.staging[warp];
    fm_warp_sync();
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const float scale = encode_row(p, acc, r, staging);
      const int row = fm_lane() / 4 + 8 * r;
      if (fm_lane() % 4 == 0 && rows >> row & 1)
        ((float *)
             p.scales.data)[(first_row + row) * p.scales.stride[1] +
                            (uint32_t)first_column / FM_ACTIVATION_BLOCK * p.scales.stride[2]] =
            scale;
    }
    fm_warp_sync();
    const int byte = fm_lane() % ROW_CHUNKS * CHUNK_BYTES;
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i += ROWS_AT_ONCE) {
      const int row = i + fm_lane() / ROW_CHUNKS;
      const uint4 chunk =
          *(const uint4 *)&staging[fm_swizzle<FM_BOX_BYTES>(row * FM_BOX_BYTES + byte)];
      if (rows >> row & 1)
        *(uint4 *)((uint8_t *)p.out.data + (first_row + row) * p.out.stride[1] + first_column +
                   byte) = in_order(chunk);
    }
  }
};

const char *cannot_implement(const void *problem) {
  const auto &[gemm, swiglu] = *(const fm_gemm_swiglu_problem *)problem;
  if (gemm.a.format != FM_FORMAT_E4M3 || gemm.b.format != FM_FORMAT_E4M3 ||
      gemm.b.block_rows < PIECE)
    return "e4m3 by e4m3 in blocks";
  if (gemm.bias.dtype != FM_DTYPE_NONE || swiglu.interleaved)
    return "no bias, and all gates ahead of the ups";
  if (swiglu.width % FM_ACTIVATION_BLOCK)
    return "I in whole blocks";
  if (gemm.expected_rows < LEAST_ROWS)
    return "many rows in a group";
  return cannot_implement_operands(gemm, WHOLE_BLOCKS);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const auto &[gemm, swiglu] = *(const fm_gemm_swiglu_problem *)problem;
  plan plan = plan_for(gemm, SHAPE<gated>, 1, exec);
  plan.column_pitch = FM_ACTIVATION_BLOCK;
  plan.upper_half = swiglu.width;
  plan.use_tma_store = false;
  return launch<gated>(gemm, plan, exec, swiglu);
}

} // namespace

const fm_kernel fm_gemm_swiglu_sm90 = {"gemm_swiglu.sm90", FM_BACKEND_SM90, cannot_implement,
                                       nullptr, run};
