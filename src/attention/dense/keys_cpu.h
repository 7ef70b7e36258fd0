/* Finding a tile of keys and values and packing it, for the CPU kernel. */
#ifndef FM_ATTENTION_DENSE_KEYS_CPU_H
#define FM_ATTENTION_DENSE_KEYS_CPU_H

#include "attention/dense/dense.h"
#include "cpu/matmul.h"

#include <float.h>

/* Its probabilities stay in L1 beside the values, which the second product reads by columns. */
enum { FM_KEY_TILE = 48 * FM_WORD_DEPTH }; /* a multiple of FM_TILE_ROWS */

enum { FM_VECTOR_TERMS = FM_LANES * FM_WORD_DEPTH };

/* Calls function(dtype, ...) with a cache's type as a constant. */
#define FM_FOR_KEY_TYPE(dtype, function, ...)                                 \
  ((dtype) == FM_E4M3                        ? function(FM_E4M3, __VA_ARGS__) \
   : (dtype) == FM_E5M2                      ? function(FM_E5M2, __VA_ARGS__) \
   : (dtype) == FM_F16 && FM_WORD_DEPTH == 1 ? function(FM_F16, __VA_ARGS__)  \
                                             : function(FM_BF16, __VA_ARGS__))

/* Keys `first` to `first` + `count` - 1. One that is masked or not wanted reads as zeros, and so do
 * those that follow, up to a multiple of FM_VECTOR_TERMS. */
typedef struct fm_key_tile {
  int32_t first, count;
  bool has_gaps;
  int32_t positions[FM_KEY_TILE]; /* -1 in a gap */
  float k_factors[FM_KEY_TILE];   /* from a dot product to a score, or to the argument of tanh */
  float v_scales[FM_KEY_TILE];
  const void *k[FM_KEY_TILE], *v[FM_KEY_TILE];
} fm_key_tile;

FM_INLINE void fm_leave_gap(fm_key_tile *tile, int64_t i) {
  static const uint16_t zeros[FM_DENSE_MAX_DIM];
  tile->positions[i] = -1;
  tile->k_factors[i] = tile->v_scales[i] = 0;
  tile->k[i] = tile->v[i] = zeros;
}

static inline void fm_locate_keys(const fm_dense_problem *p, const fm_dense_sequence *sequence,
                                  int64_t kv_head, fm_key_range wanted, int32_t first,
                                  fm_key_tile *tile) {
  const double factor = fm_float_or(&p->q_scale, 0, 0, 1) *
                        (p->soft_cap == 0 ? 1 : (double)p->scale / (double)p->soft_cap);
  tile->first = first;
  tile->count = (int32_t)fm_clamp(wanted.end - first, 0, FM_KEY_TILE);
  tile->has_gaps = false;
  for (int32_t i = 0; i < tile->count;) {
    const fm_key_place place = fm_dense_place(p, sequence, first + i);
    if (first + i < wanted.begin || !fm_dense_is_present(p, place)) {
      tile->has_gaps = true;
      fm_leave_gap(tile, i++);
      continue;
    }
    const double k_factor = factor * fm_dense_page_scale(p, place.page, kv_head, 0);
    const float v_scale = fm_dense_page_scale(p, place.page, kv_head, 1);
    /* A bad scale of v spoils the score, which a mask can hide, and not the probability. */
    const float k_scale = !isfinite(v_scale) ? NAN : k_factor > FLT_MAX ? FLT_MAX : (float)k_factor;
    const char *k = fm_head_row(&p->k, place, kv_head);
    const char *v = fm_head_row(&p->v, place, kv_head);
    const int64_t in_page =
        fm_min(fm_min(tile->count, sequence->keys - first) - i, p->page_size - place.number);
    const int64_t k_step = p->k.stride[1] * p->k.element_size;
    const int64_t v_step = p->v.stride[1] * p->v.element_size;
    for (int64_t j = 0; j < in_page; j++) {
      tile->positions[i + j] = first + i + (int32_t)j;
      tile->k_factors[i + j] = k_scale;
      tile->v_scales[i + j] = isfinite(v_scale) ? v_scale : 0;
      tile->k[i + j] = k + j * k_step;
      tile->v[i + j] = v + j * v_step;
    }
    i += (int32_t)in_page;
  }
  for (int64_t i = tile->count; i % FM_VECTOR_TERMS; i++)
    fm_leave_gap(tile, i);
}

FM_FORCE_INLINE void fm_prefetch_row(fm_rows rows, int64_t i) {
  for (int64_t offset = 0; i < rows.count && offset < fm_row_bytes(rows); offset += 64)
    __builtin_prefetch((const char *)rows.at[i] + offset, 0, 2);
}

/* The left operands of the two products, as fm_pack_rows and fm_pack_columns lay them out. */
typedef struct fm_packed_keys {
  fm_word *k, *v;
  int64_t k_stride, v_stride;
} fm_packed_keys;

/* Words of FM_WORD_DEPTH values, for `count` elements from d on. */
FM_FORCE_INLINE fm_vec fm_value_words(fm_dtype dtype, const void *const *rows, int64_t d,
                                      int64_t count) {
  fm_vec terms[FM_WORD_DEPTH];
  FM_UNROLL
  for (int j = 0; j < FM_WORD_DEPTH; j++)
    terms[j] = fm_vec_load_as(dtype, rows[j], d, count);
  return fm_words_join(terms);
}

/* With zeros up to a whole vector. */
FM_FORCE_INLINE void fm_load_head_words(fm_dtype dtype, const void *row, int64_t dim, fm_word *to) {
  int64_t d = 0;
  for (; d + FM_VECTOR_TERMS <= dim; d += FM_VECTOR_TERMS)
    fm_vec_store(to + d / FM_WORD_DEPTH, fm_words_load(dtype, row, d, FM_VECTOR_TERMS));
  if (d < dim)
    fm_vec_store(to + d / FM_WORD_DEPTH, fm_words_load(dtype, row, d, dim - d));
}

FM_FORCE_INLINE void fm_pack_keys_as(fm_dtype dtype, int64_t dim, int64_t value_dim,
                                     const fm_key_tile *tile, fm_packed_keys to) {
  const int64_t count = tile->count;
  for (int64_t i = 0; i < count; i++, to.k += to.k_stride)
    fm_load_head_words(dtype, tile->k[i], dim, to.k);
  for (int64_t i = 0; i < count; i += FM_WORD_DEPTH, to.v += to.v_stride) {
    const void *const *rows = tile->v + i;
    int64_t d = 0;
    for (; d + FM_LANES <= value_dim; d += FM_LANES)
      fm_vec_store(to.v + d, fm_value_words(dtype, rows, d, FM_LANES));
    if (d < value_dim)
      fm_vec_store(to.v + d, fm_value_words(dtype, rows, d, value_dim - d));
  }
}

static inline void fm_pack_keys(const fm_dense_problem *p, const fm_key_tile *tile,
                                fm_packed_keys to) {
  FM_FOR_KEY_TYPE(p->k.dtype, fm_pack_keys_as, p->dim, p->value_dim, tile, to);
}

#endif
