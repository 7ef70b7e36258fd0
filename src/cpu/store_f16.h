/* Storing a vector as f16, for *_cpu.c files. */
#ifndef FM_CPU_STORE_F16_H
#define FM_CPU_STORE_F16_H

#include "cpu/vec.h"

/* fm_float_to_f16 of each lane, but for a NaN's bits. */
FM_INLINE void fm_vec_store_f16(uint16_t *to, fm_vec x) {
#if FM_LANES == 16
  _mm256_storeu_si256((__m256i_u *)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif FM_LANES == 8
  _mm_storeu_si128((__m128i_u *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  for (int i = 0; i < FM_LANES; i++)
    to[i] = fm_float_to_f16(x[i]);
#endif
}

#endif
