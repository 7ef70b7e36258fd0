/* The primitives of the vector layer in plain C. This file defines what each of them means. */
#ifndef FM_CPU_VEC_GENERIC_H
#define FM_CPU_VEC_GENERIC_H

#include "cpu/lanes.h"

FM_INLINE fm_vec fm_vec_splat(float x) { return (fm_vec){x, x, x, x}; }

/* a * b + c, rounded once if the instruction set can. */
FM_INLINE fm_vec fm_vec_fma(fm_vec a, fm_vec b, fm_vec c) { return a * b + c; }

/* a * b + c, always rounded once: for results that must not depend on the instruction set. */
FM_INLINE fm_vec fm_vec_fused(fm_vec a, fm_vec b, fm_vec c) {
  for (int i = 0; i < FM_LANES; i++)
    c[i] = fmaf(a[i], b[i], c[i]);
  return c;
}

/* The larger of the two; b if either is NaN. */
FM_INLINE fm_vec fm_vec_max(fm_vec a, fm_vec b) {
  const fm_ivec first = a > b;
  return (fm_vec)((first & (fm_ivec)a) | (~first & (fm_ivec)b));
}

/* The smaller of the two; b if either is NaN. */
FM_INLINE fm_vec fm_vec_min(fm_vec a, fm_vec b) { return -fm_vec_max(-a, -b); }

FM_INLINE fm_ivec fm_ivec_max(fm_ivec a, fm_ivec b) { return b ^ ((a ^ b) & (a > b)); }

/* Interleaves the lanes of a and b, starting with a's first. */
FM_INLINE void fm_vec_zip(fm_vec a, fm_vec b, fm_vec *low, fm_vec *high) {
  *low = (fm_vec){a[0], b[0], a[1], b[1]};
  *high = (fm_vec){a[2], b[2], a[3], b[3]};
}

/* Lane i takes lane i ^ apart. */
FM_INLINE fm_vec fm_vec_swap(fm_vec x, int apart) {
  return (fm_vec){x[apart], x[1 ^ apart], x[2 ^ apart], x[3 ^ apart]};
}

/* The values of the e2m1 codes in the lanes' low four bits. */
FM_INLINE fm_vec fm_vec_from_e2m1(fm_uvec codes) {
  static const float values[] = {FM_E2M1_VALUES};
  codes &= 15;
  return (fm_vec){values[codes[0]], values[codes[1]], values[codes[2]], values[codes[3]]};
}

FM_INLINE fm_vec fm_vec_load_bf16(const uint16_t *from) {
  return (fm_vec)((fm_uvec){from[0], from[1], from[2], from[3]} << 16);
}

FM_INLINE fm_vec fm_vec_load_f16(const uint16_t *from) {
  return (fm_vec){fm_f16_to_float(from[0]), fm_f16_to_float(from[1]), fm_f16_to_float(from[2]),
                  fm_f16_to_float(from[3])};
}

/* fm_e4m3_to_float without branches. */
FM_INLINE fm_vec fm_vec_load_e4m3(const uint8_t *from) {
  const fm_ivec code = {from[0], from[1], from[2], from[3]};
  const fm_ivec magnitude = code & 0x7f;
  const fm_ivec tiny = magnitude < 8;
  const fm_ivec subnormal = (fm_ivec)(__builtin_convertvector(magnitude, fm_vec) * 0x1p-9f);
  const fm_ivec normal =
      ((magnitude + (120 << 3)) << 20) | ((magnitude == FM_FP8_NAN) & 0x7fc00000);
  return (fm_vec)((fm_uvec)((tiny & subnormal) | (~tiny & normal)) | (fm_uvec)(code & 0x80) << 24);
}

/* Stores lanes whose values fit in 16 bits. */
FM_INLINE void fm_uvec_store_u16(uint16_t *to, fm_uvec x) {
  for (int i = 0; i < FM_LANES; i++)
    to[i] = (uint16_t)x[i];
}

/* Stores lanes whose values fit in 8 bits. */
FM_INLINE void fm_uvec_store_u8(uint8_t *to, fm_uvec x) {
  for (int i = 0; i < FM_LANES; i++)
    to[i] = (uint8_t)x[i];
}

/* Bit i says whether a[i] >= b[i]. */
FM_INLINE uint32_t fm_ivec_at_least(fm_ivec a, fm_ivec b) {
  const fm_ivec bits = (a >= b) & (fm_ivec){1, 2, 4, 8};
  return (uint32_t)(bits[0] | bits[1] | bits[2] | bits[3]);
}

/* Adds 1 to the counts of the lanes where a > b. */
FM_INLINE fm_ivec fm_ivec_count_above(fm_ivec counts, fm_ivec a, fm_ivec b) {
  return counts - (a > b);
}

/* Stores the lanes that `chosen` has a bit for, in order and without gaps, and returns their
 * number. It may overwrite all FM_LANES elements. */
FM_INLINE int64_t fm_ivec_store_chosen(int32_t *to, fm_ivec x, uint32_t chosen) {
  int64_t count = 0;
  for (int i = 0; i < FM_LANES; i++) {
    to[count] = x[i];
    count += chosen >> i & 1;
  }
  return count;
}

#endif
