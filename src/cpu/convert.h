/* Moving vectors between fp32 and the other element types, with the results of core/convert.h.
 *
 * `count` is how many elements the row has left. Nothing past them is touched, and a load fills
 * the other lanes with zeros. Pass a constant dtype, and a constant count in the body of a loop. */
#ifndef FM_CPU_CONVERT_H
#define FM_CPU_CONVERT_H

#include "cpu/vec.h"

/* fm_dtype_size of a floating type, in a form that folds to a constant. */
FM_INLINE int64_t fm_float_size(fm_dtype dtype) {
  if (dtype == FM_E4M3)
    return 1;
  return dtype == FM_F32 ? 4 : 2;
}

/* Room for a vector's worth of any element type. */
typedef union fm_spare {
  uint8_t u8[sizeof(fm_vec)];
  uint16_t u16[sizeof(fm_vec) / 2];
  float f32[FM_LANES];
} fm_spare;

/* `from` if it has `wanted` bytes; otherwise `spare`, filled with its `bytes` and then zeros. */
FM_FORCE_INLINE const void *fm_padded(const void *from, size_t bytes, size_t wanted,
                                      fm_spare *spare) {
  if (bytes >= wanted)
    return from;
  memset(spare, 0, wanted);
  return memcpy(spare, from, bytes);
}

/* Loads from element `offset` of a row. */
FM_FORCE_INLINE fm_vec fm_vec_load_as(fm_dtype dtype, const void *row, int64_t offset,
                                      int64_t count) {
  const int64_t size = fm_float_size(dtype);
  fm_spare spare;
  const void *from =
      fm_padded((const char *)row + offset * size, count * size, FM_LANES * size, &spare);
  switch (dtype) {
  case FM_BF16:
    return fm_vec_load_bf16(from);
  case FM_F16:
    return fm_vec_load_f16(from);
  case FM_E4M3:
    return fm_vec_load_e4m3(from);
  default:
    return fm_vec_load(from);
  }
}

/* A row as floats: itself, or a copy in `room`, which has space for whole vectors. */
FM_INLINE const float *fm_as_floats(fm_dtype dtype, const void *row, int64_t count, float *room) {
  if (dtype == FM_F32)
    return row;
  for (int64_t i = 0; i < count; i += FM_LANES)
    fm_vec_store(room + i, fm_vec_load_as(dtype, row, i, count - i));
  return room;
}

FM_INLINE fm_uvec fm_vec_to_bf16(fm_vec x) {
  const fm_uvec bits = (fm_uvec)x;
  return fm_uvec_select(fm_vec_is_nan(x), (fm_uvec){0} + 0x7fff,
                        (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

FM_INLINE fm_vec fm_vec_round_to_bf16(fm_vec x) { return (fm_vec)(fm_vec_to_bf16(x) << 16); }

/* Adding a power of two 2^20 times as large rounds to three fraction bits, and leaves the
 * significand in the sum's lowest bits. Subnormals round as the least normal binade does. */
FM_INLINE fm_uvec fm_vec_to_e4m3(fm_vec x) {
  const fm_vec magnitude = fm_vec_min((fm_vec)fm_vec_magnitude(x), fm_vec_splat(FM_E4M3_MAX));
  const fm_uvec binade = (fm_uvec)fm_vec_max(magnitude, fm_vec_splat(0x1p-6f)) & 0x7f800000;
  const fm_uvec significand = (fm_uvec)(magnitude + (fm_vec)(binade + (20 << 23))) & 0x1f;
  const fm_uvec code = (binade >> 20) - (121 << 3) + significand;
  return fm_uvec_select(fm_vec_is_finite(x), code | ((fm_uvec)x >> 24 & 0x80),
                        (fm_uvec){0} + FM_FP8_NAN);
}

/* fm_float_to_e2m1 of each lane. */
FM_INLINE fm_uvec fm_vec_to_e2m1(fm_vec x) {
  const fm_vec magnitude = (fm_vec)fm_vec_magnitude(x);
  const fm_uvec binade = (fm_uvec)fm_vec_max(magnitude, fm_vec_splat(1)) & 0x7f800000;
  const fm_uvec steps = (fm_uvec)(magnitude + (fm_vec)(binade + (22 << 23))) & 7;
  return (steps + (binade >> 22) - 254) | ((fm_uvec)x >> 28 & 8);
}

FM_FORCE_INLINE void fm_vec_store_bf16(uint16_t *to, fm_vec x, int64_t count) {
  uint16_t spare[FM_LANES];
  fm_uvec_store_u16(count < FM_LANES ? spare : to, fm_vec_to_bf16(x));
  if (count < FM_LANES)
    memcpy(to, spare, (size_t)count * sizeof *to);
}

FM_FORCE_INLINE void fm_vec_store_e4m3(uint8_t *to, fm_vec x, int64_t count) {
  uint8_t spare[FM_LANES];
  fm_uvec_store_u8(count < FM_LANES ? spare : to, fm_vec_to_e4m3(x));
  if (count < FM_LANES)
    memcpy(to, spare, (size_t)count);
}

#endif
