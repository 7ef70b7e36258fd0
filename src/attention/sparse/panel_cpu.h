/* A panel of a query's heads in the CPU kernel, and its online softmax. */
#ifndef FM_ATTENTION_SPARSE_PANEL_CPU_H
#define FM_ATTENTION_SPARSE_PANEL_CPU_H

#include "attention/softmax_cpu.h"
#include "attention/sparse/lists_cpu.h"

/* One panel of heads over some rows. A score is sign(scale) * q . kv. */
typedef struct fm_sparse_partial {
  bool empty; /* then `acc` is undefined */
  fm_panel_softmax softmax;
  /* row_sum of the probabilities as words hold them, so that their rounding cancels in out. */
  float divisor[FM_PANEL_WIDTH];
  _Alignas(FM_ARENA_ALIGNMENT) float acc[]; /* in the order that the products choose */
} fm_sparse_partial;

typedef struct fm_head_panel {
  int64_t first_head, heads;
  fm_word *q;
  float *logits; /* FM_SPARSE_TILE rows, which then become words of probabilities */
  fm_sparse_partial *merged, *latest;
  fm_sparse_partial *state; /* the one of those two that takes the next tile */
} fm_head_panel;

FM_INLINE int64_t fm_sparse_key_stride(const fm_sparse_problem *p) {
  return fm_packed_stride(fm_words_for(p->dim));
}

/* Turns the vector of heads at `lane` from dot products into probabilities, and returns the factor
 * that brings their accumulators to the new maximum. */
static inline fm_vec fm_update_softmax(float scale, fm_sparse_partial *state, int64_t lane,
                                       float *logits, int64_t keys) {
  float *column = logits + lane;
  const float sign = copysignf(1, scale);
  fm_vec row_max = fm_vec_load(state->softmax.row_max + lane);
  for (int64_t i = 0; i < keys; i++) {
    const fm_vec held = fm_saturate_score(fm_vec_load(column + i * FM_PANEL_WIDTH) * sign);
    fm_vec_store(column + i * FM_PANEL_WIDTH, held);
    row_max = fm_vec_max(held, row_max);
  }

  const float to_log2 = fabsf(scale) * FM_LOG2_E;
  fm_vec tile_sum = {0};
  fm_vec divisor = {0};
  for (int64_t word = 0; word < fm_words_for(keys); word++) {
    fm_vec terms[FM_WORD_DEPTH] = {0};
    FM_UNROLL
    for (int j = 0; j < FM_WORD_DEPTH; j++) {
      const int64_t i = word * FM_WORD_DEPTH + j;
      if (i >= keys)
        continue;
      const fm_vec prob =
          fm_vec_exp2((fm_vec_load(column + i * FM_PANEL_WIDTH) - row_max) * to_log2);
      terms[j] = fm_words_round(prob);
      tile_sum += prob;
      divisor += terms[j];
    }
    fm_vec_store(column + word * FM_PANEL_WIDTH, fm_words_join(terms));
  }

  const fm_vec carry = fm_softmax_advance(&state->softmax, lane, to_log2, row_max, tile_sum);
  fm_vec_store(state->divisor + lane,
               fm_vec_fma(fm_vec_load(state->divisor + lane), carry, divisor));
  return carry;
}

#endif
