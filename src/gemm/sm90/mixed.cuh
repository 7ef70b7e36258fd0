/* Swapped tiles for 16-bit rows of a and 4-bit weights, which each warp widens in registers. One
 * instruction applies the part of a scale that is exact in 16 bits: a power of two for MXFP4, the
 * e4m3 scale of NVFP4, or int4's zero point. The rest is a factor, applied in fp32 after each
 * block. With few rows it is bound by memory bandwidth and by widening, and with many by the tensor
 * cores. */
#ifndef FM_GEMM_SM90_MIXED_CUH
#define FM_GEMM_SM90_MIXED_CUH

#include "gemm/sm90/mxfp4.cuh"
#include "gemm/sm90/swapped.cuh"

namespace fm_gemm_on_sm90 {

constexpr uint32_t MOST_BF16_DROP = 40;
/* An FP4 code's bits, put in the same fields of a bf16, are 2^-126 times its value. */
constexpr uint32_t UNDO_TINY = (127 + 126) * 0x00800080;
constexpr float NVFP4_UNIT = 256; /* so that bf16 holds 448 times 2^126 */
/* An int4 code is a subnormal number, which no single multiplier brings back to 1. */
template <fm_format A> constexpr float INT4_UNIT = A == FM_FORMAT_F16 ? 512 : 64;

template <fm_format A, fm_format B, int COLUMNS, int BLOCKS>
struct mixed_scales : raw_row_scales<COLUMNS, BLOCKS, 2> {
  struct of_stage {
    /* A word for each 32 weights. NVFP4 has two multipliers there, and MXFP4 one, or its scale if
     * the factor is 0. int4 has its addend, and above it the 16-bit scale of a small block. */
    uint4 operands[BLOCKS][COLUMNS];
    float factors[BLOCKS][COLUMNS];
    bool all_folded;
  };
  int group, first_column;

  __device__ __forceinline__ mixed_scales(const call &c, int group, int first_column)
      : mixed_scales::raw_row_scales(c, group, first_column), group(group),
        first_column(first_column) {}

  FM_DEVICE uint32_t nvfp4_multipliers(uint32_t two) {
    const uint32_t pair = fm_widen_pair(two);
    return fm_pack_bf16(fm_widen_f16((uint16_t)pair) * (0x1p126f / NVFP4_UNIT),
                        fm_widen_f16((uint16_t)(pair >> 16)) * (0x1p126f / NVFP4_UNIT));
  }

  __device__ __forceinline__ void store_int4(const call &c, int first_block, of_stage &to) const {
    const fm_operand_view &b = c.p.b;
#pragma unroll
    for (int i = 0; i < this->EACH; i++) {
      const uint32_t low = (uint32_t)this->raw[i];
      const float scale = b.scale_dtype == FM_F32    ? fm_float_of(low)
                          : b.scale_dtype == FM_BF16 ? fm_float_of(low << 16)
                                                     : fm_widen_f16((uint16_t)low);
      to.factors[this->block()][this->row(i)] = scale * INT4_UNIT<A>;
      uint32_t words[BLOCK_CODES];
#pragma unroll
      for (int j = 0; j < BLOCK_CODES; j++)
        words[j] = (uint32_t)(this->raw[i] >> 16 * (j * FM_FP4_BLOCK >> c.plan.rows.k_shift))
                       << 16 |
                   addend(8);
      to.operands[this->block()][this->row(i)] = {words[0], words[1], words[2], words[3]};
    }
    if (!fm_has_zero_points(&b))
      return;
#pragma unroll 4
    for (int i = 0; i < this->EACH * BLOCK_CODES; i++) {
      const int row = this->row(i / BLOCK_CODES), j = i % BLOCK_CODES;
      const int k = min((first_block + this->block()) * BLOCK_K + j * FM_FP4_BLOCK, c.p.k - 1);
      ((uint16_t *)&to.operands[this->block()][row])[2 * j] = addend(
          fm_zero_point(&b, group, min(first_column + row, c.p.n - 1), k >> c.plan.rows.k_shift));
    }
  }

  FM_DEVICE uint16_t addend(int zero_point) {
    const float value = (float)-zero_point / INT4_UNIT<A>;
    return A == FM_FORMAT_F16 ? fm_float_to_f16(value) : (uint16_t)(fm_bits_of(value) >> 16);
  }

