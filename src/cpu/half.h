/* Rounding to f16 on the host. */
#ifndef FM_CPU_HALF_H
#define FM_CPU_HALF_H

#include "core/dtype.h"

/* Rounds to nearest even. */
FM_INLINE uint16_t fm_float_to_f16(float x) {
  const uint32_t sign = fm_bits_of(x) >> 16 & 0x8000;
  const uint32_t bits = fm_bits_of(x) & 0x7fffffff;
  if (bits > 0x7f800000)
    return 0x7fff;
  if (bits >= fm_bits_of(0x1p16f))
    return (uint16_t)(sign | 0x7c00);
  if (bits < fm_bits_of(0x1p-14f)) /* adding 1/2 rounds to a multiple of 2^-24 */
    return (uint16_t)(sign | (fm_bits_of(fm_float_of(bits) + 0.5f) & 0x7ff));
  return (uint16_t)(sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}

#endif
