/* What the dense attention kernels share. */
#ifndef FM_ATTENTION_DENSE_DENSE_H
#define FM_ATTENTION_DENSE_DENSE_H

#include "core/dispatch.h"
#include "kv_cache/head_rows.h"

FM_BEGIN_C

enum { FM_DENSE_MAX_DIM = 576, FM_DENSE_MAX_VALUE_DIM = 512, FM_DENSE_DIM_STEP = 8 };

typedef enum fm_paging {
  FM_PAGES_BY_TABLE,
  FM_PAGES_BY_LISTS,
  FM_PAGES_BY_OFFSETS,
  FM_PAGES_IN_ORDER
} fm_paging;

/* k and v have four dimensions, however they came. */
typedef struct fm_dense_problem {
  fm_view q, k, v, q_offsets, q_scale, kv_scales, sink, out, lse;
  fm_view page_numbers; /* block_table, or page_indices */
  fm_view key_offsets;  /* page_indptr, or kv_offsets */
  fm_view key_lengths;  /* kv_lengths, or last_page_lengths */
  fm_paging paging;
  int32_t queries, sequences, heads, kv_heads, dim, value_dim; /* T, B, Hq, Hkv, D, V */
  int32_t pages, page_size;
  int32_t most_pages;   /* of a sequence: max_pages, the length of page_indices, pages, pages / B */
  int32_t window;       /* INT32_MAX for none */
  int32_t window_after; /* likewise, and 0 if causal */
  float scale, soft_cap;
  bool causal, batch_invariant, fp8_probabilities;
} fm_dense_problem;

typedef struct fm_dense_sequence {
  int32_t number;
  int32_t first_query, queries;
  int32_t keys;
  int32_t origin; /* its first entry of page_indices, slot or page */
} fm_dense_sequence;

/* With q_offsets, two more sequences without keys hold the rows before and after the others. */
FM_INLINE int32_t fm_dense_sequence_count(const fm_dense_problem *p) {
  return p->sequences + (p->q_offsets.dtype == FM_DTYPE_NONE ? 0 : 2);
}

/* Kernels read q_offsets from a copy in their workspace, in which each is the largest so far. */
FM_INLINE fm_view fm_dense_ordered_offsets(const fm_dense_problem *p, int32_t *copy) {
  const fm_view ordered = {copy, {1, 0, 0, 0}, FM_I32, sizeof *copy};
  return p->q_offsets.dtype == FM_DTYPE_NONE ? p->q_offsets : ordered;
}

/* All but `keys` and `origin`. */
FM_INLINE fm_dense_sequence fm_dense_queries_of(const fm_dense_problem *p, int32_t b) {
  if (p->q_offsets.dtype == FM_DTYPE_NONE) {
    const int32_t each = p->queries / p->sequences;
    const fm_dense_sequence even = {b, b * each, each, 0, 0};
    return even;
  }
  const bool before = b == p->sequences;
  const bool after = b > p->sequences;
  const int64_t first = before ? 0 : fm_length_or(&p->q_offsets, b - after, p->queries, 0);
  const int64_t end =
      after ? p->queries : fm_length_or(&p->q_offsets, before ? 0 : b + 1, p->queries, 0);
  const fm_dense_sequence ragged = {b, (int32_t)first, (int32_t)fm_max(end - first, 0), 0, 0};
  return ragged;
}

FM_INLINE fm_dense_sequence fm_dense_sequence_at(const fm_dense_problem *p, int32_t b) {
  fm_dense_sequence sequence = fm_dense_queries_of(p, b);
  if (b >= p->sequences)
    return sequence;
  const int64_t capacity = (int64_t)p->most_pages * p->page_size;
  if (p->paging == FM_PAGES_BY_TABLE || p->paging == FM_PAGES_IN_ORDER) {
    sequence.keys = (int32_t)fm_length_or(&p->key_lengths, b, capacity, capacity);
    sequence.origin = p->paging == FM_PAGES_IN_ORDER ? b * p->most_pages : 0;
    return sequence;
  }
  const int64_t limit = p->paging == FM_PAGES_BY_LISTS ? p->most_pages : capacity;
  sequence.origin = (int32_t)fm_length_or(&p->key_offsets, b, limit, 0);
  int64_t count = fm_max(fm_length_or(&p->key_offsets, b + 1, limit, 0) - sequence.origin, 0);
  if (p->paging == FM_PAGES_BY_LISTS && count > 0)
    count = (count - 1) * p->page_size + fm_length_or(&p->key_lengths, b, p->page_size, 0);
  sequence.keys = (int32_t)count;
  return sequence;
}

