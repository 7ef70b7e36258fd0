/* The primitives of vec_generic.h for NEON. */
#ifndef FM_CPU_VEC_NEON_H
#define FM_CPU_VEC_NEON_H

#include "cpu/lanes.h"

#include <arm_neon.h>

FM_INLINE fm_vec fm_vec_splat(float x) { return vdupq_n_f32(x); }
FM_INLINE fm_vec fm_vec_fma(fm_vec a, fm_vec b, fm_vec c) { return vfmaq_f32(c, a, b); }
FM_INLINE fm_vec fm_vec_fused(fm_vec a, fm_vec b, fm_vec c) { return fm_vec_fma(a, b, c); }

/* fmax and fmaxnm each treat a NaN alike on both sides. */
FM_INLINE fm_vec fm_vec_max(fm_vec a, fm_vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
FM_INLINE fm_vec fm_vec_min(fm_vec a, fm_vec b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
FM_INLINE fm_ivec fm_ivec_max(fm_ivec a, fm_ivec b) { return vmaxq_s32(a, b); }

FM_INLINE void fm_vec_zip(fm_vec a, fm_vec b, fm_vec *low, fm_vec *high) {
  *low = vzip1q_f32(a, b);
  *high = vzip2q_f32(a, b);
}

FM_INLINE fm_vec fm_vec_swap(fm_vec x, int apart) {
  const fm_vec pairs = apart & 2 ? (fm_vec)vextq_f32(x, x, 2) : x;
  return apart & 1 ? (fm_vec)vrev64q_f32(pairs) : pairs;
}

/* A table has each value's two upper bytes. An index past it gives zero. */
FM_INLINE fm_vec fm_vec_from_e2m1(fm_uvec codes) {
  static const uint16_t bf16[] = {0,      0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040, 0x4080, 0x40c0,
                                  0x8000, 0xbf00, 0xbf80, 0xbfc0, 0xc000, 0xc040, 0xc080, 0xc0c0};
  const uint8x16x2_t table = {{(uint8x16_t)vld1q_u16(bf16), (uint8x16_t)vld1q_u16(bf16 + 8)}};
  return (fm_vec)vqtbl2q_u8(table, (uint8x16_t)((codes & 15) * 0x02020000 + 0x0100ffff));
}

FM_INLINE fm_vec fm_vec_load_bf16(const uint16_t *from) {
  return (fm_vec)vshll_n_u16(vld1_u16(from), 16);
}

FM_INLINE fm_vec fm_vec_load_f16(const uint16_t *from) {
  return vcvt_f32_f16((float16x4_t)vld1_u16(from));
}

/* Four bytes, twice over. */
FM_INLINE uint8x8_t fm_neon_load_bytes(const uint8_t *from) {
  uint32_t bytes;
  memcpy(&bytes, from, sizeof bytes);
  return (uint8x8_t)vdup_n_u32(bytes);
}

/* Through f16, as vec_avx2.h explains. */
FM_INLINE fm_vec fm_vec_load_e4m3(const uint8_t *from) {
  const uint16x4_t shifted =
      (uint16x4_t)vget_low_s16(vshll_n_s8((int8x8_t)fm_neon_load_bytes(from), 7));
  return vcvt_f32_f16((float16x4_t)(shifted ^ ((shifted + 0x80) & 0x4000))) * 256.0f;
}

FM_INLINE void fm_uvec_store_u16(uint16_t *to, fm_uvec x) { vst1_u16(to, vmovn_u32(x)); }

FM_INLINE void fm_uvec_store_u8(uint8_t *to, fm_uvec x) {
  const uint8x8_t bytes = vqtbl1_u8((uint8x16_t)x, (uint8x8_t){0, 4, 8, 12});
  memcpy(to, &bytes, FM_LANES);
}

FM_INLINE uint32_t fm_ivec_at_least(fm_ivec a, fm_ivec b) {
  return vaddvq_u32(vcgeq_s32(a, b) & (fm_uvec){1, 2, 4, 8});
}

FM_INLINE fm_ivec fm_ivec_count_above(fm_ivec counts, fm_ivec a, fm_ivec b) {
  return counts - (a > b);
}

FM_INLINE int64_t fm_ivec_store_chosen(int32_t *to, fm_ivec x, uint32_t chosen) {
  /* A hexadecimal digit for each source, lowest first. */
  static const uint16_t sources[] = {0, 0,    1,    0x10,  2,    0x20,  0x21,  0x210,
                                     3, 0x30, 0x31, 0x310, 0x32, 0x320, 0x321, 0x3210};
  const fm_uvec lanes = vdupq_n_u32(sources[chosen]) >> (fm_uvec){0, 4, 8, 12} & 3;
  vst1q_s32(to, (fm_ivec)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)(lanes * 0x04040404 + 0x03020100)));
  return __builtin_popcount(chosen);
}

#endif
