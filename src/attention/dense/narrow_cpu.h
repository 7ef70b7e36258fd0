/* The CPU kernel's two products for a few rows, which would leave most lanes of a panel idle. Here
 * a head's elements lie along the lanes, and keys and values are read where they are. */
#ifndef FM_ATTENTION_DENSE_NARROW_CPU_H
#define FM_ATTENTION_DENSE_NARROW_CPU_H

#include "attention/dense/keys_cpu.h"

enum {
  FM_NARROW_STEP = 4, /* rows that share a pass over a tile */
  FM_NARROW_ROWS = FM_LANES == 16 ? 2 * FM_NARROW_STEP : FM_NARROW_STEP
};

typedef struct fm_narrow {
  _Alignas(
      fm_vec) fm_word q[FM_NARROW_ROWS][FM_DENSE_MAX_DIM]; /* the last repeats to a whole step */
  float acc[FM_NARROW_ROWS][FM_DENSE_MAX_DIM];
  int64_t rows;
} fm_narrow;

/* Lane i is the sum of the lanes of x[i], which are clobbered. */
FM_FORCE_INLINE fm_vec fm_sums_of(fm_vec x[FM_LANES]) {
  FM_UNROLL
  for (int level = 1; level <= FM_LANE_BITS; level++) {
    const int half = FM_LANES >> level;
    FM_UNROLL
    for (int i = 0; i < half; i++) {
      fm_vec zipped[2];
      fm_vec_zip(x[i], x[i + half], &zipped[0], &zipped[1]);
      x[i] = zipped[0] + zipped[1];
    }
  }
  return x[0];
}

FM_FORCE_INLINE void fm_prefetch_row(fm_rows rows, int64_t i) {
  for (int64_t offset = 0; i < rows.count && offset < fm_row_bytes(rows); offset += 64)
    __builtin_prefetch((const char *)rows.at[i] + offset, 0, 2);
}

/* Adds the products of `count` terms from d on. */
FM_FORCE_INLINE void fm_narrow_qk_step(fm_dtype dtype, const fm_word (*q)[FM_DENSE_MAX_DIM],
                                       const void *const *keys, int64_t d, int64_t count,
                                       fm_vec acc[FM_LANES]) {
  FM_UNROLL
  for (int i = 0; i < FM_LANES; i += FM_NARROW_STEP) {
    const fm_vec elements = fm_words_load(dtype, keys[i / FM_NARROW_STEP], d, count);
    FM_UNROLL
    for (int r = 0; r < FM_NARROW_STEP; r++)
      acc[i + r] = fm_words_dot(elements, fm_vec_load(q[r] + d / FM_WORD_DEPTH), acc[i + r]);
  }
}

/* The dot products of rows `row` on with as many keys from `first` on as fill a vector. */
FM_FORCE_INLINE fm_vec fm_narrow_qk(fm_dtype dtype, int64_t dim, const fm_narrow *narrow,
                                    int64_t row, const fm_key_tile *tile, int64_t first) {
  const void *keys[FM_LANES / FM_NARROW_STEP];
  FM_UNROLL
  for (int i = 0; i < FM_LANES / FM_NARROW_STEP; i++)
    keys[i] = tile->k[fm_min(first + i, tile->count - 1)];
  fm_vec acc[FM_LANES] = {0};
  const int64_t whole = dim / FM_VECTOR_TERMS * FM_VECTOR_TERMS;
  if (whole < dim) /* first, so that its calls find nothing in registers */
    fm_narrow_qk_step(dtype, narrow->q + row, keys, whole, dim - whole, acc);
  for (int64_t d = 0; d < whole; d += FM_VECTOR_TERMS)
    fm_narrow_qk_step(dtype, narrow->q + row, keys, d, FM_VECTOR_TERMS, acc);
  return fm_sums_of(acc);
}

FM_FORCE_INLINE void fm_narrow_scores_as(fm_dtype dtype, const fm_dense_problem *p,
                                         const fm_narrow *narrow, const fm_key_tile *tile,
                                         fm_rows upcoming, float *scores) {
  upcoming.dtype = dtype;
  enum { KEYS = FM_LANES / FM_NARROW_STEP };
  for (int64_t first = 0; first < tile->count; first += KEYS, scores += KEYS * FM_PANEL_WIDTH) {
    for (int64_t i = first; i < first + KEYS; i++)
      fm_prefetch_row(upcoming, i);
    for (int64_t i = 0; i < KEYS; i++)
      fm_vec_store(scores + i * FM_PANEL_WIDTH, (fm_vec){0});
    for (int64_t row = 0; row < narrow->rows; row += FM_NARROW_STEP) {
      float by_key[KEYS][FM_NARROW_STEP];
      const fm_vec all = fm_narrow_qk(dtype, p->dim, narrow, row, tile, first);
      memcpy(by_key, &all, sizeof all);
      for (int64_t i = 0; i < KEYS; i++)
        memcpy(scores + i * FM_PANEL_WIDTH + row, by_key[i], sizeof by_key[i]);
    }
  }
}

