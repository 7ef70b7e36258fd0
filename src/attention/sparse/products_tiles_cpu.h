/* The functions of products_cpu.h on AMX. FM_LANES rows at a time are widened into L1, paired into
 * the tile's values, and multiplied, S^T = KV Q^T. The probabilities are then transposed for O += P
 * V, so the accumulators have a row for each head. Bound by the widening with few heads, and else
 * by L2. */
#ifndef FM_ATTENTION_SPARSE_PRODUCTS_TILES_CPU_H
#define FM_ATTENTION_SPARSE_PRODUCTS_TILES_CPU_H

#include "attention/sparse/panel_cpu.h"
#include "attention/tiles_cpu.h"
#include "kv_cache/load_cpu.h"

enum {
  FM_SPARSE_GROUP = 2 * FM_PANEL_WIDTH,
  FM_PROBS_STRIDE = FM_SPARSE_TILE / FM_WORD_DEPTH + FM_LANES
};

typedef struct fm_packed_tile {
  fm_word *keys, *values, *probs;
} fm_packed_tile;

static inline fm_packed_tile fm_take_packed_tile(const fm_sparse_problem *p, fm_arena *arena) {
  fm_packed_tile packed;
  packed.keys = fm_arena_take(arena, FM_LANES * fm_sparse_key_stride(p), sizeof(fm_word));
  packed.values = fm_arena_take(arena, fm_words_for(FM_SPARSE_TILE) * fm_value_stride(p->value_dim),
                                sizeof(fm_word));
  packed.probs = fm_arena_take(arena, 2, sizeof(fm_word[FM_LANES][FM_PROBS_STRIDE]));
  return packed;
}

FM_INLINE int64_t fm_partial_floats(const fm_sparse_problem *p) {
  return FM_PANEL_WIDTH * fm_value_stride(p->value_dim);
}

FM_INLINE void fm_merge_acc(const fm_sparse_problem *p, fm_sparse_partial *into,
                            const fm_sparse_partial *from, int64_t lane, fm_merge_factors factors) {
  const int64_t value_dim = p->value_dim;
  for (int64_t i = 0; i < FM_LANES; i++) {
    const int64_t row = (lane + i) * fm_value_stride(value_dim);
    const fm_vec kept = fm_vec_splat(factors.kept[i]);
    const float added = factors.added[i];
    for (int64_t at = row; at < row + value_dim; at += FM_LANES)
      fm_vec_store(into->acc + at, fm_vec_fma(fm_vec_load(into->acc + at), kept,
                                              fm_vec_load(from->acc + at) * added));
  }
}

FM_FORCE_INLINE void fm_load_acc(const fm_sparse_problem *p, const fm_sparse_partial *state,
                                 int64_t lane, int64_t d, fm_vec acc[FM_LANES]) {
  for (int64_t i = 0; i < FM_LANES; i++)
    acc[i] = fm_vec_load(state->acc + (lane + i) * fm_value_stride(p->value_dim) + d);
}

/* Rows `first` to `first` + FM_LANES - 1, with zeros past the last. */
static inline void fm_pack_strip(const fm_sparse_problem *p, fm_packed_tile to,
                                 const fm_sparse_tile *now, int64_t first, fm_prefetcher *ahead) {
  const int64_t stride = fm_sparse_key_stride(p);
  const int64_t words = fm_words_for(p->value_dim);
  for (int64_t i = 0; i < FM_LANES; i += 2) {
    fm_word *pair = to.keys + i * stride;
    for (int64_t j = 0, row = first + i; j < 2; j++, row++) {
      fm_prefetch_some(ahead);
      if (row < now->count)
        fm_kv_load_words(now->caches[row], now->rows[row], pair + j * stride);
      else
        memset(pair + j * stride, 0, (size_t)stride * sizeof *pair);
    }
    fm_word *values = to.values + (first + i) / 2 * fm_value_stride(p->value_dim);
    for (int64_t word = 0; word < words; word += FM_LANES)
      fm_store_value_pairs(values + 2 * word, fm_vec_load(pair + word),
                           fm_vec_load(pair + stride + word));
  }
}

