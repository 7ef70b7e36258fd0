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

/* Even branches that are never taken cost some kernels several percent. Those are compiled a second
 * time with FM_USUAL_TYPES, for calls whose indices are i32 and whose small floats are f32. */
#ifdef FM_USUAL_TYPES
#define FM_ANY_TYPES false
#define FM_TYPED_SYMBOL(name) name##_usual
#else
#define FM_ANY_TYPES true
#define FM_TYPED_SYMBOL(name) name
#endif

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

/* Element `offset` of an array of i32 or i64. It saturates, and every limit is under 2^31, so a
 * value that int32 cannot hold is out of range too. */
FM_INLINE int32_t fm_load_index(const void *data, fm_dtype dtype, int64_t offset) {
  if (!FM_ANY_TYPES || dtype != FM_I64)
    return ((const int32_t *)data)[offset];
  return (int32_t)fm_clamp(((const int64_t *)data)[offset], INT32_MIN, INT32_MAX);
}

/* An index whose load is in flight. Nothing is computed from it until fm_settle_index, so a GPU
 * thread does not stall on the load before then. */
typedef struct fm_pending_index {
  int32_t low, high;
} fm_pending_index;

FM_INLINE fm_pending_index fm_request_index(const void *data, fm_dtype dtype, int64_t offset,
                                            bool wanted) {
  const bool is_wide = FM_ANY_TYPES && dtype == FM_I64;
  const int32_t *words = (const int32_t *)data;
  const fm_pending_index index = {wanted ? words[offset * (1 + is_wide)] : -1,
                                  wanted && is_wide ? words[2 * offset + 1] : 0};
  return index;
}

/* Negative if it was not wanted, or is no int32 from 0 up. */
FM_INLINE int32_t fm_settle_index(fm_pending_index index) { return index.high ? -1 : index.low; }

#endif
