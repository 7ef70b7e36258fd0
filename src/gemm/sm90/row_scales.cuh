/* How a producer warp fetches the scales of 4-bit weights, of which each row has its own. */
#ifndef FM_GEMM_SM90_ROW_SCALES_CUH
#define FM_GEMM_SM90_ROW_SCALES_CUH

#include "gemm/sm90/scales.cuh"

namespace fm_gemm_on_sm90 {

/* A lane has one block of every ROWS_AT_ONCE-th row: up to WORDS of its scales, as they are stored.
 * Scales past the end of a row repeat its last. */
template <int COLUMNS, int BLOCKS, int WORDS> struct raw_row_scales {
  static constexpr int ROWS_AT_ONCE = FM_WARP_SIZE / BLOCKS;
  static constexpr int EACH = COLUMNS / ROWS_AT_ONCE;
  using bits = std::conditional_t<WORDS == 1, uint32_t, uint64_t>;
  const char *first_row;
  int rows_left;
  bits raw[EACH];

  FM_DEVICE int block() { return fm_lane() % BLOCKS; }
  FM_DEVICE int row(int i) { return i * ROWS_AT_ONCE + fm_lane() / BLOCKS; }

  __device__ __forceinline__ raw_row_scales(const call &c, int group, int first_column)
      : first_row(c.plan.rows.data + group * c.plan.rows.group_pitch +
                  (uint32_t)first_column / PIECE * c.plan.rows.piece_pitch +
                  row(0) * c.plan.rows.row_pitch),
        rows_left(c.p.n - first_column - row(0)) {}

  /* Calls take(i, what row i has from that scale on). */
  template <class Bits, class Take>
  __device__ __forceinline__ void fetch_as(const row_scale_layout &layout, int scale,
                                           Take take) const {
    const char *piece = first_row + offset_of_scale(layout, scale);
    const char *at = piece;
    const int left = fm_unhoisted(rows_left);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      take(i, i * ROWS_AT_ONCE < left ? *(const Bits *)at : 0);
      at = (i + 1) *ROWS_AT_ONCE % PIECE ? at + ROWS_AT_ONCE *layout.row_pitch
                                         : piece += layout.piece_pitch;
    }
  }

  __device__ __forceinline__ void fetch(const call &c, int first_block) {
    const row_scale_layout &layout = c.plan.rows;
    const int first = min(first_block + block(), c.plan.last_block) * BLOCK_K >> layout.k_shift;
    const auto keep = [&](int i, bits word) { raw[i] = word; };
    if (WORDS > 1 && layout.word_bytes == 8)
      return fetch_as<bits>(layout, first, keep);
    if (layout.word_bytes == 4)
      return fetch_as<uint32_t>(layout, first, keep);
    if (WORDS > 1 && layout.word_bytes == 2)
      return fetch_as<uint16_t>(layout, first, keep);
#pragma unroll
    for (bits &word : raw)
      word = 0;
#pragma unroll 1
    for (int j = (BLOCK_K - 1) >> layout.k_shift; j >= 0; j--) {
      const int scale = min(first + j, (c.p.k - 1) >> layout.k_shift);
      const auto append = [&](int i, bits one) { raw[i] = raw[i] << 8 * layout.size | one; };
      if (WORDS > 1 && layout.size == 2)
        fetch_as<uint16_t>(layout, scale, append);
      else
        fetch_as<uint8_t>(layout, scale, append);
    }
  }
};

} // namespace fm_gemm_on_sm90

#endif
