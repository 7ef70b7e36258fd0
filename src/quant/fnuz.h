/* What the kernels that convert to and from FNUZ share. */
#ifndef FM_QUANT_FNUZ_H
#define FM_QUANT_FNUZ_H

#include "core/dispatch.h"
#include "quant/rows.h"

FM_BEGIN_C

#define FM_FNUZ_NAN 0x80

/* The conversion as arithmetic on a code's low seven bits. */
typedef struct fm_fnuz_mapping {
  bool to_fnuz;
  uint8_t binade;       /* how far a normal code moves: 0 if the bits are kept */
  uint8_t last_fitting; /* those above it saturate, */
  uint8_t last_number;  /* and those above this become NaN */
} fm_fnuz_mapping;

typedef struct fm_fnuz_problem {
  fm_view x, out, scales, out_scales;
  fm_rows rows, scale_rows; /* no rows if there are no scales */
  fm_fnuz_mapping mapping;
  bool keeps_bits, saturates;
} fm_fnuz_problem;

FM_INLINE uint8_t fm_fnuz_code(fm_fnuz_mapping m, uint8_t code) {
  const uint8_t sign = code & 0x80;
  const uint8_t magnitude = code & 0x7f;
  const uint8_t fitted = magnitude < m.last_fitting ? magnitude : m.last_fitting;
  if (m.to_fnuz) {
    const uint8_t raised = sign | (fitted + (fitted < m.binade ? fitted : m.binade));
    return magnitude > m.last_number ? FM_FNUZ_NAN : magnitude ? raised : 0;
  }
  const uint8_t halved = (uint8_t)(fitted + (fitted >> 1 & 1)) >> 1;
  const uint8_t lowered = fitted < (uint8_t)(2 * m.binade) ? halved : fitted - m.binade;
  const bool is_nan = (magnitude > m.last_number) | (code == FM_FNUZ_NAN); /* with no branch */
  return is_nan ? FM_FP8_NAN : sign | lowered;
}

/* Twice a number of IEEE's kind, or NaN if that overflows. */
FM_INLINE uint32_t fm_doubled(uint32_t bits, uint32_t sign, uint32_t binade) {
  const uint32_t magnitude = bits & (sign - 1);
  const uint32_t infinity = sign - binade;
  if (magnitude >= infinity)
    return bits;
  return magnitude + binade < infinity ? bits + (uint32_t)fm_min(magnitude, binade) : sign - 1;
}

/* Converts scales `begin` to `end` - 1 of a row of them. */
FM_INLINE void fm_fnuz_scales(const fm_fnuz_problem *p, int64_t row, int64_t begin, int64_t end) {
  const void *in = fm_row_at(&p->scale_rows, &p->scales, row);
  void *out = fm_row_at(&p->scale_rows, &p->out_scales, row);
  const bool doubles = p->keeps_bits;
  for (int64_t i = begin; i < end; i++) {
    const int64_t from = i * p->scales.stride[3];
    const int64_t to = i * p->out_scales.stride[3];
    if (p->scales.dtype == FM_U8) { /* the largest becomes NaN */
      const uint8_t code = ((const uint8_t *)in)[from];
      ((uint8_t *)out)[to] = (uint8_t)(code + (doubles && code < 255));
    } else if (p->scales.dtype == FM_F32) {
      const uint32_t bits = ((const uint32_t *)in)[from];
      ((uint32_t *)out)[to] = doubles ? fm_doubled(bits, 1u << 31, 1 << 23) : bits;
    } else {
      const uint16_t bits = ((const uint16_t *)in)[from];
      const uint32_t binade = p->scales.dtype == FM_BF16 ? 1 << 7 : 1 << 10;
      ((uint16_t *)out)[to] = doubles ? (uint16_t)fm_doubled(bits, 1 << 15, binade) : bits;
    }
  }
}

extern const fm_kernel fm_fnuz_reference, fm_fnuz_gpu;
FM_DECLARE_CPU_KERNELS(fm_fnuz);

FM_END_C

#endif
