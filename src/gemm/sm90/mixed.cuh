/* Swapped tiles for 16-bit rows of a and 4-bit weights whose scales cannot go into the widened
 * values: int4, and FP4 where a has scales or K is long. One instruction applies int4's zero point
 * or NVFP4's e4m3 scale. The rest is a factor, applied in fp32 after each block. With few rows it
 * is bound by memory bandwidth and by widening, and with many by the tensor cores. */
#ifndef FM_GEMM_SM90_MIXED_CUH
#define FM_GEMM_SM90_MIXED_CUH

#include "gemm/sm90/folded.cuh"

namespace fm_gemm_on_sm90 {

template <fm_dtype TYPE, fm_format B, int COLUMNS, int BLOCKS>
struct mixed_scales : raw_row_scales<COLUMNS, BLOCKS, 2> {
  struct of_stage {
    /* A word for each 32 weights. NVFP4 has two multipliers there, and MXFP4 its scale. int4 has
     * its addend, and above it the 16-bit scale of a small block. */
    uint4 operands[BLOCKS][COLUMNS];
    float factors[BLOCKS][COLUMNS]; /* of int4's large blocks */
  };
  int group, first_column;

  __device__ __forceinline__ mixed_scales(const call &c, int group, int first_column)
      : mixed_scales::raw_row_scales(c, group, first_column), group(group),
        first_column(first_column) {}

  __device__ __forceinline__ void store_int4(const call &c, int first_block, of_stage &to) const {
    const fm_operand_view &b = c.p.b;
    if (b.block_k >= BLOCK_K) {
      const uint32_t addend = int4_addend<TYPE>(8);
#pragma unroll
      for (int i = 0; i < this->EACH; i++) {
        const auto low = (uint32_t)this->raw[i];
        to.factors[this->block()][this->row(i)] =
            INT4_UNIT<TYPE> * (b.scale_dtype == FM_F32 ? fm_float_of(low) : widen_half(c, low));
        to.operands[this->block()][this->row(i)].x = addend;
      }
    } else {
#pragma unroll
      for (int i = 0; i < this->EACH; i++) {
        uint32_t words[BLOCK_CODES];
#pragma unroll
        for (int j = 0; j < BLOCK_CODES; j++)
          words[j] = (uint32_t)(this->raw[i] >> 16 * (j * FM_FP4_BLOCK >> c.plan.rows.k_shift))
                         << 16 |
                     int4_addend<TYPE>(8);
        to.operands[this->block()][this->row(i)] = {words[0], words[1], words[2], words[3]};
      }
    }
    if (!fm_has_zero_points(&b))
      return;
#pragma unroll 1
    for (int j = 0; j < (b.block_k >= BLOCK_K ? 1 : BLOCK_CODES); j++) {
      const int k = min((first_block + this->block()) * BLOCK_K + j * FM_FP4_BLOCK, c.p.k - 1);
#pragma unroll 4
      for (int i = 0; i < this->EACH; i++)
        ((uint16_t *)&to.operands[this->block()][this->row(i)])[2 * j] =
            int4_addend<TYPE>(fm_zero_point(&b, group, min(first_column + this->row(i), c.p.n - 1),
                                            k >> c.plan.rows.k_shift));
    }
  }

  FM_DEVICE float widen_half(const call &c, uint32_t bits) {
    return c.p.b.scale_dtype == FM_BF16 ? fm_float_of(bits << 16) : fm_widen_f16((uint16_t)bits);
  }

