/* MXFP4 weights, widened in registers to the type of a. A K block's four scales become one factor,
 * applied in fp32, and four exponent drops, which are folded into the values. That is exact in e4m3
 * up to MOST_DROP. A row whose scales lie further apart takes one wgmma pass per scale. */
#ifndef FM_GEMM_SM90_MXFP4_CUH
#define FM_GEMM_SM90_MXFP4_CUH

#include "gemm/sm90/tiling.cuh"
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

template <fm_format A> struct widening;

/* To -64 times the value, which puts 6 in e4m3's highest binade. */
template <> struct widening<FM_FORMAT_E4M3> {
  static constexpr fm_dtype TYPE = FM_E4M3;
  static constexpr int FRAGMENTS = 1; /* for 32 weights */
  static constexpr float UNIT = -1.0f / 64;

  /* Sets this lane's part of row r, 0 or 1, from the 16 bytes at `codes`; to zeros unless `live`.
   */
  FM_DEVICE void widen(const uint8_t *codes, uint32_t drop, bool live, int r, fm_mma_fragment *to) {
    const uint32_t small = live ? 0x6c686000 - drop * 0x08080800 : 0;
    const uint32_t large = live ? 0x7c787470 - drop * 0x08080808 : 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint32_t four = ((const uint16_t *)codes)[4 * half + fm_lane() % 4];
      const uint32_t positive = permute_bytes(0x40404040, 0x40404040, four);
      to->pairs[2 * half + r] = permute_bytes(small, large, four & 0x7777) + 2 * positive;
    }
  }
};

/* A code's bits, put in the same fields of a bf16, are 2^-126 times its value. */
template <> struct widening<FM_FORMAT_BF16> {
  static constexpr fm_dtype TYPE = FM_BF16;
  static constexpr int FRAGMENTS = 2;
  static constexpr float UNIT = 1;

  FM_DEVICE void widen(const uint8_t *codes, uint32_t drop, bool live, int r, fm_mma_fragment *to) {
    const uint32_t multiplier = live ? (127 + 126 - drop) * 0x00800080 : 0;
    const uint4 all = *(const uint4 *)codes;
    const uint32_t words[] = {all.x, all.y, all.z, all.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint32_t spread =
          permute_bytes(words[i] << 4, words[i], 0xc480 + fm_lane() % 4 * 0x1111);
      asm("mul.rn.bf16x2 %0, %1, %2;"
          : "=r"(to[i / 2].pairs[i % 2 * 2 + r])
          : "r"(spread << 2 & 0x81c081c0), "r"(multiplier));
    }
  }
};

template <fm_format A> FM_DEVICE folded_scales fold(uint32_t codes) {
  const uint32_t pairs = __vmaxu2(codes & 0x00ff00ff, permute_bytes(codes, 0, 0x4341));
  const uint32_t top = max(pairs & 0xffff, pairs >> 16);
  const uint32_t drops = top * EACH_BYTE - codes;
  const bool close = !((drops | (drops + (127 - MOST_DROP) * EACH_BYTE)) & 128 * EACH_BYTE);
  if (close && top != FM_UE8M0_NAN)
    return {drops, fm_float_of(max(top << 23, fm_bits_of(0x1p-127f))) * widening<A>::UNIT};
  return {codes, 0};
}

/* The producer's side, as in scales.cuh. A lane has one block of every ROWS_AT_ONCE-th row. Scales
 * past the end of a row repeat its last. */
