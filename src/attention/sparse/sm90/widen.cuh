/* Where a warp's codes and scales land in its rows of a half's panels, and how it widens them to
 * bf16 there. FP8 codes are in panels 0 and 2, FP4 codes in panel 0, and scales in panel 1. */
#ifndef FM_ATTENTION_SPARSE_SM90_WIDEN_CUH
#define FM_ATTENTION_SPARSE_SM90_WIDEN_CUH

#include "attention/sparse/sm90/stages.cuh"
#include "kv_cache/cache.cuh"

namespace {

/* Odd rows swap their two runs of 64 codes, so that a half-warp reads all the banks. */
FM_DEVICE uint32_t code_offset(int i, int byte, uint32_t panel = 0) {
  const uint32_t at = panel + (warp_first_row() + line_row(0)) * WIDTH + byte;
  return (at ^ (at >> 1 & 64)) + 4 * i * WIDTH;
}
/* Likewise for a warp's words of FP4. */
FM_DEVICE uint32_t fp4_offset(int i, int byte, uint32_t panel = 0) {
  const uint32_t at = panel + (warp_first_row() + line_row(0)) * WIDTH + byte;
  return (at ^ (at >> 2 & 96)) + 4 * i * WIDTH;
}
template <int BYTES = 8> FM_DEVICE uint32_t scales_offset(int row) {
  return PANEL_BYTES + (warp_first_row() + row) * WIDTH + row * BYTES % WIDTH;
}

/* Two ue8m0 scales, in the low bytes of a word's halves, as a pair of bf16. */
FM_DEVICE uint32_t widen_exponents(uint32_t exponents) {
  uint32_t pair; /* the max makes 0 into 2^-127, and the fma 255 into NaN */
  asm("{ .reg .b32 x; max.bf16x2 x, %1, %2; fma.rn.bf16x2 %0, x, %3, x; }"
      : "=r"(pair)
      : "r"(exponents << 7), "r"(0x00400040), "r"(0));
  return pair;
}

/* Scales in bf16, two at once, where the products are exact. */
FM_DEVICE fm_kv_packet times(fm_kv_packet wide, uint32_t scale_twice) {
#pragma unroll
  for (uint32_t &pair : wide.word)
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(scale_twice));
  return wide;
}

FM_DEVICE uint32_t twice(uint32_t pair, int which) {
  return fm_byte_perm(pair, 0, which ? 0x3232 : 0x1010);
}

/* The FP8 rows that a kernel takes apart. V4's end in a panel of bf16. */
enum fp8_scaling { BY_F32, BY_64, BY_32 };

template <fp8_scaling SCALING> FM_DEVICE void widen_fp8(uint8_t *panels, int half) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint2 scales = *(const uint2 *)&panels[scales_offset(line_row(i))];
    uint2 codes[HALF_PANELS];
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS; panel++)
      codes[panel] = *(const uint2 *)&panels[panel / 2 * 2 * PANEL_BYTES +
                                             code_offset(i, panel % 2 * 64 + fm_lane() % 8 * 8)];
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS; panel++) {
      fm_kv_packet &wide = *(fm_kv_packet *)&panels[panel * PANEL_BYTES + line_offset(i)];
      const uint32_t word = panel < 2 ? scales.x : scales.y;
      const uint32_t exponents = SCALING == BY_64
                                     ? fm_byte_perm(scales.x, 0, panel < 2 ? 0x4140 : 0x4342)
                                     : fm_byte_perm(word, 0, fm_lane() & 4 ? 0x4341 : 0x4240);
      if (SCALING == BY_F32)
        wide = fm_widen_codes(codes[panel].x, codes[panel].y, fm_float_of(word));
      else if (SCALING == BY_32 || panel < HALF_PANELS - 1 || half == 0)
        wide = times(fm_widen_codes(codes[panel].x, codes[panel].y, 1),
                     twice(widen_exponents(exponents), panel % 2));
    }
  }
}

FM_DEVICE void widen_fp4(uint8_t *panels) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const uint4 scales = *(const uint4 *)&panels[scales_offset<16>(line_row(i))];
    const uint32_t own_bytes = 0x40 + fm_lane() % 8 / 2 * 0x11;
    const uint32_t pairs[] = {
        fm_scale_pair(fm_widen_pair(fm_byte_perm(scales.x, scales.y, own_bytes)), 1),
        fm_scale_pair(fm_widen_pair(fm_byte_perm(scales.z, scales.w, own_bytes)), 1)};
    uint32_t codes[HALF_PANELS];
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS; panel++)
      codes[panel] = *(const uint32_t *)&panels[fp4_offset(i, panel * 32 + fm_lane() % 8 * 4)];
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < HALF_PANELS; panel++)
      *(fm_kv_packet *)&panels[panel * PANEL_BYTES + line_offset(i)] =
          times(fm_widen_e2m1<FM_BF16>(codes[panel]), twice(pairs[panel / 2], panel % 2));
  }
}

} // namespace

#endif
