/* The CPU kernel's products on vectors. A tile's rows are the broadcast operand of both, S^T = KV
 * Q^T and O^T += KV^T P^T, and the second prefetches the next tile. So the accumulators are a panel
 * with a row for each output. Bound by the multiply-add units. */
#ifndef FM_ATTENTION_SPARSE_PRODUCTS_CPU_H
#define FM_ATTENTION_SPARSE_PRODUCTS_CPU_H

#include "attention/sparse/panel_cpu.h"
#include "kv_cache/load_cpu.h"

enum { FM_SPARSE_GROUP = 64 }; /* heads whose Q and accumulators fit in L2 beside a tile */

typedef struct fm_packed_tile {
  fm_word *keys;   /* as from fm_pack_rows */
  fm_word *values; /* from fm_pack_columns; the keys again where that gives the same */
} fm_packed_tile;

FM_INLINE int64_t fm_sparse_value_stride(const fm_sparse_problem *p) {
  return FM_WORD_DEPTH == 1 ? fm_sparse_key_stride(p) : fm_packed_stride(p->value_dim);
}

static inline fm_packed_tile fm_take_packed_tile(const fm_sparse_problem *p, fm_arena *arena) {
  fm_word *keys = fm_arena_take(arena, FM_SPARSE_TILE * fm_sparse_key_stride(p), sizeof(fm_word));
  if (FM_WORD_DEPTH == 1)
    return (fm_packed_tile){keys, keys};
  const int64_t values = fm_words_for(FM_SPARSE_TILE) * fm_sparse_value_stride(p);
  return (fm_packed_tile){keys, fm_arena_take(arena, values, sizeof(fm_word))};
}

FM_INLINE int64_t fm_partial_floats(const fm_sparse_problem *p) {
  return fm_round_up(p->value_dim, FM_LANES) * FM_PANEL_WIDTH;
}

/* These two take the vector of heads at `lane`. */
FM_INLINE void fm_merge_acc(const fm_sparse_problem *p, fm_sparse_partial *into,
                            const fm_sparse_partial *from, int64_t lane, fm_merge_factors factors) {
  fm_merge_vectors(into->acc + lane, from->acc + lane, p->value_dim, factors);
}

/* Each head's vector of outputs from number d on. */
FM_FORCE_INLINE void fm_load_acc(const fm_sparse_problem *p, const fm_sparse_partial *state,
                                 int64_t lane, int64_t d, fm_vec acc[FM_LANES]) {
  (void)p;
  fm_vec_load_columns(acc, state->acc + d * FM_PANEL_WIDTH + lane, FM_PANEL_WIDTH);
}

static inline void fm_pack_tile(const fm_sparse_problem *p, fm_packed_tile to,
                                const fm_sparse_tile *now) {
  const void *packed[FM_SPARSE_TILE];
  for (int64_t i = 0; i < now->count; i++) {
    fm_word *row = to.keys + i * fm_sparse_key_stride(p);
    fm_kv_load_words(now->caches[i], now->rows[i], row);
    packed[i] = row;
  }
  if (FM_WORD_DEPTH > 1) /* then the keys are rows of bf16 */
    fm_pack_columns(to.values, fm_sparse_value_stride(p),
                    (fm_rows){packed, now->count, p->value_dim, FM_BF16, NULL});
}

static inline void fm_attend_panel(const fm_sparse_problem *p, fm_packed_tile to,
                                   const fm_head_panel *part, int64_t keys, fm_rows upcoming) {
  fm_sparse_partial *state = part->state;
  const int64_t vectors = fm_ceil_div(part->heads, FM_LANES);
  fm_matmul(&(fm_product){.c = part->logits,
                          .a = to.keys,
                          .b = part->q,
                          .a_row_stride = fm_sparse_key_stride(p),
                          .a_depth_stride = 1,
                          .rows = keys,
                          .vectors = vectors,
                          .depth = fm_words_for(p->dim)});
  float carry[FM_PANEL_WIDTH];
  for (int64_t lane = 0; lane < part->heads; lane += FM_LANES)
    fm_vec_store(carry + lane, fm_update_softmax(p->scale, state, lane, part->logits, keys));
  fm_matmul(&(fm_product){.c = state->acc,
                          .a = to.values,
                          .b = part->logits,
                          .a_row_stride = 1,
                          .a_depth_stride = fm_sparse_value_stride(p),
                          .rows = p->value_dim,
                          .vectors = vectors,
                          .depth = fm_words_for(keys),
                          .carry = state->empty ? NULL : carry,
                          .upcoming = upcoming});
  state->empty = false;
}

static inline void fm_attend_tile(const fm_sparse_problem *p, fm_packed_tile packed,
                                  const fm_head_panel *panels, int64_t count,
                                  const fm_sparse_tile *now, fm_rows upcoming) {
  fm_pack_tile(p, packed, now);
  for (int64_t i = 0; i < count; i++)
    fm_attend_panel(p, packed, &panels[i], now->count, fm_rows_share(upcoming, i, count));
}

#endif