static inline void fm_score_tile(const fm_sparse_problem *p, fm_packed_tile packed,
                                 const fm_head_panel *panels, int64_t count,
                                 const fm_sparse_tile *now) {
  fm_prefetcher ahead = fm_prefetcher_of(fm_bytes_of_tile(now), now->count);
  for (int i = 0; i < FM_LANES; i++)
    fm_prefetch_some(&ahead);
  for (int64_t first = 0; first < fm_round_up(now->count, FM_SQUARE_TERMS); first += FM_LANES) {
    fm_pack_strip(p, packed, now, first, &ahead);
    for (const fm_head_panel *part = panels; part < panels + count; part++) {
      const fm_tiled_panel q = {part->q, fm_ceil_div(part->heads, FM_LANES), FM_LANES,
                                FM_PANEL_WIDTH};
      fm_tiles_clear();
      fm_tiles_add(packed.keys, fm_sparse_key_stride(p), q, fm_ceil_div(p->dim, FM_SQUARE_TERMS));
      fm_tiles_store(part->logits + first * FM_PANEL_WIDTH, q.vectors);
    }
  }
}

/* From a panel's column of words to a row for each head, with zeros up to a whole square. */
static inline void fm_transpose_probs(fm_word *to, const fm_word *column, int64_t words) {
  for (int64_t word = 0; word < words; word += FM_LANES) {
    fm_vec square[FM_LANES];
    FM_UNROLL
    for (int64_t i = 0; i < FM_LANES; i++)
      square[i] =
          word + i < words ? fm_vec_load(column + (word + i) * FM_PANEL_WIDTH) : (fm_vec){0};
    fm_vec_transpose(square);
    FM_UNROLL
    for (int64_t i = 0; i < FM_LANES; i++)
      fm_vec_store(to + i * FM_PROBS_STRIDE + word, square[i]);
  }
}

static inline void fm_attend_tile(const fm_sparse_problem *p, fm_packed_tile packed,
                                  const fm_head_panel *panels, int64_t count,
                                  const fm_sparse_tile *now, fm_rows upcoming) {
  const int64_t squares = fm_ceil_div(now->count, FM_SQUARE_TERMS);
  const int64_t stride = fm_value_stride(p->value_dim);
  fm_checkpoint();
  fm_tiles_begin();
  fm_score_tile(p, packed, panels, count, now);
  for (int64_t i = 0; i < count; i++) {
    const fm_head_panel *part = &panels[i];
    const int64_t steps =
        fm_ceil_div(part->heads, FM_LANES) * fm_weighing_steps(p->value_dim, squares);
    fm_prefetcher ahead = fm_prefetcher_of(fm_rows_share(upcoming, i, count), steps);
    for (int64_t lane = 0, rows = 0; lane < part->heads; lane += rows) {
      float carry[2 * FM_LANES];
      for (rows = 0; rows < (int64_t)FM_COUNT(carry) && lane + rows < part->heads;
           rows += FM_LANES) {
        fm_vec_store(carry + rows, fm_update_softmax(p->scale, part->state, lane + rows,
                                                     part->logits, now->count));
        fm_transpose_probs(packed.probs + rows * FM_PROBS_STRIDE, part->logits + lane + rows,
                           fm_words_for(now->count));
      }
      fm_weigh_values((fm_weighing){.acc = part->state->acc + lane * stride,
                                    .probs = packed.probs,
                                    .values = packed.values,
                                    .carry = part->state->empty ? NULL : carry,
                                    .rows = rows,
                                    .value_dim = p->value_dim,
                                    .squares = squares,
                                    .acc_stride = stride,
                                    .probs_stride = FM_PROBS_STRIDE},
                      &ahead);
    }
    part->state->empty = false;
  }
  fm_tiles_end();
}

#endif
