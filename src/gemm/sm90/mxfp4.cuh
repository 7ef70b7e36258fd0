/* MXFP4 weights, widened in registers to e4m3. A K block's four scales become one factor,
 * applied in fp32, and four exponent drops, which are folded into the values. That is exact in e4m3
 * up to MOST_DROP. A row whose scales lie further apart takes one wgmma pass per scale. */
#ifndef FM_GEMM_SM90_MXFP4_CUH
#define FM_GEMM_SM90_MXFP4_CUH

#include "gemm/sm90/row_scales.cuh"
#include "sm90/wgmma_widths.cuh"

namespace fm_gemm_on_sm90 {

constexpr int BLOCK_CODES = BLOCK_K / FM_FP4_BLOCK;
constexpr uint32_t MOST_DROP = 11;
constexpr uint32_t EACH_BYTE = 0x01010101;

/* Unlike __byte_perm, keeps the bit of a selector that asks for a byte's sign in all 8 places. */
FM_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

FM_DEVICE uint32_t byte_of(uint32_t word, int i) { return permute_bytes(word, 0, 0x4440 + i); }

/* Widening gives -64 times the value, which puts 6 in e4m3's highest binade. */
constexpr float E4M3_UNIT = -1.0f / 64;

/* Sets this lane's part of row r, 0 or 1, from the 16 bytes at `codes`; to zeros unless `live`. */
FM_DEVICE void widen_to_e4m3(const uint8_t *codes, uint32_t drop, bool live, int r,
                             fm_mma_fragment &to) {
  const uint32_t small = live ? 0x6c686000 - drop * 0x08080800 : 0;
  const uint32_t large = live ? 0x7c787470 - drop * 0x08080808 : 0;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const uint32_t four = ((const uint16_t *)codes)[4 * half + fm_lane() % 4];
    const uint32_t positive = permute_bytes(0x40404040, 0x40404040, four);
    to.pairs[2 * half + r] = permute_bytes(small, large, four & 0x7777) + 2 * positive;
  }
}

/* The four scales of a row's block as `factor` times 2^-drop, with a drop in each byte. Where that
 * cannot be exact, `factor` is 0 and the bytes are the ue8m0 codes. */
struct alignas(8) folded_scales {
  uint32_t bytes;
  float factor;
};

FM_DEVICE uint32_t larger_bytes(uint32_t pairs, uint32_t codes) { /* one in each half */
  return __vimax3_u16x2(pairs, codes & 0x00ff00ff, permute_bytes(codes, 0, 0x4341));
}

FM_DEVICE uint32_t larger_half(uint32_t pair) { return max(pair & 0xffff, pair >> 16); }

/* Nonzero if a byte is past MOST_DROP. */
FM_DEVICE uint32_t too_far(uint32_t drops) {
  return (drops | (drops + (127 - MOST_DROP) * EACH_BYTE)) & 128 * EACH_BYTE;
}

FM_DEVICE folded_scales fold(uint32_t codes) {
  const uint32_t top = larger_half(larger_bytes(0, codes));
  const uint32_t drops = top * EACH_BYTE - codes;
  if (!too_far(drops) && top != FM_UE8M0_NAN)
    return {drops, widen_ue8m0(top) * E4M3_UNIT};
  return {codes, 0};
}

enum { ONE_FACTOR, FACTOR_FOR_EACH_ROW, PASSES };
constexpr int LEAST_ROWS_TO_SHARE = 32;

template <int COLUMNS> struct mxfp4_scales : raw_row_scales<COLUMNS, 2, 1> {
  using raw_row_scales<COLUMNS, 2, 1>::raw_row_scales;
  struct alignas(16) of_stage {
    folded_scales of_row[2][COLUMNS];
    int folding;
  };

  /* Tries one factor for all rows of each block. It is at most 1, so that its product with a scale
   * of a cannot overflow, and 0 if there is none. */
  __device__ __forceinline__ float share_factor(of_stage &to) const {
    uint32_t pairs = 0;
#pragma unroll
    for (const uint32_t codes : this->raw)
      pairs = larger_bytes(pairs, codes);
    const uint32_t top = __reduce_max_sync(0x55555555 << this->block(), larger_half(pairs));
    uint32_t refused = top > 127 + 6;
#pragma unroll
    for (int i = 0; i < this->EACH; i++) {
      const uint32_t drops =
          i * this->ROWS_AT_ONCE < this->rows_left ? top * EACH_BYTE - this->raw[i] : 0;
      to.of_row[this->block()][this->row(i)].bytes = drops;
      refused |= too_far(drops);
    }
    return fm_warp_any(refused) ? 0 : widen_ue8m0(top) * E4M3_UNIT;
  }

  __device__ __forceinline__ int fold_rows(of_stage &to) const {
    bool unfolded = false;
#pragma unroll
    for (int i = 0; i < this->EACH; i++) {
      const folded_scales scales = fold(this->raw[i]);
      to.of_row[this->block()][this->row(i)] = scales;
      unfolded |= scales.factor == 0;
    }
    return fm_warp_any(unfolded) ? PASSES : FACTOR_FOR_EACH_ROW;
  }
};

