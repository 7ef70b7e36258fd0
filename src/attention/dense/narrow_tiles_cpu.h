/* The functions of narrow_cpu.h on AMX, where a product costs the same for one row as for FM_LANES.
 * Keys are widened into L1 for S^T = K Q^T, and values paired there for O += P V. */
#ifndef FM_ATTENTION_DENSE_NARROW_TILES_CPU_H
#define FM_ATTENTION_DENSE_NARROW_TILES_CPU_H

#include "attention/dense/keys_cpu.h"
#include "attention/tiles_cpu.h"

enum { FM_NARROW_ROWS = FM_LANES };

typedef struct fm_narrow {
  _Alignas(fm_vec) float acc[FM_NARROW_ROWS][FM_DENSE_MAX_DIM];
  const fm_word *q; /* a panel */
  fm_packed_keys packed;
  int64_t rows;
} fm_narrow;

static inline void fm_start_narrow(const fm_dense_problem *p, fm_narrow *narrow, fm_rows queries,
                                   fm_word *panel, fm_packed_keys packed) {
  fm_pack_panel(panel, queries);
  narrow->q = panel;
  narrow->packed = packed;
  narrow->rows = queries.count;
  for (int64_t i = 0; i < narrow->rows; i++)
    memset(narrow->acc[i], 0, (size_t)fm_round_up(p->value_dim, FM_SQUARE_TERMS) * sizeof(float));
}

/* With a constant `rows`, only their part of the transposition is compiled. */
FM_FORCE_INLINE void fm_transpose_scores(float *to, const fm_tile_sums *sums, int64_t rows) {
  fm_vec square[FM_LANES];
  fm_vec_load_columns(square, (const float *)sums->at, FM_PANEL_WIDTH);
  FM_UNROLL
  for (int64_t i = 0; i < rows; i++)
    fm_vec_store(to + i * FM_KEY_TILE, square[i]);
}

static inline void fm_store_scores(float *to, const fm_tile_sums *sums, int64_t rows) {
  if (rows <= FM_LANES / 4)
    fm_transpose_scores(to, sums, FM_LANES / 4);
  else
    fm_transpose_scores(to, sums, FM_LANES);
}

FM_FORCE_INLINE void fm_narrow_scores_as(fm_dtype dtype, const fm_dense_problem *p,
                                         const fm_narrow *narrow, const fm_key_tile *tile,
                                         fm_rows upcoming, float *scores) {
  upcoming.dtype = dtype;
  const fm_packed_keys packed = narrow->packed;
  const int64_t dim = p->dim;
  fm_tile_sums sums;
  int64_t first = 0;
  for (; first < tile->count; first += FM_LANES) {
    for (int64_t i = 0; i < FM_LANES; i++) {
      fm_prefetch_row(upcoming, first + i);
      fm_load_head_words(dtype, tile->k[first + i], dim, packed.k + i * packed.k_stride);
    }
    FM_TILE_ZERO(0);
    fm_tiles_add(packed.k, packed.k_stride, (fm_tiled_panel){narrow->q, 1, 0, FM_PANEL_WIDTH},
                 fm_ceil_div(dim, FM_SQUARE_TERMS));
    if (first)
      fm_store_scores(scores + first - FM_LANES, &sums, narrow->rows);
    fm_tiles_store((float *)sums.at, 1);
  }
  if (first)
    fm_store_scores(scores + first - FM_LANES, &sums, narrow->rows);
}

/* It begins the tiles, and fm_narrow_pv ends them. */
static inline void fm_narrow_scores(const fm_dense_problem *p, const fm_narrow *narrow,
                                    const fm_key_tile *tile, fm_rows upcoming, float *scores) {
  fm_tiles_begin();
  FM_FOR_KEY_TYPE(p->k.dtype, fm_narrow_scores_as, p, narrow, tile, upcoming, scores);
}

FM_FORCE_INLINE void fm_pair_values(fm_dtype dtype, int64_t value_dim, const fm_key_tile *tile,
                                    fm_rows upcoming, fm_word *to) {
  upcoming.dtype = dtype;
  const int64_t keys = fm_round_up(tile->count, FM_SQUARE_TERMS);
  for (int64_t i = 0; i < keys; i += 2, to += fm_value_stride(value_dim)) {
    const void *first = tile->v[i];
    const void *second = tile->v[i + 1];
    fm_prefetch_row(upcoming, i);
    fm_prefetch_row(upcoming, i + 1);
    int64_t d = 0;
    for (; d + FM_SQUARE_TERMS <= value_dim; d += FM_SQUARE_TERMS)
      fm_store_value_pairs(to + d, fm_words_load(dtype, first, d, FM_SQUARE_TERMS),
                           fm_words_load(dtype, second, d, FM_SQUARE_TERMS));
    if (d < value_dim)
      fm_store_value_pairs(to + d, fm_words_load(dtype, first, d, value_dim - d),
                           fm_words_load(dtype, second, d, value_dim - d));
  }
}

static inline void fm_narrow_pv(const fm_dense_problem *p, fm_narrow *narrow,
                                const fm_key_tile *tile, float *probs, const float *carry,
                                fm_rows upcoming) {
  const int64_t count = tile->count;
  const int64_t squares = fm_ceil_div(count, FM_SQUARE_TERMS);
  for (float *row = probs; row < probs + narrow->rows * FM_KEY_TILE; row += FM_KEY_TILE)
    for (int64_t i = 0; i < squares * FM_SQUARE_TERMS; i += FM_LANES)
      fm_words_store_terms(row, i, i < count ? fm_words_round(fm_vec_load(row + i)) : (fm_vec){0});
  FM_FOR_KEY_TYPE(p->v.dtype, fm_pair_values, p->value_dim, tile, upcoming, narrow->packed.v);
  fm_weigh_values((fm_weighing){.acc = narrow->acc[0],
                                .probs = probs,
                                .values = narrow->packed.v,
                                .carry = carry,
                                .rows = narrow->rows,
                                .value_dim = p->value_dim,
                                .squares = squares,
                                .acc_stride = FM_DENSE_MAX_DIM,
                                .probs_stride = FM_KEY_TILE},
                  &(fm_prefetcher){0});
  fm_tiles_end();
}

#endif
