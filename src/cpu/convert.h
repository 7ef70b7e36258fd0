/* Moving vectors between fp32 and the other element types, with the results of core/convert.h.
 *
 * `count` is how many elements the row has left. Nothing past them is touched, and a load fills
 * the other lanes with zeros. Pass a constant dtype, and a constant count in the body of a loop. */
#ifndef FM_CPU_CONVERT_H
#define FM_CPU_CONVERT_H

#include "cpu/vec.h"

/* fm_dtype_size of a floating type, in a form that folds to a constant. */
FM_INLINE int64_t fm_float_size(fm_dtype dtype) {
  if (fm_is_fp8(dtype))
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

typedef uint8_t fm_lane_bytes __attribute__((vector_size(FM_LANES)));
typedef uint16_t fm_lane_halves __attribute__((vector_size(2 * FM_LANES)));

FM_FORCE_INLINE fm_vec fm_vec_load_e5m2(const uint8_t *from) {
  fm_lane_bytes codes;
  memcpy(&codes, from, sizeof codes);
  const fm_lane_halves halves = __builtin_convertvector(codes, fm_lane_halves) << 8;
  fm_spare spare;
  memcpy(&spare, &halves, sizeof halves);
  return fm_vec_load_f16(spare.u16);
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
  case FM_E5M2:
    return fm_vec_load_e5m2(from);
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

/* fm_float_to_fp8 of each lane. */
FM_FORCE_INLINE fm_uvec fm_vec_to_fp8(fm_dtype dtype, fm_vec x) {
  const bool e4m3 = dtype == FM_E4M3;
  const uint32_t dropped = e4m3 ? 20 : 21;
  const float least_normal = e4m3 ? 0x1p-6f : 0x1p-14f;
  const fm_vec magnitude =
      fm_vec_min((fm_vec)fm_vec_magnitude(x), fm_vec_splat(e4m3 ? FM_E4M3_MAX : FM_E5M2_MAX));
  const fm_uvec binade = (fm_uvec)fm_vec_max(magnitude, fm_vec_splat(least_normal)) & 0x7f800000;
  const fm_uvec steps = (fm_uvec)(magnitude + (fm_vec)(binade + (dropped << 23))) & 0x1f;
  const fm_uvec code = (binade >> dropped) - (fm_bits_of(least_normal) >> dropped) + steps;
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

FM_FORCE_INLINE void fm_vec_store_fp8(fm_dtype dtype, uint8_t *to, fm_vec x, int64_t count) {
  uint8_t spare[FM_LANES];
  fm_uvec_store_u8(count < FM_LANES ? spare : to, fm_vec_to_fp8(dtype, x));
  if (count < FM_LANES)
    memcpy(to, spare, (size_t)count);
}

/* fm_float_to_f16 of each lane, but for a NaN's bits. */
FM_INLINE void fm_vec_store_f16(uint16_t *to, fm_vec x) {
#if FM_LANES == 16
  _mm256_storeu_si256((__m256i_u *)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif FM_LANES == 8
  _mm_storeu_si128((__m128i_u *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(FM_NEON)
  vst1_u16(to, (uint16x4_t)vcvt_f16_f32(x));
#else
  for (int i = 0; i < FM_LANES; i++)
    to[i] = fm_float_to_f16(x[i]);
#endif
}

/* From element `first` of a run of f32, bf16 or f16 whose elements lie `step` apart. */
FM_FORCE_INLINE fm_vec fm_vec_load_strided(fm_dtype dtype, const void *run, int64_t step,
                                           int64_t first, int64_t count) {
  if (step == 1)
    return fm_vec_load_as(dtype, run, first, count);
  if (step == 0 && count >= FM_LANES)
    return fm_vec_splat(fm_load_float(run, dtype, 0));
  const int64_t size = fm_float_size(dtype);
  fm_spare spare = {0};
  for (int64_t i = 0; i < fm_min(count, FM_LANES); i++)
    memcpy(spare.u8 + i * size, (const char *)run + (first + i) * step * size, size);
  return fm_vec_load_as(dtype, &spare, 0, FM_LANES);
}

FM_FORCE_INLINE void fm_vec_store_whole(fm_dtype dtype, void *to, fm_vec x) {
  if (dtype == FM_F32)
    fm_vec_store(to, x);
  else if (dtype == FM_BF16)
    fm_vec_store_bf16(to, x, FM_LANES);
  else
    fm_vec_store_f16(to, x);
}

FM_FORCE_INLINE void fm_vec_store_strided(fm_dtype dtype, void *run, int64_t step, int64_t first,
                                          int64_t count, fm_vec x) {
  const int64_t size = fm_float_size(dtype);
  if (step == 1 && count >= FM_LANES) {
    fm_vec_store_whole(dtype, (char *)run + first * size, x);
    return;
  }
  fm_spare spare;
  fm_vec_store_whole(dtype, &spare, x);
  for (int64_t i = 0; i < fm_min(count, FM_LANES); i++)
    memcpy((char *)run + (first + i) * step * size, spare.u8 + i * size, size);
}

FM_FORCE_INLINE void fm_widen_run_of(fm_dtype dtype, float *to, const void *from, int64_t step,
                                     int64_t count) {
  int64_t i = 0;
  for (; step == 1 && i + FM_LANES <= count; i += FM_LANES)
    fm_vec_store(to + i, fm_vec_load_as(dtype, from, i, FM_LANES));
  for (; i < count; i++)
    to[i] = fm_load_float(from, dtype, i * step);
}

/* `count` elements of any type of fm_load_element, `step` apart. `to` has room for a vector more.
 */
static inline void fm_widen_run(float *to, fm_dtype dtype, const void *data, int64_t offset,
                                int64_t step, int64_t count) {
  if (step == 0) {
    const fm_vec same = fm_vec_splat(fm_load_element(data, dtype, offset));
    for (int64_t i = 0; i < count; i += FM_LANES)
      fm_vec_store(to + i, same);
  } else if (dtype == FM_F32) {
    fm_widen_run_of(FM_F32, to, (const float *)data + offset, step, count);
  } else if (dtype == FM_BF16) {
    fm_widen_run_of(FM_BF16, to, (const uint16_t *)data + offset, step, count);
  } else if (dtype == FM_F16) {
    fm_widen_run_of(FM_F16, to, (const uint16_t *)data + offset, step, count);
  } else if (dtype == FM_E4M3) {
    fm_widen_run_of(FM_E4M3, to, (const uint8_t *)data + offset, step, count);
  } else if (dtype == FM_I8 && step == 1) {
    for (int64_t i = 0; i < count; i++)
      to[i] = ((const int8_t *)data)[offset + i];
  } else {
    for (int64_t i = 0; i < count; i++)
      to[i] = fm_load_element(data, dtype, offset + i * step);
  }
}

/* The inverse of fm_widen_run. */
static inline void fm_narrow_run(fm_dtype dtype, void *data, int64_t offset, int64_t step,
                                 int64_t count, const float *from) {
  int64_t i = 0;
  if (step == 1 && (dtype == FM_F32 || dtype == FM_BF16 || dtype == FM_F16))
    for (; i + FM_LANES <= count; i += FM_LANES)
      fm_vec_store_whole(dtype, (char *)data + (offset + i) * fm_float_size(dtype),
                         fm_vec_load(from + i));
  for (; i < count; i++)
    fm_store_element(data, dtype, offset + i * step, from[i]);
}

typedef uint8_t fm_pair_bytes __attribute__((vector_size(FM_LANES / 2)));
typedef uint16_t fm_pair_halves __attribute__((vector_size(FM_LANES)));

FM_FORCE_INLINE fm_uvec fm_vec_to_codes(fm_format format, fm_vec x) {
  switch (format) {
  case FM_FORMAT_E4M3:
    return fm_vec_to_fp8(FM_E4M3, x);
  case FM_FORMAT_E5M2:
    return fm_vec_to_fp8(FM_E5M2, x);
  case FM_FORMAT_FP4:
    return fm_vec_to_e2m1(x);
  default: /* adding 2^23 rounds */
    return (fm_uvec)(fm_vec_min(x, fm_vec_splat(7)) + (0x1p23f + 8)) & 15;
  }
}

/* Values of a quantized row, from element `k` on. Not for the 16-bit formats. */
FM_FORCE_INLINE void fm_vec_store_codes(fm_format format, uint8_t *row, int64_t k, int64_t count,
                                        fm_vec x) {
  uint8_t codes[FM_LANES];
  fm_uvec_store_u8(codes, fm_vec_to_codes(format, x));
  if (fm_format_bits(format) == 4) {
    fm_pair_halves pairs;
    memcpy(&pairs, codes, sizeof pairs);
    const fm_pair_bytes packed = __builtin_convertvector(pairs | pairs >> 4, fm_pair_bytes);
    memcpy(codes, &packed, sizeof packed);
  }
  memcpy(row + fm_format_bytes(format, k), codes,
         (size_t)fm_format_bytes(format, fm_min(count, FM_LANES)));
}

/* A code in the low four bits of each lane, with later ones above it. */
FM_FORCE_INLINE fm_uvec fm_uvec_load_nibbles(const uint8_t *from) {
  uint32_t words[2] = {0};
  memcpy(words, from, FM_LANES / 2);
  const fm_ivec lane = fm_ivec_iota();
  return fm_uvec_select(lane < 8, (fm_uvec){0} + words[0], (fm_uvec){0} + words[1]) >>
         (fm_uvec)(lane & 7) * 4;
}

FM_FORCE_INLINE fm_vec fm_vec_load_codes(fm_format format, const uint8_t *row, int64_t k,
                                         int64_t count) {
  fm_spare spare;
  const void *from =
      fm_padded(row + fm_format_bytes(format, k), (size_t)fm_format_bytes(format, count),
                (size_t)fm_format_bytes(format, FM_LANES), &spare);
  switch (format) {
  case FM_FORMAT_E4M3:
    return fm_vec_load_e4m3(from);
  case FM_FORMAT_E5M2:
    return fm_vec_load_e5m2(from);
  case FM_FORMAT_BF16:
    return fm_vec_load_bf16(from);
  case FM_FORMAT_F16:
    return fm_vec_load_f16(from);
  case FM_FORMAT_FP4:
    return fm_vec_from_e2m1(fm_uvec_load_nibbles(from));
  default:
    return __builtin_convertvector((fm_ivec)(fm_uvec_load_nibbles(from) & 15) - 8, fm_vec);
  }
}

#endif
