/* Vectors to and from the values of an operand, in any format. `k` is the first element's place in
 * its row, and `count` is how many the row has left, as in cpu/convert.h. */
#ifndef FM_QUANT_CODES_CPU_H
#define FM_QUANT_CODES_CPU_H

#include "core/convert.h"
#include "cpu/convert.h"
#include "quant/operand.h"

typedef uint8_t fm_lane_bytes __attribute__((vector_size(FM_LANES)));
typedef uint16_t fm_lane_halves __attribute__((vector_size(2 * FM_LANES)));
typedef uint8_t fm_pair_bytes __attribute__((vector_size(FM_LANES / 2)));
typedef uint16_t fm_pair_halves __attribute__((vector_size(FM_LANES)));

/* Rounds as fm_vec_to_e4m3 does, to two fraction bits. */
FM_INLINE fm_uvec fm_vec_to_e5m2(fm_vec x) {
  const fm_vec magnitude = fm_vec_min((fm_vec)fm_vec_magnitude(x), fm_vec_splat(FM_E5M2_MAX));
  const fm_uvec binade = (fm_uvec)fm_vec_max(magnitude, fm_vec_splat(0x1p-14f)) & 0x7f800000;
  const fm_uvec significand = (fm_uvec)(magnitude + (fm_vec)(binade + (21 << 23))) & 0xf;
  const fm_uvec code = (binade >> 21) - (113 << 2) + significand;
  return fm_uvec_select(fm_vec_is_finite(x), code | ((fm_uvec)x >> 24 & 0x80),
                        (fm_uvec){0} + FM_FP8_NAN);
}

FM_FORCE_INLINE fm_uvec fm_vec_to_codes(fm_format format, fm_vec x) {
  switch (format) {
  case FM_FORMAT_E4M3:
    return fm_vec_to_e4m3(x);
  case FM_FORMAT_E5M2:
    return fm_vec_to_e5m2(x);
  case FM_FORMAT_FP4:
    return fm_vec_to_e2m1(x);
  default: /* adding 2^23 rounds */
    return (fm_uvec)(fm_vec_min(x, fm_vec_splat(7)) + (0x1p23f + 8)) & 15;
  }
}

/* Not for bf16. */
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

FM_FORCE_INLINE fm_vec fm_vec_load_e5m2(const uint8_t *from) {
  fm_lane_bytes codes;
  memcpy(&codes, from, sizeof codes);
  const fm_lane_halves halves = __builtin_convertvector(codes, fm_lane_halves) << 8;
  fm_spare spare;
  memcpy(&spare, &halves, sizeof halves);
  return fm_vec_load_f16(spare.u16);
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
