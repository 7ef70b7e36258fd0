/* Scalar conversions between element types, the same on host and device. */
#ifndef FM_CORE_DTYPE_H
#define FM_CORE_DTYPE_H

#include "core/base.h"

#include <math.h>
#include <string.h>

#define FM_E4M3_MAX 448.0f
#define FM_E4M3_NAN 0x7f

FM_INLINE uint32_t fm_bits_of(float x) {
  uint32_t bits;
  __builtin_memcpy(&bits, &x, sizeof bits);
  return bits;
}

FM_INLINE float fm_float_of(uint32_t bits) {
  float x;
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}

FM_INLINE float fm_bf16_to_float(uint16_t code) { return fm_float_of((uint32_t)code << 16); }

FM_INLINE uint16_t fm_float_to_bf16(float x) {
  const uint32_t bits = fm_bits_of(x);
  if ((bits & 0x7fffffff) > 0x7f800000)
    return 0x7fff;
  return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* Subnormal codes go through an integer, so that a flush-to-zero mode cannot touch them. */
FM_INLINE float fm_f16_to_float(uint16_t code) {
  const uint32_t magnitude = code & 0x7fffu;
  const uint32_t bits = magnitude < 0x400     ? fm_bits_of((float)magnitude * 0x1p-24f)
                        : magnitude >= 0x7c00 ? magnitude << 13 | 0x7f800000
                                              : (magnitude << 13) + (112u << 23);
  return fm_float_of(bits | (code & 0x8000u) << 16);
}

FM_INLINE float fm_e4m3_to_float(uint8_t code) {
  const uint32_t magnitude = code & 0x7fu;
  const uint32_t bits = magnitude < 8              ? fm_bits_of((float)magnitude * 0x1p-9f)
                        : magnitude == FM_E4M3_NAN ? 0x7fc00000
                                                   : (magnitude << 20) + (120u << 23);
  return fm_float_of(bits | (code & 0x80u) << 24);
}

FM_INLINE float fm_e5m2_to_float(uint8_t code) { return fm_f16_to_float((uint16_t)(code << 8)); }

/* Rounds to nearest even. Finite values saturate; the others become NaN. */
FM_INLINE uint8_t fm_float_to_e4m3(float x) {
  const uint32_t sign = fm_bits_of(x) >> 24 & 0x80;
  const uint32_t bits = fm_bits_of(x) & 0x7fffffff;
  if (bits >= 0x7f800000)
    return FM_E4M3_NAN;
  if (bits >= fm_bits_of(FM_E4M3_MAX))
    return (uint8_t)(sign | 0x7e);
  if (bits < fm_bits_of(0x1p-6f)) /* adding 2^14 rounds to a multiple of 2^-9 */
    return (uint8_t)(sign | (fm_bits_of(fm_float_of(bits) + 0x1p14f) & 0xf));
  return (uint8_t)(sign | (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20);
}

/* Element `offset` of an array of any floating type. */
FM_INLINE float fm_load_float(const void *data, fm_dtype dtype, int64_t offset) {
  switch (dtype) {
  case FM_BF16:
    return fm_bf16_to_float(((const uint16_t *)data)[offset]);
  case FM_F16:
    return fm_f16_to_float(((const uint16_t *)data)[offset]);
  case FM_E4M3:
    return fm_e4m3_to_float(((const uint8_t *)data)[offset]);
  default:
    return ((const float *)data)[offset];
  }
}

#endif