/* Fills the first vector of a panel with the tile's dot products, and prefetches `upcoming`. */
static inline void fm_narrow_scores(const fm_dense_problem *p, const fm_narrow *narrow,
                                    const fm_key_tile *tile, fm_rows upcoming, float *scores) {
  if (p->k.dtype == FM_E4M3)
    fm_narrow_scores_as(FM_E4M3, p, narrow, tile, upcoming, scores);
  else if (p->k.dtype == FM_E5M2)
    fm_narrow_scores_as(FM_E5M2, p, narrow, tile, upcoming, scores);
  else if (p->k.dtype == FM_F16 && FM_WORD_DEPTH == 1)
    fm_narrow_scores_as(FM_F16, p, narrow, tile, upcoming, scores);
  else
    fm_narrow_scores_as(FM_BF16, p, narrow, tile, upcoming, scores);
}

/* One pass over a tile, for FM_NARROW_STEP rows and some of their outputs. */
typedef struct fm_narrow_pass {
  float (*rows)[FM_DENSE_MAX_DIM];
  const float *probs, *carry;
  fm_rows upcoming; /* of which it prefetches one for every `passes` keys */
  int64_t passes;
} fm_narrow_pass;

/* For `vectors` of outputs from number d on, or for the `count` of a last, short one. */
FM_FORCE_INLINE void fm_narrow_pv_pass(fm_dtype dtype, int64_t vectors, int64_t count, int64_t d,
                                       const fm_key_tile *tile, fm_narrow_pass pass) {
  pass.upcoming.dtype = dtype;
  fm_vec acc[FM_NARROW_STEP * FM_PANEL_VECTORS];
  FM_UNROLL
  for (int64_t i = 0; i < FM_NARROW_STEP * vectors; i++)
    acc[i] = fm_vec_load(pass.rows[i % FM_NARROW_STEP] + d + i / FM_NARROW_STEP * FM_LANES) *
             pass.carry[i % FM_NARROW_STEP];
  const float *probs = pass.probs;
  for (int64_t key = 0, due = 0, fetched = 0; key < tile->count; key++, probs += FM_PANEL_WIDTH) {
    if (key == due) {
      fm_prefetch_row(pass.upcoming, fetched++);
      due += pass.passes;
    }
    FM_UNROLL
    for (int64_t i = 0; i < FM_NARROW_STEP * vectors; i++) {
      const fm_vec elements =
          fm_vec_load_as(dtype, tile->v[key], d + i / FM_NARROW_STEP * FM_LANES, count);
      acc[i] = fm_vec_fma(elements, fm_vec_splat(probs[i % FM_NARROW_STEP]), acc[i]);
    }
  }
  FM_UNROLL
  for (int64_t i = 0; i < FM_NARROW_STEP * vectors; i++)
    fm_vec_store(pass.rows[i % FM_NARROW_STEP] + d + i / FM_NARROW_STEP * FM_LANES, acc[i]);
}

FM_FORCE_INLINE void fm_narrow_pv_as(fm_dtype dtype, int64_t value_dim, int64_t d,
                                     const fm_key_tile *tile, fm_narrow_pass pass) {
  if (d + FM_PANEL_WIDTH <= value_dim) {
    fm_narrow_pv_pass(dtype, FM_PANEL_VECTORS, FM_LANES, d, tile, pass);
    return;
  }
  for (; d + FM_LANES <= value_dim; d += FM_LANES, pass.upcoming.count = 0)
    fm_narrow_pv_pass(dtype, 1, FM_LANES, d, tile, pass);
  if (d < value_dim) /* which takes vectors of more than FM_DENSE_DIM_STEP */
    fm_narrow_pv_pass(dtype, 1, fm_min(FM_DENSE_DIM_STEP, FM_LANES), d, tile, pass);
}

/* acc[r] = acc[r] * carry[r] + sum_i probs[i, r] * v[i], where `probs` is a panel. Each pass over
 * the tile prefetches its share of `upcoming`. */
static inline void fm_narrow_pv(const fm_dense_problem *p, fm_narrow *narrow,
                                const fm_key_tile *tile, const float *probs, const float *carry,
                                fm_rows upcoming) {
  const int64_t passes =
      fm_ceil_div(narrow->rows, FM_NARROW_STEP) * fm_ceil_div(p->value_dim, FM_PANEL_WIDTH);
  for (int64_t row = 0, done = 0; row < narrow->rows; row += FM_NARROW_STEP)
    for (int64_t d = 0; d < p->value_dim; d += FM_PANEL_WIDTH) {
      const fm_narrow_pass pass = {narrow->acc + row, probs + row, carry + row,
                                   fm_rows_share(upcoming, done++, passes), passes};
      if (p->v.dtype == FM_E4M3)
        fm_narrow_pv_as(FM_E4M3, p->value_dim, d, tile, pass);
      else if (p->v.dtype == FM_E5M2)
        fm_narrow_pv_as(FM_E5M2, p->value_dim, d, tile, pass);
      else if (p->v.dtype == FM_F16)
        fm_narrow_pv_as(FM_F16, p->value_dim, d, tile, pass);
      else
        fm_narrow_pv_as(FM_BF16, p->value_dim, d, tile, pass);
    }
}

#endif
