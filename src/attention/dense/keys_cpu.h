/* Finding a tile of keys and values and packing it, for the CPU kernel. */
#ifndef FM_ATTENTION_DENSE_KEYS_CPU_H
#define FM_ATTENTION_DENSE_KEYS_CPU_H

#include "attention/dense/dense.h"
#include "cpu/matmul.h"

#include <float.h>

/* Its probabilities stay in L1 beside the values, which the second product reads by columns. */
enum { FM_KEY_TILE = 48 * FM_WORD_DEPTH }; /* a multiple of FM_TILE_ROWS */

/* Keys `first` to `first` + `count` - 1. One that is masked or not wanted reads as zeros. */
typedef struct fm_key_tile {
  int32_t first, count;
  bool has_gaps;
  int32_t positions[FM_KEY_TILE]; /* -1 in a gap */
  float k_factors[FM_KEY_TILE];   /* from a dot product to a score, or to the argument of tanh */
  float v_scales[FM_KEY_TILE];
  const void *k[FM_KEY_TILE], *v[FM_KEY_TILE];
} fm_key_tile;

static inline void fm_locate_keys(const fm_dense_problem *p, const fm_dense_sequence *sequence,
                                  int64_t kv_head, fm_key_range wanted, int32_t first,
                                  fm_key_tile *tile) {
  static const uint16_t zeros[FM_DENSE_MAX_DIM];
  const double factor = fm_float_or(&p->q_scale, 0, 0, 1) *
                        (p->soft_cap == 0 ? 1 : (double)p->scale / (double)p->soft_cap);
  tile->first = first;
  tile->count = (int32_t)fm_clamp(wanted.end - first, 0, FM_KEY_TILE);
  tile->has_gaps = false;
  for (int32_t i = 0; i < tile->count;) {
    const fm_key_place place = fm_dense_place(p, sequence, first + i);
    if (first + i < wanted.begin || !fm_dense_is_present(p, place)) {
      tile->has_gaps = true;
      tile->positions[i] = -1;
      tile->k_factors[i] = tile->v_scales[i] = 0;
      tile->k[i] = tile->v[i] = zeros;
      i++;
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
    for (int64_t j = 0; j < in_page; j++, i++) {
      tile->positions[i] = first + i;
      tile->k_factors[i] = k_scale;
      tile->v_scales[i] = isfinite(v_scale) ? v_scale : 0;
      tile->k[i] = k + j * p->k.stride[1] * p->k.element_size;
      tile->v[i] = v + j * p->v.stride[1] * p->v.element_size;
    }
  }
}

/* The left operands of the two products, as fm_pack_rows and fm_pack_columns lay them out. */
typedef struct fm_packed_keys {
  fm_word *k, *v;
  int64_t k_stride, v_stride;
} fm_packed_keys;

enum { FM_VECTOR_TERMS = FM_LANES * FM_WORD_DEPTH };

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
    const void *rows[FM_WORD_DEPTH]; /* a repeated last row meets a probability of 0 */
    for (int j = 0; j < FM_WORD_DEPTH; j++)
      rows[j] = tile->v[fm_min(i + j, count - 1)];
    int64_t d = 0;
    for (; d + FM_LANES <= value_dim; d += FM_LANES)
      fm_vec_store(to.v + d, fm_value_words(dtype, rows, d, FM_LANES));
    if (d < value_dim)
      fm_vec_store(to.v + d, fm_value_words(dtype, rows, d, value_dim - d));
  }
}

static inline void fm_pack_keys(const fm_dense_problem *p, const fm_key_tile *tile,
                                fm_packed_keys to) {
  if (p->k.dtype == FM_E4M3)
    fm_pack_keys_as(FM_E4M3, p->dim, p->value_dim, tile, to);
  else if (p->k.dtype == FM_E5M2)
    fm_pack_keys_as(FM_E5M2, p->dim, p->value_dim, tile, to);
  else if (p->k.dtype == FM_F16 && FM_WORD_DEPTH == 1)
    fm_pack_keys_as(FM_F16, p->dim, p->value_dim, tile, to);
  else
    fm_pack_keys_as(FM_BF16, p->dim, p->value_dim, tile, to);
}

#endif
