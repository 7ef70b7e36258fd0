/* FP4: e2m1 elements under a power-of-two (ue8m0) scale for each FM_FP4_BLOCK of them. */
#ifndef FM_CORE_FP4_H
#define FM_CORE_FP4_H

#include "core/dtype.h"

#define FM_FP4_BLOCK 32
#define FM_UE8M0_NAN 255

FM_INLINE float fm_ue8m0_to_float(uint8_t code) {
  return fm_float_of(code == FM_UE8M0_NAN ? 0x7fc00000 : code ? (uint32_t)code << 23 : 0x400000);
}

/* The low four bits of `code`. */
FM_INLINE float fm_e2m1_to_float(uint32_t code) {
  const uint32_t magnitude = code & 7;
  const uint32_t bits = magnitude < 2 ? magnitude * (126u << 23) : (magnitude << 22) + (126u << 23);
  return fm_float_of(bits | (code & 8) << 28);
}

/* Rounds to nearest even, for |x| up to 6. Adding 2^22 times |x|'s power of two (at least 1) leaves
 * the number of steps of that binade in the mantissa. */
FM_INLINE uint32_t fm_float_to_e2m1(float x) {
  const uint32_t binade = fm_bits_of(fmaxf(fabsf(x), 1.0f)) & 0x7f800000;
  const uint32_t steps = fm_bits_of(fabsf(x) + fm_float_of(binade + (22u << 23))) & 7;
  return (steps + (binade >> 22) - 254) | (fm_bits_of(x) >> 28 & 8);
}

/* The scale of a block whose largest magnitude is `amax`, which is finite. */
FM_INLINE uint8_t fm_fp4_scale(float amax) {
  return (uint8_t)((fm_bits_of(fmaxf(amax, 1e-4f) * (1.0f / 6)) + 0x7fffff) >> 23);
}

/* Element d of a packed vector. */
FM_INLINE float fm_load_fp4(const uint8_t *codes, const uint8_t *scales, int64_t d) {
  return fm_e2m1_to_float((uint32_t)codes[d / 2] >> d % 2 * 4) *
         fm_ue8m0_to_float(scales[d / FM_FP4_BLOCK]);
}

#endif