template <class T> struct mxfp4_scales {
  static constexpr int ROWS_AT_ONCE = FM_WARP_SIZE / T::BLOCKS;
  static constexpr int EACH = T::COLUMNS / ROWS_AT_ONCE;
  const uint8_t *first_row;
  int rows_left;
  uint32_t codes[EACH];

  FM_DEVICE int64_t row_pitch(const fm_operand_view &b) {
    return b.tiled ? 1 << b.run_shift : b.scale_row_stride;
  }
  FM_DEVICE int64_t piece_pitch(const fm_operand_view &b) {
    return b.tiled ? b.scale_row_stride : PIECE * b.scale_row_stride;
  }

  __device__ __forceinline__ mxfp4_scales(const call &c, int group, int first_column)
      : first_row((const uint8_t *)c.p.b.scales + group * c.p.b.scale_group_stride +
                  (uint32_t)first_column / PIECE * piece_pitch(c.p.b) +
                  fm_lane() / T::BLOCKS * row_pitch(c.p.b)),
        rows_left(c.p.n - first_column - fm_lane() / T::BLOCKS) {}

  template <class Bits>
  __device__ __forceinline__ void fetch_as(const fm_operand_view &b, int code,
                                           uint32_t (&to)[EACH]) const {
    const uint8_t *piece = first_row + fm_operand_scale_block_offset(&b, code);
    const uint8_t *at = piece;
    const int left = fm_unhoisted(rows_left);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      to[i] = i * ROWS_AT_ONCE < left ? *(const Bits *)at : 0;
      at = (i + 1) * ROWS_AT_ONCE % PIECE ? at + ROWS_AT_ONCE * row_pitch(b)
                                          : piece += piece_pitch(b);
    }
  }

  __device__ __forceinline__ void fetch(const call &c, int first_block) {
    const int first = min(first_block + fm_lane() % T::BLOCKS, c.plan.last_block) * BLOCK_CODES;
    if (c.plan.codes_in_words)
      return fetch_as<uint32_t>(c.p.b, first, codes);
#pragma unroll
    for (uint32_t &word : codes)
      word = 0;
#pragma unroll 1
    for (int j = BLOCK_CODES - 1; j >= 0; j--) {
      uint32_t bytes[EACH];
      fetch_as<uint8_t>(c.p.b, min(first + j, (c.p.k - 1) / FM_FP4_BLOCK), bytes);
#pragma unroll
      for (int i = 0; i < EACH; i++)
        codes[i] = codes[i] << 8 | bytes[i];
    }
  }

  __device__ __forceinline__ void store(const call &, int, typename T::stage_scales &to) const {
    bool unfolded = false;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const folded_scales scales = fold<T::A>(codes[i]);
      to.b.of_row[fm_lane() % T::BLOCKS][i * ROWS_AT_ONCE + fm_lane() / T::BLOCKS] = scales;
      unfolded |= scales.factor == 0;
    }
    unfolded = fm_warp_any(unfolded);
    if (fm_lane() == 0)
      to.b.all_folded = !unfolded;
  }
};

/* A warp's 16 rows of one block, as wgmma's A fragments, and the factors of a lane's two rows. */
template <class T> struct widened_block {
  using format = widening<T::A>;
  fm_mma_fragment fragments[BLOCK_CODES * format::FRAGMENTS];
  float factors[2];

  /* A folded row is whole in pass 0 and absent from the others. */
  template <bool ALL_FOLDED>
  __device__ __forceinline__ void load(const typename T::shared_layout &shared, int stage, int row,
                                       int block, int pass = 0) {
    constexpr int CODE_BYTES = FM_FP4_BLOCK / 2;
    const uint32_t start = fm_swizzle<FM_BOX_BYTES>(row * FM_BOX_BYTES);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const folded_scales scales = shared.scales[stage].b.of_row[block][row + 8 * r];
      const bool folded = ALL_FOLDED || scales.factor != 0;
      factors[r] = folded ? (pass == 0 ? scales.factor : 0)
                          : fm_ue8m0_to_float(byte_of(scales.bytes, pass)) * format::UNIT;
#pragma unroll
      for (int j = 0; j < BLOCK_CODES; j++) {
        const uint32_t byte = start ^ (block * BLOCK_CODES + j) * CODE_BYTES;
        format::widen(shared.values[stage].b[0] + byte + 8 * r * FM_BOX_BYTES,
                      folded ? byte_of(scales.bytes, j) : 0, pass == (folded ? 0 : j), r,
                      &fragments[j * format::FRAGMENTS]);
      }
    }
  }

  template <int VALUES>
  __device__ __forceinline__ void issue_wgmma(float (&partial)[VALUES],
                                              const typename T::stage_values &values, int block) {
    const fm_smem_desc<FM_BOX_BYTES> a(fm_shared_address(values.a[block * format::FRAGMENTS]));
#pragma unroll
    for (fm_mma_fragment &fragment : fragments)
#pragma unroll
      for (uint32_t &pair : fragment.pairs)
        asm volatile("" : "+r"(pair)); /* computed before the fence */
    fm_wgmma_fence();
#pragma unroll
    for (int i = 0; i < (int)FM_COUNT(fragments); i++)
      fm_wgmma_rs_any_width<format::TYPE>(partial, fragments[i],
                                          a.at(i / 4 * sizeof values.a[0] + i % 4 * 32), i > 0);
    fm_wgmma_commit();
  }
};

} // namespace fm_gemm_on_sm90

#endif
