/* Attention's second product on AMX, O += P V, for up to FM_LANES rows or twice that many.
 *
 * The tiles take their left operand only by rows, so V^T P^T would need every value transposed.
 * As the right operand, values only need two keys' elements side by side. */
#ifndef FM_ATTENTION_TILES_CPU_H
#define FM_ATTENTION_TILES_CPU_H

#include "cpu/prefetcher.h"
#include "cpu/tiles.h"

enum { FM_SQUARE_TERMS = FM_LANES * FM_WORD_DEPTH };

/* Makes two vectors of such words from FM_SQUARE_TERMS elements of two keys: the even elements' and
 * the odd ones'. */
FM_FORCE_INLINE void fm_store_value_pairs(fm_word *to, fm_vec first, fm_vec second) {
  const fm_uvec a = (fm_uvec)first;
  const fm_uvec b = (fm_uvec)second;
  fm_vec_store(to, (fm_vec)((a & 0xffff) | b << 16));
  fm_vec_store(to + FM_LANES, (fm_vec)(a >> 16 | (b & 0xffff0000)));
}

/* Words from one pair of keys to the next, and floats from one row of outputs to the next. */
FM_INLINE int64_t fm_value_stride(int64_t value_dim) {
  return fm_packed_stride(fm_round_up(value_dim, FM_SQUARE_TERMS));
}

/* acc[i] = acc[i] * carry[i] + sum_k probs[i, k] * values[k] */
typedef struct fm_weighing {
  float *acc;
  const fm_word *probs;  /* FM_LANES rows, or twice that */
  const fm_word *values; /* from fm_store_value_pairs */
  const float *carry;    /* NULL overwrites acc without reading it */
  int64_t rows, value_dim;
  int64_t squares; /* of FM_SQUARE_TERMS keys */
  int64_t acc_stride, probs_stride;
} fm_weighing;

FM_INLINE int64_t fm_weighed_vectors(int64_t value_dim, int64_t d) {
  return fm_panel_vectors(fm_round_up(value_dim, FM_SQUARE_TERMS), d / FM_PANEL_WIDTH);
}

/* From sums whose even and odd elements lie apart. */
FM_FORCE_INLINE void fm_add_two_vectors(const fm_weighing *w, int64_t row, int64_t d,
                                        const fm_vec *sums) {
  fm_vec x[2];
  fm_vec_zip(sums[0], sums[1], &x[0], &x[1]);
  float *acc = w->acc + row * w->acc_stride + d;
  FM_UNROLL
  for (int half = 0; half < 2; half++, acc += FM_LANES)
    fm_vec_store(acc, w->carry ? fm_vec_fma(fm_vec_load(acc), fm_vec_splat(w->carry[row]), x[half])
                               : x[half]);
}

FM_FORCE_INLINE void fm_add_weighed(const fm_weighing *w, int64_t d, const fm_tile_sums *sums) {
  const int64_t vectors = fm_weighed_vectors(w->value_dim, d);
  for (int64_t i = 0; i < w->rows; i++)
    if (w->rows > FM_LANES)
      fm_add_two_vectors(w, i, d, &sums->at[i % FM_LANES][i / FM_LANES * 2]);
    else
      for (int64_t j = 0; j < vectors; j += 2)
        fm_add_two_vectors(w, i, d + j * FM_LANES, &sums->at[i][j]);
}

/* How often fm_weigh_values prefetches, for each FM_LANES rows. */
FM_INLINE int64_t fm_weighing_steps(int64_t value_dim, int64_t squares) {
  return fm_ceil_div(value_dim, FM_PANEL_WIDTH) * fm_ceil_div(squares, 2);
}

/* The caller begins and ends the tiles. Each panel's sums are added while the next is multiplied.
 */
static inline void fm_weigh_values(fm_weighing w, fm_prefetcher *ahead) {
  const int64_t stride = fm_value_stride(w.value_dim);
  const bool is_tall = w.rows > FM_LANES;
  const int64_t width = is_tall ? FM_SQUARE_TERMS : FM_PANEL_WIDTH;
  fm_tile_sums sums;
  int64_t d = 0;
  for (; d < w.value_dim; d += width) {
    const int64_t vectors = is_tall ? FM_PANEL_VECTORS : fm_weighed_vectors(w.value_dim, d);
    fm_tiles_clear();
    for (int64_t i = 0; i < w.squares; i += 2) {
      const fm_tiled_panel values = {w.values + i * FM_LANES * stride + d, vectors, FM_LANES,
                                     stride};
      const int64_t squares = fm_min(w.squares - i, 2);
      if (is_tall)
        fm_tiles_add_tall(w.probs + i * FM_LANES, w.probs_stride, values, squares);
      else
        fm_tiles_add(w.probs + i * FM_LANES, w.probs_stride, values, squares);
      fm_prefetch_some(ahead);
    }
    if (d)
      fm_add_weighed(&w, d - width, &sums);
    fm_tiles_store((float *)sums.at, vectors);
  }
  if (d)
    fm_add_weighed(&w, d - width, &sums);
}

#endif
