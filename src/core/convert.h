/* Scalar conversions between element types, the same on host and device. */
#ifndef FM_CORE_CONVERT_H
#define FM_CORE_CONVERT_H

#include "core/base.h"

#include <math.h>
#include <string.h>

#define FM_E4M3_MAX 448.0f
#define FM_E5M2_MAX 57344.0f
#define FM_FP8_NAN 0x7f /* in both types */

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
#ifdef __CUDA_ARCH__
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(code));
  return x;
#else
  const uint32_t magnitude = code & 0x7fffu;
  const uint32_t bits = magnitude < 0x400     ? fm_bits_of((float)magnitude * 0x1p-24f)
                        : magnitude >= 0x7c00 ? magnitude << 13 | 0x7f800000
                                              : (magnitude << 13) + (112u << 23);
  return fm_float_of(bits | (code & 0x8000u) << 16);
#endif
}

/* Rounds to nearest even. */
FM_INLINE uint16_t fm_float_to_f16(float x) {
#ifdef __CUDA_ARCH__
  uint16_t code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
  return code;
#else
  const uint32_t sign = fm_bits_of(x) >> 16 & 0x8000;
  const uint32_t bits = fm_bits_of(x) & 0x7fffffff;
  if (bits > 0x7f800000)
    return 0x7fff;
  if (bits >= fm_bits_of(0x1p16f))
    return (uint16_t)(sign | 0x7c00);
  if (bits < fm_bits_of(0x1p-14f)) /* adding 1/2 rounds to a multiple of 2^-24 */
    return (uint16_t)(sign | (fm_bits_of(fm_float_of(bits) + 0.5f) & 0x7ff));
  return (uint16_t)(sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
#endif
}

FM_INLINE float fm_e4m3_to_float(uint8_t code) {
  const uint32_t magnitude = code & 0x7fu;
  const uint32_t bits = magnitude < 8             ? fm_bits_of((float)magnitude * 0x1p-9f)
                        : magnitude == FM_FP8_NAN ? 0x7fc00000
                                                  : (magnitude << 20) + (120u << 23);
  return fm_float_of(bits | (code & 0x80u) << 24);
}

FM_INLINE bool fm_is_fp8(fm_dtype dtype) { return dtype == FM_E4M3 || dtype == FM_E5M2; }

FM_INLINE float fm_e5m2_to_float(uint8_t code) { return fm_f16_to_float((uint16_t)(code << 8)); }

/* To e4m3 or e5m2. Rounds to nearest even. Finite values saturate; the others become NaN. Adding a
 * power of two so much larger that only the fraction bits are left rounds them, into the sum's
 * lowest bits. */
FM_INLINE uint32_t fm_float_to_fp8(fm_dtype dtype, float x) {
  const bool e4m3 = dtype == FM_E4M3;
  const int dropped = e4m3 ? 20 : 21;
  const float least_normal = e4m3 ? 0x1p-6f : 0x1p-14f;
  const float magnitude = fminf(fabsf(x), e4m3 ? FM_E4M3_MAX : FM_E5M2_MAX);
  const uint32_t binade = fm_bits_of(fmaxf(magnitude, least_normal)) & 0x7f800000;
  const uint32_t steps = fm_bits_of(magnitude + fm_float_of(binade + (dropped << 23))) & 0x1f;
  const uint32_t code = ((binade - fm_bits_of(least_normal)) >> dropped) + steps;
  const uint32_t with_sign = code | (fm_bits_of(x) >> 24 & 0x80);
  return isfinite(x) ? with_sign : FM_FP8_NAN;
}

FM_INLINE uint8_t fm_float_to_e4m3(float x) { return (uint8_t)fm_float_to_fp8(FM_E4M3, x); }

/* FP4 is e2m1 elements under a power-of-two (ue8m0) scale for each FM_FP4_BLOCK of them. */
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

/* Element `offset` of an array of f32, bf16 or f16. */
FM_INLINE float fm_load_wide(const void *data, fm_dtype dtype, int64_t offset) {
  if (dtype != FM_BF16 && dtype != FM_F16)
    return ((const float *)data)[offset];
  const uint16_t code = ((const uint16_t *)data)[offset];
  return dtype == FM_BF16 ? fm_bf16_to_float(code) : fm_f16_to_float(code);
}

/* The same, or of e4m3. */
FM_INLINE float fm_load_float(const void *data, fm_dtype dtype, int64_t offset) {
  return dtype == FM_E4M3 ? fm_e4m3_to_float(((const uint8_t *)data)[offset])
                          : fm_load_wide(data, dtype, offset);
}

/* The inverse of fm_load_wide. */
FM_INLINE void fm_store_float(void *data, fm_dtype dtype, int64_t offset, float x) {
  if (dtype == FM_F32)
    ((float *)data)[offset] = x;
  else
    ((uint16_t *)data)[offset] = dtype == FM_BF16 ? fm_float_to_bf16(x) : fm_float_to_f16(x);
}

/* As fm_load_float, or of e5m2 or i8. */
FM_INLINE float fm_load_element(const void *data, fm_dtype dtype, int64_t offset) {
  if (dtype == FM_I8)
    return ((const int8_t *)data)[offset];
  if (dtype == FM_E5M2)
    return fm_e5m2_to_float(((const uint8_t *)data)[offset]);
  return fm_load_float(data, dtype, offset);
}

FM_INLINE uint8_t fm_float_to_byte(fm_dtype dtype, float x) {
  if (dtype != FM_I8)
    return (uint8_t)fm_float_to_fp8(dtype, x);
  return isnan(x) ? 0 : (uint8_t)(int32_t)rintf(fminf(fmaxf(x, INT8_MIN), INT8_MAX));
}

/* The inverse of fm_load_element. */
FM_INLINE void fm_store_element(void *data, fm_dtype dtype, int64_t offset, float x) {
  if (dtype == FM_F32 || dtype == FM_BF16 || dtype == FM_F16)
    fm_store_float(data, dtype, offset, x);
  else
    ((uint8_t *)data)[offset] = fm_float_to_byte(dtype, x);
}

/* How a quantized matrix holds its values. The 4-bit ones have no dtype of their own. */
typedef enum fm_format {
  FM_FORMAT_E4M3,
  FM_FORMAT_E5M2,
  FM_FORMAT_BF16,
  FM_FORMAT_FP4,
  FM_FORMAT_INT4,
  FM_FORMAT_F16
} fm_format;

FM_INLINE int fm_format_bits(fm_format format) {
  if (format == FM_FORMAT_BF16 || format == FM_FORMAT_F16)
    return 16;
  return format == FM_FORMAT_FP4 || format == FM_FORMAT_INT4 ? 4 : 8;
}

/* The bytes that hold k elements, which is also where element k starts. */
FM_INLINE int64_t fm_format_bytes(fm_format format, int64_t k) {
  return k * fm_format_bits(format) >> 3;
}

#endif