/* Of key s, counted from the start of the sequence's entry 0. */
FM_INLINE uint32_t fm_dense_key_offset(const fm_dense_problem *p, const fm_dense_sequence *sequence,
                                       int32_t s) {
  return (uint32_t)(p->paging == FM_PAGES_BY_OFFSETS ? sequence->origin + s : s);
}

/* As page_numbers, which is of `dtype`, has it. */
FM_INLINE int32_t fm_dense_page(const fm_dense_problem *p, const fm_dense_sequence *sequence,
                                int32_t entry, fm_dtype dtype) {
  const int64_t *stride = p->page_numbers.stride;
  if (p->paging == FM_PAGES_BY_TABLE)
    return fm_load_index(p->page_numbers.data, dtype,
                         sequence->number * stride[0] + entry * stride[1]);
  if (p->paging == FM_PAGES_BY_LISTS)
    return fm_load_index(p->page_numbers.data, dtype, (sequence->origin + entry) * stride[0]);
  return p->paging == FM_PAGES_IN_ORDER ? sequence->origin + entry : entry;
}

/* Of key s, with a page of -1 past the length. */
FM_INLINE fm_key_place fm_dense_place(const fm_dense_problem *p, const fm_dense_sequence *sequence,
                                      int32_t s) {
  const uint32_t at = fm_dense_key_offset(p, sequence, s);
  const int32_t entry = (int32_t)(at / (uint32_t)p->page_size);
  const fm_key_place place = {
      s < sequence->keys ? fm_dense_page(p, sequence, entry, p->page_numbers.dtype) : -1,
      (int32_t)at - entry * p->page_size};
  return place;
}

FM_INLINE bool fm_dense_is_present(const fm_dense_problem *p, fm_key_place place) {
  return (uint32_t)place.page < (uint32_t)p->pages;
}

/* `which` is 0 for k and 1 for v. */
FM_INLINE float fm_dense_page_scale(const fm_dense_problem *p, int64_t page, int64_t kv_head,
                                    int which) {
  const fm_view *scales = &p->kv_scales;
  return scales->data
             ? fm_load_wide(fm_at(scales, page, kv_head), scales->dtype, which * scales->stride[2])
             : 1.0f;
}

/* The keys from `begin` to `end` - 1, none if that is no range. */
typedef struct fm_key_range {
  int32_t begin, end;
} fm_key_range;

/* What the sequence's query i sees. Neither bound falls as i rises. */
FM_INLINE fm_key_range fm_dense_visible(const fm_dense_problem *p,
                                        const fm_dense_sequence *sequence, int32_t i) {
  const int64_t through = (int64_t)sequence->keys - sequence->queries + i + 1;
  const fm_key_range range = {(int32_t)fm_max(through - p->window, 0),
                              (int32_t)fm_clamp(through + p->window_after, 0, sequence->keys)};
  return range;
}

/* Whether a query may not see a key of its sequence that the kernels load beside those it sees. */
FM_INLINE bool fm_dense_may_hide_keys(const fm_dense_problem *p) {
  return p->window_after != INT32_MAX || p->window != INT32_MAX;
}

/* Whether the GPU kernels have a tiling of just these head sizes. */
FM_INLINE bool fm_dense_has_usual_sizes(const fm_dense_problem *p) {
  return p->dim % 64 == 0 && p->dim <= 256 && p->value_dim == (p->dim == 192 ? 128 : p->dim);
}

/* The most keys that a query can see. */
FM_INLINE int64_t fm_dense_most_keys(const fm_dense_problem *p) {
  return (int64_t)p->most_pages * p->page_size;
}

extern const fm_kernel fm_paged_attention_reference, fm_paged_attention_gpu,
    fm_paged_attention_sm90, fm_latent_attention_sm90;
FM_DECLARE_CPU_KERNELS(fm_paged_attention);

FM_END_C

#endif
