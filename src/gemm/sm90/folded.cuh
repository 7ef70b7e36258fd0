/* Swapped tiles for unscaled bf16 rows of a and FP4 weights. Each warp widens its weights in
 * registers, scales included, so the tensor cores keep the whole sum. They leave a scheduler about
 * one issue slot in three, which is enough for that from 144 rows on. With fewer it is bound by
 * widening. */
#ifndef FM_GEMM_SM90_FOLDED_CUH
#define FM_GEMM_SM90_FOLDED_CUH

#include "gemm/sm90/swapped.cuh"
#include "gemm/sm90/widen.cuh"

namespace fm_gemm_on_sm90 {

FM_DEVICE uint4 nvfp4_operands(uint64_t scales) {
  const auto low = (uint32_t)scales, high = (uint32_t)(scales >> 32);
  return {nvfp4_multipliers(low), nvfp4_multipliers(low >> 16), nvfp4_multipliers(high),
          nvfp4_multipliers(high >> 16)};
}

template <class Word> FM_DEVICE uint4 word_for_each(uint32_t codes, Word word) {
  return {word(byte_of(codes, 0)), word(byte_of(codes, 1)), word(byte_of(codes, 2)),
          word(byte_of(codes, 3))};
}

template <int COLUMNS, int BLOCKS> struct folded_weights : raw_row_scales<COLUMNS, BLOCKS, 2> {
  using raw_row_scales<COLUMNS, BLOCKS, 2>::raw_row_scales;
  struct of_stage {
    uint4 operands[BLOCKS][COLUMNS]; /* a word for each 32 weights */
    bool has_large;                  /* then those are the scales themselves */
  };

  __device__ __forceinline__ void store(const call &c, int, of_stage &to) const {
    const auto put = [&](auto operands) {
#pragma unroll
      for (int i = 0; i < this->EACH; i++)
        to.operands[this->block()][this->row(i)] = operands(this->raw[i]);
    };
    bool has_large = false;
    if (c.p.b.nvfp4) {
      put(nvfp4_operands);
    } else {
#pragma unroll
      for (const uint64_t codes : this->raw)
        has_large |= has_large_code((uint32_t)codes);
      has_large = fm_warp_any(has_large);
      if (__builtin_expect(has_large, 0))
        put([](uint64_t codes) { return word_for_each((uint32_t)codes, scale_as_pair); });
      else
        put([](uint64_t codes) { return word_for_each((uint32_t)codes, multiplier_of); });
    }
    if (fm_lane() == 0)
      to.has_large = has_large;
  }
};

template <int ROWS, int CONSUMERS, int BLOCKS>
struct folded
    : swapped<folded<ROWS, CONSUMERS, BLOCKS>, FM_FORMAT_BF16, FM_FORMAT_FP4, ROWS, CONSUMERS,
              BLOCKS, only_of_weights<folded_weights<CONSUMERS * PIECE, BLOCKS>>> {
  using base = typename folded::swapped;
  using typename base::accumulators, typename base::shared_layout;
  static constexpr fm_dtype TYPE = FM_BF16;
  static constexpr int REGISTERS = is_tall(ROWS) ? 224 : ROWS > 128 ? 200 : 0;
  static constexpr int STEPS = BLOCKS * BLOCK_CODES;

  FM_DEVICE uint32_t operands(const shared_layout &shared, int stage, int column, int step) {
    return (&shared.scales[stage].b.operands[step / BLOCK_CODES][column].x)[step % BLOCK_CODES];
  }

  template <int VALUES>
  FM_DEVICE void multiply_large(float (&acc)[VALUES], const shared_layout &shared, int stage,
                                int column) {
#pragma unroll 1
    for (int step = 0; step < STEPS; step++) {
      fm_mma_fragment fragments[2];
      widen<folded>(fragments, shared.values[stage], column, step,
                    {MXFP4_MULTIPLIER, MXFP4_MULTIPLIER});
#pragma unroll
      for (int i = 0; i < 8; i++) {
        uint32_t &pair = fragments[i / 4].pairs[i % 4];
        pair = multiply_bf16(pair, operands(shared, stage, column + i % 2 * 8, step));
      }
      multiply_widened<folded>(acc, fragments, shared.values[stage], step, true);
      fm_wgmma_wait(acc);
    }
  }

  template <int VALUES>
  FM_DEVICE void multiply_stage(const call &, float (&acc)[VALUES], const shared_layout &shared,
                                int stage, int warp) {
    const int column = base::column_of(warp);
    if (__builtin_expect(fm_warp_any(shared.scales[stage].b.has_large), 0))
      return multiply_large(acc, shared, stage, column);
#pragma unroll
    for (int first = 0; first < STEPS; first += 2) {
      fm_mma_fragment fragments[4];
      if (first >= 4) /* frees the registers of the last but one */
        fm_wgmma_wait_for_older();
#pragma unroll
      for (int step = first; step < first + 2; step++)
        widen<folded>(
            &fragments[step % 2 * 2], shared.values[stage], column, step,
            {operands(shared, stage, column, step), operands(shared, stage, column + 8, step)});
      multiply_widened<folded>(acc, fragments, shared.values[stage], first, true);
    }
    fm_wgmma_wait(acc);
  }

  template <class... Stage>
  FM_DEVICE void epilogue(const call &c, accumulators &acc, shared_layout &shared, const tile &t,
                          int warp, Stage... stage) {
    base::scale_columns(c, acc, t, warp, c.p.b.nvfp4 ? NVFP4_UNIT : MXFP4_UNIT);
    base::epilogue(c, acc, shared, t, warp, stage...);
  }
};

} // namespace fm_gemm_on_sm90

#endif
