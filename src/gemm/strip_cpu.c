/* fm_multiply_strip on vectors. A run's sums for TILE_LINES lines by up to TILE_VECTORS vectors
 * stay in registers. That run of a comes from L2 once, and then serves the strip's other lines from
 * L1. Bound by the multiply-add units. */
#include "gemm/strip_cpu.h"

#ifndef FM_TILES
enum {
/* The accumulators take 24 of 32 registers, or 12 of 16. Without FMA, products need some too. */
#if FM_LANES == 16 || defined(FM_NEON)
  TILE_LINES = 8,
  TILE_VECTORS = 3
#else
  TILE_LINES = 4,
  TILE_VECTORS = FM_LANES == 8 ? 3 : 2
#endif
};

FM_FORCE_INLINE void add_tile(const fm_strip *s, int64_t first, int64_t vectors, int64_t line,
                              int64_t word, int64_t run) {
  fm_vec sums[TILE_LINES][TILE_VECTORS] = {0};
  const fm_word *a = s->a + first * FM_VECTOR_WORDS + word * FM_LANES;
  const fm_word *b = s->lines + line * FM_LINE_STRIDE + word;
  const fm_word *end = b + fm_min(s->run_words, s->words - word);
  do {
    FM_UNROLL
    for (int64_t i = 0; i < TILE_LINES; i++) {
      const fm_vec weight = fm_vec_splat(b[i * FM_LINE_STRIDE]);
      FM_UNROLL
      for (int64_t j = 0; j < vectors; j++)
        sums[i][j] = fm_words_dot(weight, fm_vec_load(a + j * FM_VECTOR_WORDS), sums[i][j]);
    }
    a += FM_LANES;
  } while (++b < end);
  const float *a_scales =
      s->a_scales + first * FM_VECTOR_SCALES + (word >> s->a_run_shift) * FM_LANES;
  const int64_t scale_stride = s->scale_stride;
  const float *line_scales = s->line_scales + line * scale_stride + run;
  float *acc = s->acc + first * FM_VECTOR_SUMS + line * FM_LANES;
  FM_UNROLL
  for (int64_t i = 0; i < TILE_LINES; i++) {
    const float line_scale = line_scales[i * scale_stride];
    FM_UNROLL
    for (int64_t j = 0; j < vectors; j++) {
      float *at = acc + j * FM_VECTOR_SUMS + i * FM_LANES;
      const fm_vec scale = fm_vec_load(a_scales + j * FM_VECTOR_SCALES) * line_scale;
      fm_vec_store(at, fm_vec_fma(sums[i][j], scale, fm_vec_load(at)));
    }
  }
}

FM_FORCE_INLINE void add_vectors(const fm_strip *s, int64_t first, int64_t vectors,
                                 fm_upcoming_lines *upcoming) {
  for (int64_t word = 0, run = 0; word < s->words; word += s->run_words, run++)
    for (int64_t line = 0; line < FM_STRIP_LINES; line += TILE_LINES) {
      fm_prefetch_next_lines(upcoming);
      add_tile(s, first, vectors, line, word, run);
    }
}

void fm_multiply_strip(const fm_strip *strip, fm_upcoming_lines upcoming) {
  const int64_t tiles = fm_ceil_div(strip->vectors, TILE_VECTORS) * (FM_STRIP_LINES / TILE_LINES) *
                        fm_ceil_div(strip->words, strip->run_words);
  upcoming.each = fm_ceil_div(FM_STRIP_LINES, tiles);
  for (int64_t first = 0, vectors = 0; first < strip->vectors; first += vectors) {
    const int64_t left = strip->vectors - first;
    vectors = left == 4 ? 2 : fm_min(left, TILE_VECTORS); /* a single one has too few chains */
    if (TILE_VECTORS > 2 && vectors > 2)
      add_vectors(strip, first, TILE_VECTORS, &upcoming);
    else if (vectors == 2)
      add_vectors(strip, first, 2, &upcoming);
    else
      add_vectors(strip, first, 1, &upcoming);
  }
}
#endif
