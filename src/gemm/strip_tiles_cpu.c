/* fm_multiply_strip on AMX. Four tiles sum a run for the strip's two halves by two vectors of rows,
 * so each operand is loaded once for two products. The vector units scale and add one run's sums
 * while the next is multiplied. Bound by the tile unit, whose stores do not overlap its products.
 */
#include "gemm/strip_cpu.h"

#ifdef FM_TILES
#include "cpu/tiles.h"

/* A run's sums that have yet to be scaled and added. */
typedef struct pending_run {
  float *acc;
  const float *a_scales, *line_scales;
  int64_t vectors;
} pending_run;

FM_FORCE_INLINE void add_scaled(pending_run run, const float *sums, int64_t scale_stride) {
  for (int64_t j = 0; j < run.vectors; j++) {
    const fm_vec a_scale = fm_vec_load(run.a_scales + j * FM_VECTOR_SCALES);
    const fm_vec shared = a_scale * run.line_scales[0];
    FM_UNROLL
    for (int64_t i = 0; i < FM_STRIP_LINES; i++, sums += FM_LANES, run.acc += FM_LANES) {
      const fm_vec scale = scale_stride ? a_scale * run.line_scales[i * scale_stride] : shared;
      fm_vec_store(run.acc, fm_vec_fma(fm_vec_load(sums), scale, fm_vec_load(run.acc)));
    }
  }
}

static void add_pending(pending_run run, const float *sums, int64_t scale_stride) {
  if (scale_stride)
    add_scaled(run, sums, scale_stride);
  else
    add_scaled(run, sums, 0);
}

FM_FORCE_INLINE void multiply_run(const fm_word *lines, const fm_word *a, int64_t words,
                                  bool two_vectors) {
  fm_tiles_clear();
  for (int64_t word = 0; word < words; word += FM_LANES) {
    FM_TILE_LOAD(4, lines + word, FM_LINE_STRIDE);
    FM_TILE_LOAD(6, a + word * FM_LANES, FM_LANES);
    FM_TILE_DOT(0, 4, 6);
    FM_TILE_LOAD(5, lines + (int64_t)FM_LANES * FM_LINE_STRIDE + word, FM_LINE_STRIDE);
    FM_TILE_DOT(1, 5, 6);
    if (two_vectors) {
      FM_TILE_LOAD(7, a + FM_VECTOR_WORDS + word * FM_LANES, FM_LANES);
      FM_TILE_DOT(2, 4, 7);
      FM_TILE_DOT(3, 5, 7);
    }
  }
}

FM_FORCE_INLINE void store_run(float *sums, bool two_vectors) {
  const int64_t square = (int64_t)FM_LANES * FM_LANES;
  FM_TILE_STORE(0, sums, FM_LANES);
  FM_TILE_STORE(1, sums + square, FM_LANES);
  if (two_vectors) {
    FM_TILE_STORE(2, sums + 2 * square, FM_LANES);
    FM_TILE_STORE(3, sums + 3 * square, FM_LANES);
  }
}

void fm_multiply_strip(const fm_strip *strip, fm_upcoming_lines upcoming) {
  const fm_strip s = *strip;
  _Alignas(64) float sums[2 * FM_VECTOR_SUMS];
  pending_run pending = {0};
  upcoming.each = fm_ceil_div(fm_max(upcoming.end - upcoming.first, 0),
                              fm_ceil_div(s.vectors, 2) * fm_ceil_div(s.words, s.run_words));
  for (int64_t first = 0; first < s.vectors; first += 2) {
    const int64_t vectors = fm_min(s.vectors - first, 2);
    for (int64_t word = 0, run = 0; word < s.words; word += s.run_words, run++) {
      multiply_run(s.lines + word, s.a + first * FM_VECTOR_WORDS + word * FM_LANES,
                   fm_min(s.run_words, s.words - word), vectors == 2);
      fm_prefetch_next_lines(&upcoming);
      add_pending(pending, sums, s.scale_stride);
      store_run(sums, vectors == 2);
      pending =
          (pending_run){s.acc + first * FM_VECTOR_SUMS,
                        s.a_scales + first * FM_VECTOR_SCALES + (word >> s.a_run_shift) * FM_LANES,
                        s.line_scales + run, vectors};
    }
  }
  add_pending(pending, sums, s.scale_stride);
}
#endif