  __device__ __forceinline__ void store(const call &c, int first_block, of_stage &to) const {
    if (B == FM_FORMAT_INT4)
      return store_int4(c, first_block, to);
    bool unfolded = false;
    const auto for_rows = [&](auto action) {
#pragma unroll
      for (int i = 0; i < this->EACH; i++)
        action((uint32_t)this->raw[i], (uint32_t)(this->raw[i] >> 32),
               to.operands[this->block()][this->row(i)], to.factors[this->block()][this->row(i)]);
    };
    if (c.p.b.nvfp4) {
      for_rows([&](uint32_t low, uint32_t high, uint4 &operands, float &factor) {
        operands = {nvfp4_multipliers(low), nvfp4_multipliers(low >> 16), nvfp4_multipliers(high),
                    nvfp4_multipliers(high >> 16)};
        factor = NVFP4_UNIT;
      });
    } else {
      for_rows([&](uint32_t codes, uint32_t, uint4 &operands, float &factor) {
        const folded_scales scales = fold(codes, MOST_BF16_DROP, 1);
        const auto word = [&](int j) {
          const uint32_t byte = byte_of(scales.bytes, j);
          return scales.factor == 0 ? byte : UNDO_TINY - byte * 0x00800080;
        };
        operands = {word(0), word(1), word(2), word(3)};
        factor = scales.factor;
        unfolded |= scales.factor == 0;
      });
    }
    unfolded = fm_warp_any(unfolded);
    if (fm_lane() == 0)
      to.all_folded = !unfolded;
  }
};

template <fm_format A, fm_format B, int ROWS, int CONSUMERS, int BLOCKS>
struct mixed : swapped<mixed<A, B, ROWS, CONSUMERS, BLOCKS>, A, B, ROWS, CONSUMERS, BLOCKS,
                       tile_scales<ROWS, BLOCKS, mixed_scales<A, B, CONSUMERS * PIECE, BLOCKS>>> {
  using base = typename mixed::swapped;
  using typename base::accumulators, typename base::state, typename base::shared_layout,
      typename base::stage_values;
  static constexpr fm_dtype TYPE = A == FM_FORMAT_F16 ? FM_F16 : FM_BF16;
  static constexpr int REGISTERS = ROWS == 128 ? 232 : 0;

  /* The two codes in this lane's byte of the word, under one half of `operands`. */
  FM_DEVICE uint32_t widen_pair(uint32_t word, uint32_t operands, int half) {
    uint32_t operand; /* in a form that ptxas folds into the instruction */
    if (B == FM_FORMAT_FP4 && half)
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }"
          : "=r"(operand)
          : "r"(operands));
    else
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }"
          : "=r"(operand)
          : "r"(operands));
    uint32_t pair;
    if constexpr (B == FM_FORMAT_FP4) {
      const uint32_t spread = permute_bytes(word << 4, word, 0xc480 + fm_lane() % 4 * 0x1111);
      asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(spread << 2 & 0x81c081c0), "r"(operand));
    } else {
      const uint32_t spread = fm_byte_perm(word, 0, fm_lane() % 4 * 0x1111) & 0x00f0000f;
      if constexpr (TYPE == FM_F16) /* by 2^15 and 2^11 */
        asm("fma.rn.f16x2 %0, %1, %2, %3;"
            : "=r"(pair)
            : "r"(spread), "r"(0x68007800), "r"(operand));
      else /* by 2^127 and 2^123 */
        asm("fma.rn.bf16x2 %0, %1, %2, %3;"
            : "=r"(pair)
            : "r"(spread), "r"(0x7d007f00), "r"(operand));
    }
    return pair;
  }

  /* The stage's 32 of K of that number, under the words of this lane's two rows. */
  FM_DEVICE void widen(fm_mma_fragment *fragments, const stage_values &values, int column,
                       int number, const uint32_t (&words)[2]) {
    uint4 codes[2];
#pragma unroll
    for (int r = 0; r < 2; r++)
      codes[r] = *(const uint4 *)(codes_at<mixed>(values, column, number) + 8 * r * mixed::B_WIDTH);
#pragma unroll
    for (int i = 0; i < 8; i++)
      fragments[i / 4].pairs[i % 4] = widen_pair((&codes[i % 2].x)[i / 2], words[i % 2], i / 4);
  }

  template <int COUNT>
  FM_DEVICE void multiply(accumulators &partial, fm_mma_fragment (&fragments)[COUNT],
                          const stage_values &values, int number, bool accumulates) {
    fence_fragments(fragments);
    const fm_smem_desc<FM_BOX_BYTES> a(fm_shared_address(values.a));
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      fm_wgmma_rs_any_width<TYPE>(
          partial, fragments[i],
          a.at((2 * number + i) / 4 * sizeof values.a[0] + (2 * number + i) % 4 * 32),
          accumulates || i > 0);
    fm_wgmma_commit();
  }

  FM_DEVICE void issue(accumulators &partial, const stage_values &values, int column, int number,
                       const uint32_t (&words)[2], bool accumulates) {
    fm_mma_fragment fragments[2];
    widen(fragments, values, column, number, words);
    multiply(partial, fragments, values, number, accumulates);
  }

  FM_DEVICE void promote(const call &c, accumulators &acc, accumulators &partial,
                         const float *of_rows, const float (&factors)[2]) {
    fm_wgmma_wait(partial);
    if (__builtin_expect(c.plan.a.data != nullptr, 0))
      return base::promote(acc, partial, of_rows, factors);
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++)
      acc[i] = fmaf(partial[i], factors[i / 2 % 2], acc[i]);
  }

  FM_DEVICE void multiply_block(const call &c, accumulators &acc, const shared_layout &shared,
                                int stage, int column, int block) {
    const auto &scales = shared.scales[stage];
    const uint4 *of_rows = &scales.b.operands[block][column];
    accumulators partial;
#pragma unroll
    for (int j = 0; j < BLOCK_CODES; j++)
      issue(partial, shared.values[stage], column, block * BLOCK_CODES + j,
            {(&of_rows[0].x)[j], (&of_rows[8].x)[j]}, j > 0);
    promote(c, acc, partial, scales.a[block],
            {scales.b.factors[block][column], scales.b.factors[block][column + 8]});
  }

  /* An MXFP4 row whose scales lie too far apart takes a pass for each. Any other is whole in pass
   * 0, and absent from the rest. */
  FM_DEVICE void multiply_pass(const call &c, accumulators &acc, const shared_layout &shared,
                               int stage, int column, int block, int pass) {
    const auto &scales = shared.scales[stage];
    const auto word = [&](int r, int j) {
      return (&scales.b.operands[block][column + 8 * r].x)[j];
    };
    const auto factor = [&](int r) { return scales.b.factors[block][column + 8 * r]; };
    accumulators partial;
#pragma unroll
    for (int j = 0; j < BLOCK_CODES; j++) {
      const auto multiplier = [&](int r) {
        return factor(r) ? (pass ? 0 : word(r, j)) : pass == j ? UNDO_TINY : 0;
      };
      issue(partial, shared.values[stage], column, block * BLOCK_CODES + j,
            {multiplier(0), multiplier(1)}, j > 0);
    }
    const auto of_pass = [&](int r) {
      return factor(r) ? (pass ? 0 : factor(r)) : fm_ue8m0_to_float((uint8_t)word(r, pass));
    };
    promote(c, acc, partial, scales.a[block], {of_pass(0), of_pass(1)});
  }

  /* For int4 in blocks of 32 or 64. */
  FM_DEVICE void multiply_small_block(const call &c, accumulators &acc, const shared_layout &shared,
                                      int stage, int column, int block, int j) {
    const auto &scales = shared.scales[stage];
    const auto word = [&](int r) { return (&scales.b.operands[block][column + 8 * r].x)[j]; };
    accumulators partial;
    issue(partial, shared.values[stage], column, block * BLOCK_CODES + j, {word(0), word(1)},
          false);
    const auto factor = [&](int r) {
      const uint16_t stored = (uint16_t)(word(r) >> 16);
      return INT4_UNIT<A> *
             (c.p.b.scale_dtype == FM_BF16 ? fm_bf16_to_float(stored) : fm_widen_f16(stored));
    };
    promote(c, acc, partial, scales.a[block], {factor(0), factor(1)});
  }

  FM_DEVICE bool is_usual(const call &c, const shared_layout &shared, int stage) {
    return B == FM_FORMAT_INT4 ? c.p.b.block_k >= BLOCK_K
                               : fm_warp_any(shared.scales[stage].b.all_folded);
  }

  FM_DEVICE void multiply_unusual(const call &c, accumulators &acc, const shared_layout &shared,
                                  int stage, int warp) {
#pragma unroll 1
    for (int i = 0; i < BLOCKS * BLOCK_CODES; i++)
      (B == FM_FORMAT_INT4 ? multiply_small_block : multiply_pass)(
          c, acc, shared, stage, base::column_of(warp), i / BLOCK_CODES, i % BLOCK_CODES);
  }

  FM_DEVICE void multiply_stage(const call &c, accumulators &acc, const shared_layout &shared,
                                int stage, int warp) {
    if (!is_usual(c, shared, stage))
      return multiply_unusual(c, acc, shared, stage, warp);
#pragma unroll
    for (int block = 0; block < BLOCKS; block++)
      multiply_block(c, acc, shared, stage, base::column_of(warp), block);
  }

  using block_fragments = fm_mma_fragment[2 * BLOCK_CODES];

  FM_DEVICE void widen_block(block_fragments &to, const shared_layout &shared, int stage,
                             int column) {
    const uint4 *of_rows = &shared.scales[stage].b.operands[0][column];
#pragma unroll
    for (int j = 0; j < BLOCK_CODES; j++)
      widen(&to[2 * j], shared.values[stage], column, j, {(&of_rows[0].x)[j], (&of_rows[8].x)[j]});
#pragma unroll
    for (fm_mma_fragment &fragment : to)
#pragma unroll
      for (uint32_t &pair : fragment.pairs)
        asm volatile("" : "+r"(pair));
  }

  /* Multiplies a stage while it widens the next, and returns whether that one is usual. */
  FM_DEVICE bool take_turn(const call &c, accumulators &acc, shared_layout &shared, state &at,
                           int column, block_fragments &now, block_fragments &next) {
    const int stage = at.pipeline.stage;
    const auto &scales = shared.scales[stage];
    accumulators partial;
    multiply(partial, now, shared.values[stage], 0, false);
    at.await_next(shared);
    widen_block(next, shared, at.pipeline.stage, column);
    const bool goes_on = is_usual(c, shared, at.pipeline.stage);
    promote(c, acc, partial, scales.a[0],
            {scales.b.factors[0][column], scales.b.factors[0][column + 8]});
    shared.empty[stage].arrive();
    return goes_on;
  }

  FM_DEVICE void mainloop(const call &c, accumulators &acc, shared_layout &shared, state &at,
                          const tile &t, int warp) {
    if constexpr (BLOCKS > 1) {
      base::mainloop(c, acc, shared, at, t, warp);
    } else {
      const int column = base::column_of(warp);
#pragma unroll
      for (float &sum : acc)
        sum = 0;
#pragma unroll 1
      for (int left = c.plan.own_steps(); left > 0; left--) {
        if (!is_usual(c, shared, at.pipeline.stage)) {
          multiply_unusual(c, acc, shared, at.pipeline.stage, warp);
          shared.empty[at.pipeline.stage].arrive();
          at.await_next(shared);
          continue;
        }
        block_fragments even, odd;
        widen_block(even, shared, at.pipeline.stage, column);
#pragma unroll 1
        while (take_turn(c, acc, shared, at, column, even, odd) && left > 1) {
          left--;
          if (!take_turn(c, acc, shared, at, column, odd, even) || left == 1)
            break;
          left--;
        }
      }
    }
  }

  FM_DEVICE void epilogue(const call &c, accumulators &acc, shared_layout &shared, const tile &t,
                          int warp) {
    if (B == FM_FORMAT_FP4 && c.p.b.nvfp4 && c.p.b.scales)
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const int column = t.first_column + fm_unhoisted(base::column_of(warp)) + 8 * r;
        const float global = fm_operand_scale(&c.p.b, t.group, min(column, c.p.n - 1), 0);
#pragma unroll
        for (int j = 0; j < ROWS / 4; j++)
          acc[j / 2 * 4 + 2 * r + j % 2] *= global;
      }
    base::epilogue(c, acc, shared, t, warp);
  }
};

} // namespace fm_gemm_on_sm90

#endif
