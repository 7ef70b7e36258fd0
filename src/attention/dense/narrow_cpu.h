/* The CPU kernel's two products for a few rows, which would leave most lanes of a panel idle. Here
 * a head's elements lie along the lanes, and keys and values are read where they are. */
#ifndef FM_ATTENTION_DENSE_NARROW_CPU_H
#define FM_ATTENTION_DENSE_NARROW_CPU_H

#include "attention/dense/keys_cpu.h"

enum {
  FM_NARROW_STEP = 4,                         /* rows that share a pass over a tile */
  FM_NARROW_KEYS = FM_LANES / FM_NARROW_STEP, /* whose dot products with those fill a vector */
  FM_NARROW_ROWS = FM_LANES == 16 ? 2 * FM_NARROW_STEP : FM_NARROW_STEP
};

typedef struct fm_narrow {
  _Alignas(
      fm_vec) fm_word q[FM_NARROW_ROWS][FM_DENSE_MAX_DIM]; /* the last repeats to a whole step */
  float acc[FM_NARROW_ROWS][FM_DENSE_MAX_DIM];
  int64_t rows;
} fm_narrow;

/* The last two are room, which only AMX needs. */
static inline void fm_start_narrow(const fm_dense_problem *p, fm_narrow *narrow, fm_rows queries,
                                   const fm_word *panel, fm_packed_keys packed) {
  (void)panel;
  (void)packed;
  narrow->rows = queries.count;
  for (int64_t i = 0; i < fm_round_up(queries.count, FM_NARROW_STEP); i++) {
    memset(narrow->acc[i], 0, (size_t)fm_round_up(p->value_dim, FM_LANES) * sizeof(float));
    fm_load_head_words(queries.dtype, queries.at[fm_min(i, queries.count - 1)], p->dim,
                       narrow->q[i]);
  }
}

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

/* Adds the products of `count` terms from d on. */
FM_FORCE_INLINE void fm_narrow_qk_step(fm_dtype dtype, const fm_word (*q)[FM_DENSE_MAX_DIM],
                                       const void *const *keys, int64_t d, int64_t count,
                                       fm_vec acc[FM_LANES]) {
  FM_UNROLL
  for (int i = 0; i < FM_NARROW_KEYS; i++) {
    const fm_vec elements = fm_words_load(dtype, keys[i], d, count);
    FM_UNROLL
    for (int r = 0; r < FM_NARROW_STEP; r++) {
      fm_vec *sum = &acc[r * FM_NARROW_KEYS + i];
      *sum = fm_words_dot(elements, fm_vec_load(q[r] + d / FM_WORD_DEPTH), *sum);
    }
  }
}

/* The dot products of rows `row` on with FM_NARROW_KEYS keys, row after row. */
FM_FORCE_INLINE fm_vec fm_narrow_qk(fm_dtype dtype, int64_t dim, const fm_narrow *narrow,
                                    int64_t row, const void *const *keys) {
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
  for (int64_t first = 0; first < fm_round_up(tile->count, FM_LANES); first += FM_NARROW_KEYS) {
    for (int64_t i = first; i < first + FM_NARROW_KEYS; i++)
      fm_prefetch_row(upcoming, i);
    for (int64_t row = 0; row < narrow->rows; row += FM_NARROW_STEP) {
      float by_row[FM_NARROW_STEP][FM_NARROW_KEYS];
      const fm_vec all = fm_narrow_qk(dtype, p->dim, narrow, row, tile->k + first);
      memcpy(by_row, &all, sizeof all);
      for (int64_t r = 0; r < FM_NARROW_STEP; r++)
        memcpy(scores + (row + r) * FM_KEY_TILE + first, by_row[r], sizeof by_row[r]);
    }
  }
}

/* Stores each row's dot products in whole vectors, FM_KEY_TILE apart, and prefetches `upcoming`. */
static inline void fm_narrow_scores(const fm_dense_problem *p, const fm_narrow *narrow,
                                    const fm_key_tile *tile, fm_rows upcoming, float *scores) {
  FM_FOR_KEY_TYPE(p->k.dtype, fm_narrow_scores_as, p, narrow, tile, upcoming, scores);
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
  for (int64_t key = 0, due = 0, fetched = 0; key < tile->count; key++, probs++) {
    if (key == due) {
      fm_prefetch_row(pass.upcoming, fetched++);
      due += pass.passes;
    }
    FM_UNROLL
    for (int64_t i = 0; i < FM_NARROW_STEP * vectors; i++) {
      const fm_vec elements =
          fm_vec_load_as(dtype, tile->v[key], d + i / FM_NARROW_STEP * FM_LANES, count);
      acc[i] = fm_vec_fma(elements, fm_vec_splat(probs[i % FM_NARROW_STEP * FM_KEY_TILE]), acc[i]);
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

/* acc[r] = acc[r] * carry[r] + sum_i probs[r, i] * v[i]. Each pass over
 * the tile prefetches its share of `upcoming`. */
static inline void fm_narrow_pv(const fm_dense_problem *p, fm_narrow *narrow,
                                const fm_key_tile *tile, const float *probs, const float *carry,
                                fm_rows upcoming) {
  const int64_t passes =
      fm_ceil_div(narrow->rows, FM_NARROW_STEP) * fm_ceil_div(p->value_dim, FM_PANEL_WIDTH);
  for (int64_t row = 0, done = 0; row < narrow->rows; row += FM_NARROW_STEP)
    for (int64_t d = 0; d < p->value_dim; d += FM_PANEL_WIDTH) {
      const fm_narrow_pass pass = {narrow->acc + row, probs + row * FM_KEY_TILE, carry + row,
                                   fm_rows_share(upcoming, done++, passes), passes};
      FM_FOR_KEY_TYPE(p->v.dtype, fm_narrow_pv_as, p->value_dim, d, tile, pass);
    }
}

#endif
