/* RoPE's angles, laid out for whole vectors. */
#ifndef FM_CPU_ROPE_H
#define FM_CPU_ROPE_H

#include "core/view.h"
#include "cpu/convert.h"

/* Gives each of the R elements a cosine and a sine, so that it becomes itself times the one, plus
 * the other of its pair times the other. `sign` is -1 for the inverse. */
FM_INLINE void fm_lay_out_angles(const fm_view *cos_table, const fm_view *sin_table,
                                 int32_t position, int64_t rope_dim, bool interleaved, float sign,
                                 float *restrict cos, float *restrict sin) {
  const int64_t pairs = rope_dim / 2;
  for (int64_t i = 0; i < pairs; i += FM_LANES) {
    const int64_t count = fm_min(pairs - i, FM_LANES);
    const fm_vec c = fm_vec_load_as(cos_table->dtype, fm_at(cos_table, position, 0), i, count);
    const fm_vec s =
        fm_vec_load_as(sin_table->dtype, fm_at(sin_table, position, 0), i, count) * sign;
    fm_vec cosines[2] = {c, c};
    fm_vec sines[2] = {-s, s};
    if (interleaved) {
      fm_vec_zip(c, c, &cosines[0], &cosines[1]);
      fm_vec_zip(-s, s, &sines[0], &sines[1]);
    }
    for (int64_t half = 0; half < 2; half++) {
      const int64_t at = interleaved ? 2 * i + half * FM_LANES : i + half * pairs;
      const int64_t left = interleaved ? rope_dim - at : count;
      fm_vec_store_strided(FM_F32, cos, 1, at, left, cosines[half]);
      fm_vec_store_strided(FM_F32, sin, 1, at, left, sines[half]);
    }
  }
}

#endif
