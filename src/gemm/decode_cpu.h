/* Widening an operand's values, FM_GEMM_BLOCK_STEP at a time, without their scales. */
#ifndef FM_GEMM_DECODE_CPU_H
#define FM_GEMM_DECODE_CPU_H

#include "cpu/convert.h"
#include "gemm/gemm.h"

enum { FM_STEP_VECTORS = FM_GEMM_BLOCK_STEP / FM_LANES };

FM_FORCE_INLINE fm_uvec fm_widen_bytes(const uint8_t *from) {
#if FM_LANES == 16
  return (fm_uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i_u *)from));
#elif FM_LANES == 8
  return (fm_uvec)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
#elif defined(FM_NEON)
  return vmovl_u16(vget_low_u16(vmovl_u8(fm_neon_load_bytes(from))));
#else
  return (fm_uvec){from[0], from[1], from[2], from[3]};
#endif
}

/* The values of the lanes' low four bits. */
FM_FORCE_INLINE fm_vec fm_decode_nibbles(fm_format format, fm_uvec codes) {
  if (format == FM_FORMAT_FP4)
    return fm_vec_from_e2m1(codes);
#if FM_LANES == 16
  return _mm512_permutexvar_ps((__m512i)codes, __builtin_convertvector(fm_ivec_iota() - 8, fm_vec));
#else
  return __builtin_convertvector((fm_ivec)(codes & 15) - 8, fm_vec);
#endif
}

#if FM_LANES >= 8 || defined(FM_NEON)
/* FP8 goes through f16, where an e4m3 code is its value / 256, as cpu/vec_avx2.h explains. */
#define FM_E4M3_SHORTFALL 256.0f

FM_FORCE_INLINE void fm_decode_fp8_pair(fm_format format, const uint8_t *from, fm_vec to[2]) {
  typedef uint16_t halves __attribute__((vector_size(sizeof(fm_vec))));
#if FM_LANES == 16
  const halves codes = (halves)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i_u *)from));
#elif FM_LANES == 8
  const halves codes = (halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i_u *)from));
#else
  const halves codes = (halves)vmovl_s8(vld1_s8((const int8_t *)from));
#endif
  const halves shifted = codes << 7;
  halves f16 = format == FM_FORMAT_E5M2 ? codes << 8 : shifted ^ ((shifted + 0x80) & 0x4000);
#ifndef FM_NEON
  __asm__("" : "+m"(f16)); /* converting from memory spares Intel's shuffle port */
#endif
  to[0] = fm_vec_load_f16((const uint16_t *)&f16);
  to[1] = fm_vec_load_f16((const uint16_t *)&f16 + FM_LANES);
}
#else
#define FM_E4M3_SHORTFALL 1.0f

/* fm_e5m2_to_float without branches. */
FM_INLINE fm_vec fm_decode_e5m2(fm_uvec code) {
  const fm_ivec magnitude = (fm_ivec)code & 0x7f;
  const fm_vec subnormal = __builtin_convertvector(magnitude, fm_vec) * 0x1p-16f;
  const fm_ivec normal = (magnitude + (112 << 2)) << 21 | ((magnitude >= 0x7c) & 0x7f800000);
  return (fm_vec)(fm_uvec_select(magnitude < 4, (fm_uvec)subnormal, (fm_uvec)normal) |
                  code >> 7 << 31);
}

FM_FORCE_INLINE void fm_decode_fp8_pair(fm_format format, const uint8_t *from, fm_vec to[2]) {
  for (int i = 0; i < 2; i++, from += FM_LANES)
    to[i] =
        format == FM_FORMAT_E4M3 ? fm_vec_load_e4m3(from) : fm_decode_e5m2(fm_widen_bytes(from));
}
#endif

/* What the results of fm_decode_pair have yet to be multiplied by. */
FM_INLINE float fm_decode_shortfall(fm_format format) {
  return format == FM_FORMAT_E4M3 ? FM_E4M3_SHORTFALL : 1;
}

/* Whether fm_decode_pair gives the even values and then the odd ones. */
FM_INLINE bool fm_decodes_by_parity(fm_format format) { return fm_format_bits(format) == 4; }

/* Vectors `first` and `first` + 1 of a step. Pass a constant format. */
FM_FORCE_INLINE void fm_decode_pair(fm_format format, const uint8_t *step, int64_t first,
                                    fm_vec to[2]) {
  const uint8_t *from = step + fm_format_bytes(format, first * FM_LANES);
  if (format == FM_FORMAT_BF16) {
    to[0] = fm_vec_load_bf16((const uint16_t *)from);
    to[1] = fm_vec_load_bf16((const uint16_t *)from + FM_LANES);
  } else if (format == FM_FORMAT_F16) {
    to[0] = fm_vec_load_f16((const uint16_t *)from);
    to[1] = fm_vec_load_f16((const uint16_t *)from + FM_LANES);
  } else if (fm_decodes_by_parity(format)) {
    const fm_uvec bytes = fm_widen_bytes(from);
    to[0] = fm_decode_nibbles(format, bytes);
    to[1] = fm_decode_nibbles(format, bytes >> 4);
  } else {
    fm_decode_fp8_pair(format, from, to);
  }
}

/* How far apart a row's pieces of FM_GEMM_TILE_ROW_BYTES start. */
FM_INLINE int64_t fm_piece_pitch(const fm_operand_view *x) {
  return x->tiled ? FM_GEMM_TILE_BYTES : FM_GEMM_TILE_ROW_BYTES;
}

FM_INLINE int64_t fm_steps_in_piece(fm_format format) {
  return FM_GEMM_TILE_ROW_BYTES / fm_format_bytes(format, FM_GEMM_BLOCK_STEP);
}

/* Calls function(format, ...) with the format as a constant. */
#define FM_FOR_FORMAT(format, function, ...) \
  switch (format) {                          \
  case FM_FORMAT_E4M3:                       \
    function(FM_FORMAT_E4M3, __VA_ARGS__);   \
    break;                                   \
  case FM_FORMAT_E5M2:                       \
    function(FM_FORMAT_E5M2, __VA_ARGS__);   \
    break;                                   \
  case FM_FORMAT_BF16:                       \
    function(FM_FORMAT_BF16, __VA_ARGS__);   \
    break;                                   \
  case FM_FORMAT_F16:                        \
    function(FM_FORMAT_F16, __VA_ARGS__);    \
    break;                                   \
  case FM_FORMAT_FP4:                        \
    function(FM_FORMAT_FP4, __VA_ARGS__);    \
    break;                                   \
  default:                                   \
    function(FM_FORMAT_INT4, __VA_ARGS__);   \
  }

#endif
