/* What the compressor's kernels share. Each makes all entries before it saves any row, as a call's
 * last rows may take the places in the ring of those that its first entries need. */
#ifndef FM_KV_CACHE_COMPRESS_H
#define FM_KV_CACHE_COMPRESS_H

#include "core/batch.h"
#include "core/dispatch.h"
#include "kv_cache/cache.h"

FM_BEGIN_C

#define FM_COMPRESS_MAX_RATIO 512

typedef struct fm_compress_problem {
  fm_view x, gate, bias, norm_weight, cos, sin, positions, state, slots;
  fm_view matrix;               /* an f32 `out` */
  fm_kv_cache cache;            /* any other; its `slots` counts those of either */
  fm_page_table batch;          /* only says which sequence a token is in */
  int32_t tokens, columns, dim; /* T, C, D */
  int32_t ratio, span, ring;    /* span is W */
  int32_t table_rows, rope_dim; /* P and R, which is 0 without RoPE */
  float epsilon;
  bool has_gate; /* otherwise `gate` is x, to be loaded and ignored */
  bool skips_norm;
} fm_compress_problem;

/* The entry that row t closes. */
typedef struct fm_compress_entry {
  int32_t t;
  fm_token last;
  int32_t slot; /* -1 if there is nothing to write */
} fm_compress_entry;

FM_INLINE fm_compress_entry fm_compress_entry_at(const fm_compress_problem *p, int32_t t) {
  fm_compress_entry entry = {t, fm_token_at(&p->batch, &p->positions, t), -1};
  if (entry.last.position >= 0 && entry.last.position % p->ratio == p->ratio - 1) {
    const int32_t slot =
        p->slots.data ? fm_index_at(&p->slots, t, 0) : entry.last.position / p->ratio;
    entry.slot = fm_kv_has_slot(&p->cache, slot) ? slot : -1;
  }
  return entry;
}

/* Whether the call has the position `apart` from a token's, that many rows from its row t. */
FM_INLINE bool fm_compress_has_neighbour(const fm_compress_problem *p, int32_t t, fm_token token,
                                         int32_t apart) {
  if ((uint32_t)(t + apart) >= (uint32_t)p->tokens)
    return false;
  const fm_token other = fm_token_at(&p->batch, &p->positions, t + apart);
  return other.sequence == token.sequence && other.position == token.position + apart;
}

/* D elements each. */
typedef struct fm_compress_row {
  const char *x; /* NULL if the row is left out */
  const char *gate;
} fm_compress_row;

/* The first column that row j of an entry's W contributes. */
FM_INLINE int32_t fm_compress_column(const fm_compress_problem *p, int32_t j) {
  return j < p->ratio ? 0 : p->dim;
}

/* NULL if there is none. */
FM_INLINE const char *fm_compress_bias(const fm_compress_problem *p, int32_t j) {
  if (!p->bias.data)
    return NULL;
  const int64_t row = j < p->ratio ? j : j - p->ratio;
  return (const char *)p->bias.data +
         (row * p->bias.stride[0] + fm_compress_column(p, j)) * p->bias.element_size;
}

/* Row j of an entry's W, oldest first. */
FM_INLINE fm_compress_row fm_compress_row_of(const fm_compress_problem *p, fm_compress_entry entry,
                                             int32_t j) {
  const int32_t apart = j + 1 - p->span;
  const int32_t position = entry.last.position + apart;
  const int64_t skip = (int64_t)fm_compress_column(p, j) * p->x.element_size;
  fm_compress_row row = {NULL, NULL};
  if (position < 0)
    return row;
  if (fm_compress_has_neighbour(p, entry.t, entry.last, apart)) {
    row.x = (const char *)fm_at(&p->x, entry.t + apart, 0) + skip;
    row.gate = (const char *)fm_at(&p->gate, entry.t + apart, 0) + skip;
  } else if (p->state.data) {
    row.x = (const char *)fm_at(&p->state, entry.last.sequence, position % p->ring) + skip;
    row.gate = row.x + (int64_t)p->columns * p->x.element_size;
  }
  return row;
}

/* Where row t is saved, or NULL if it is padding or a later row takes its place. Needs a state. */
FM_INLINE char *fm_compress_saved_row(const fm_compress_problem *p, int32_t t) {
  const fm_token token = fm_token_at(&p->batch, &p->positions, t);
  if (token.position < 0 || fm_compress_has_neighbour(p, t, token, p->ring))
    return NULL;
  return (char *)fm_at(&p->state, token.sequence, token.position % p->ring);
}

static inline void fm_compress_save(const fm_compress_problem *p, int32_t t) {
  char *to = fm_compress_saved_row(p, t);
  const size_t bytes = (size_t)p->columns * (size_t)p->x.element_size;
  if (to) {
    memcpy(to, fm_at(&p->x, t, 0), bytes);
    memcpy(to + bytes, fm_at(&p->gate, t, 0), bytes);
  }
}

/* An entry's row of cos and sin, or -1 if they lack it and the entry becomes NaN. */
FM_INLINE int32_t fm_compress_angles(const fm_compress_problem *p, fm_compress_entry entry) {
  const int32_t first = entry.last.position + 1 - p->ratio;
  return !p->rope_dim || first < p->table_rows ? first : -1;
}

/* What normalizes an entry, given the sum of its squares. */
FM_INLINE float fm_compress_factor(const fm_compress_problem *p, float squares) {
  return p->skips_norm ? 1 : 1 / sqrtf(squares / (float)p->dim + p->epsilon);
}

FM_INLINE float fm_compress_weight(const fm_compress_problem *p, int32_t d) {
  const fm_view *weight = &p->norm_weight;
  return weight->data ? fm_load_float(weight->data, weight->dtype, d * weight->stride[0]) : 1.0f;
}

extern const fm_kernel fm_compress_reference, fm_compress_gpu;
FM_DECLARE_CPU_KERNELS(fm_compress);

FM_END_C

#endif