  __device__ __forceinline__ void store(const call &c, int first_block, of_stage &to) const {
    if constexpr (B == FM_FORMAT_INT4)
      store_int4(c, first_block, to);
    else
#pragma unroll
      for (int i = 0; i < this->EACH; i++)
        to.operands[this->block()][this->row(i)] =
            c.p.b.nvfp4 ? nvfp4_operands(this->raw[i])
                        : word_for_each((uint32_t)this->raw[i], scale_as_pair);
  }
};

template <fm_format A> constexpr fm_dtype HALF_TYPE = A == FM_FORMAT_F16 ? FM_F16 : FM_BF16;

template <int ROWS, int BLOCKS, bool SCALED, class Weights>
using scales_if =
    std::conditional_t<SCALED, tile_scales<ROWS, BLOCKS, Weights>, only_of_weights<Weights>>;

/* If SCALED, a may have scales. */
template <fm_format A, fm_format B, int ROWS, int CONSUMERS, int BLOCKS, bool SCALED = false>
struct mixed : swapped<mixed<A, B, ROWS, CONSUMERS, BLOCKS, SCALED>, A, B, ROWS, CONSUMERS, BLOCKS,
                       scales_if<ROWS, BLOCKS, SCALED,
                                 mixed_scales<HALF_TYPE<A>, B, CONSUMERS * PIECE, BLOCKS>>> {
  using base = typename mixed::swapped;
  using typename base::accumulators, typename base::shared_layout;
  static constexpr fm_dtype TYPE = HALF_TYPE<A>;
  static constexpr int REGISTERS = ROWS > 128 ? 232 : ROWS == 128 ? 216 : 0;

  template <int VALUES>
  FM_DEVICE void promote(float (&acc)[VALUES], float (&partial)[VALUES],
                         const typename base::stage_scales &scales, int block,
                         const float (&factors)[2]) {
    fm_wgmma_wait(partial);
    if constexpr (SCALED) {
      base::promote(acc, partial, scales.a[block], factors);
    } else {
#pragma unroll
      for (int i = 0; i < VALUES; i++)
        acc[i] = fmaf(partial[i], factors[i / 2 % 2], acc[i]);
    }
  }

  template <int VALUES>
  FM_DEVICE void multiply_block(float (&acc)[VALUES], const shared_layout &shared, int stage,
                                int column, int block) {
    const auto &scales = shared.scales[stage];
    const uint4 *of_rows = &scales.b.operands[block][column];
    float partial[VALUES];
#pragma unroll
    for (int first = 0; first < BLOCK_CODES; first += 2) {
      fm_mma_fragment fragments[4];
#pragma unroll
      for (int j = first; j < first + 2; j++) {
        const int word = B == FM_FORMAT_INT4 ? 0 : j;
        widen<mixed>(&fragments[j % 2 * 2], shared.values[stage], column, block * BLOCK_CODES + j,
                     {(&of_rows[0].x)[word], (&of_rows[8].x)[word]});
      }
      multiply_widened<mixed>(partial, fragments, shared.values[stage], block * BLOCK_CODES + first,
                              first > 0);
    }
    const auto factor = [&](int r) {
      return B == FM_FORMAT_INT4 ? scales.b.factors[block][column + 8 * r] : NVFP4_UNIT;
    };
    promote(acc, partial, scales, block, {factor(0), factor(1)});
  }

  /* For MXFP4, and for int4 in blocks of 32 or 64. */
  template <int VALUES>
  FM_DEVICE void multiply_step(const call &c, float (&acc)[VALUES], const shared_layout &shared,
                               int stage, int column, int step) {
    const auto &scales = shared.scales[stage];
    const auto word = [&](int r) {
      return (&scales.b.operands[step / BLOCK_CODES][column + 8 * r].x)[step % BLOCK_CODES];
    };
    const auto operands = [&](int r) {
      return B == FM_FORMAT_INT4 ? word(r) : (127 + 126) * EXPONENT_OF_BOTH;
    };
    float partial[VALUES];
    fm_mma_fragment fragments[2];
    widen<mixed>(fragments, shared.values[stage], column, step, {operands(0), operands(1)});
    multiply_widened<mixed>(partial, fragments, shared.values[stage], step, false);
    const auto factor = [&](int r) {
      return B == FM_FORMAT_FP4
                 ? fm_float_of(word(r) << 16)
                 : INT4_UNIT<TYPE> * mixed_scales<TYPE, B, PIECE, 1>::widen_half(c, word(r) >> 16);
    };
    promote(acc, partial, scales, step / BLOCK_CODES, {factor(0), factor(1)});
  }

  template <int VALUES>
  FM_DEVICE void multiply_stage(const call &c, float (&acc)[VALUES], const shared_layout &shared,
                                int stage, int warp) {
    const int column = base::column_of(warp);
    if (B == FM_FORMAT_INT4 ? c.p.b.block_k >= BLOCK_K : c.p.b.nvfp4) {
#pragma unroll
      for (int block = 0; block < BLOCKS; block++)
        multiply_block(acc, shared, stage, column, block);
    } else {
#pragma unroll 1
      for (int step = 0; step < BLOCKS * BLOCK_CODES; step++)
        multiply_step(c, acc, shared, stage, column, step);
    }
  }

  FM_DEVICE void epilogue(const call &c, accumulators &acc, shared_layout &shared, const tile &t,
                          int warp) {
    if (B == FM_FORMAT_FP4)
      base::scale_columns(c, acc, t, warp, 1);
    base::epilogue(c, acc, shared, t, warp);
  }
};

} // namespace fm_gemm_on_sm90

#endif