template <int ROWS, int COLUMNS>
struct mxfp4_tile_scales : tile_scales<ROWS, 2, mxfp4_scales<COLUMNS>> {
  using base = typename mxfp4_tile_scales::tile_scales;
  using base::base, base::a, base::b;

  /* Where scales underflow, a shared factor would make a result depend on other rows of b. */
  __device__ __forceinline__ void store(const call &c, int first_block,
                                        typename base::of_stage &to) {
    a.widen(c.plan.a);
    const float factor =
        ROWS >= LEAST_ROWS_TO_SHARE && !c.p.batch_invariant ? b.share_factor(to.b) : 0;
    int folding = ONE_FACTOR;
    if (factor == 0) {
      folding = b.fold_rows(to.b);
    } else {
#pragma unroll
      for (int block = 0; block < 2; block++) {
        const float of_block = fm_shuffle(factor, block);
#pragma unroll
        for (uint32_t &bits : a.bits[block])
          bits = fm_bits_of(fm_float_of(bits) * of_block);
      }
    }
    a.put(c.plan.last_block - first_block, to.a);
    if (fm_lane() == 0)
      to.b.folding = folding;
  }
};

/* Where the 16 bytes of a row's codes lie in a stage, for the 32 weights of that number. */
template <class T>
FM_DEVICE const uint8_t *codes_at(const typename T::stage_values &values, int row, int number) {
  constexpr int ACROSS = T::B_WIDTH / 16;
  return values.b[number / ACROSS] +
         (fm_swizzle<T::B_WIDTH>(row * T::B_WIDTH) ^ number % ACROSS * 16);
}

/* Keeps fragments from being computed after the fence that must precede their wgmma. */
template <int N> FM_DEVICE void fence_fragments(fm_mma_fragment (&fragments)[N]) {
#pragma unroll
  for (fm_mma_fragment &fragment : fragments)
#pragma unroll
    for (uint32_t &pair : fragment.pairs)
      asm volatile("" : "+r"(pair));
  fm_wgmma_fence();
}

/* A warp's 16 rows of one block, as wgmma's A fragments, and the factors of a lane's two rows. */
template <class T> struct widened_block {
  fm_mma_fragment fragments[BLOCK_CODES];
  float factors[2];

  /* A folded row is whole in pass 0 and absent from the others. */
  template <bool ALL_FOLDED>
  __device__ __forceinline__ void load(const typename T::shared_layout &shared, int stage, int row,
                                       int block, int pass = 0) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const folded_scales scales = shared.scales[stage].b.of_row[block][row + 8 * r];
      const bool folded = ALL_FOLDED || scales.factor != 0;
      factors[r] = folded ? (pass == 0 ? scales.factor : 0)
                          : fm_ue8m0_to_float(byte_of(scales.bytes, pass)) * E4M3_UNIT;
#pragma unroll
      for (int j = 0; j < BLOCK_CODES; j++)
        widen_to_e4m3(
            codes_at<T>(shared.values[stage], row, block * BLOCK_CODES + j) + 8 * r * T::B_WIDTH,
            folded ? byte_of(scales.bytes, j) : 0, pass == (folded ? 0 : j), r, fragments[j]);
    }
  }

  template <int VALUES>
  __device__ __forceinline__ void issue_wgmma(float (&partial)[VALUES],
                                              const typename T::stage_values &values, int block) {
    const fm_smem_desc<FM_BOX_BYTES> a(fm_shared_address(values.a[block]));
    fence_fragments(fragments);
#pragma unroll
    for (int i = 0; i < BLOCK_CODES; i++)
      fm_wgmma_rs_any_width<FM_E4M3>(partial, fragments[i], a.at(i * 32), i > 0);
    fm_wgmma_commit();
  }
};

} // namespace fm_gemm_on_sm90

#endif
