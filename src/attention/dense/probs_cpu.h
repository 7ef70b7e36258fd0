/* From scores to probabilities in the dense CPU kernel: the soft cap, masks and value scales. */
#ifndef FM_ATTENTION_DENSE_PROBS_CPU_H
#define FM_ATTENTION_DENSE_PROBS_CPU_H

#include "attention/dense/keys_cpu.h"
#include "attention/softmax_cpu.h"

/* A logit is a score times fm_score_unit. */
typedef struct fm_panel_state {
  fm_panel_softmax softmax;
  /* The scale of `acc`: the largest product of a probability and its value's scale. So the term
   * that counts most is 1, which a word holds exactly. */
  float unit[FM_PANEL_WIDTH];
  float acc[]; /* a row for each of the V outputs */
} fm_panel_state;

FM_INLINE float fm_score_unit(const fm_dense_problem *p) {
  return p->soft_cap == 0 ? p->scale : p->soft_cap;
}

static inline void fm_clear_state(const fm_dense_problem *p, fm_panel_state *state, int64_t rows) {
  for (int64_t lane = 0; lane < rows; lane += FM_LANES) {
    fm_softmax_clear(&state->softmax, lane);
    fm_vec_store(state->unit + lane, fm_vec_splat(p->kv_scales.data ? FLT_MIN : 1));
    for (int64_t d = 0; d < fm_round_up(p->value_dim, FM_LANES); d++)
      fm_vec_store(state->acc + d * FM_PANEL_WIDTH + lane, (fm_vec){0});
  }
}

/* Near 0 by its series, since a large cap would magnify what 1 - exp(-2x) loses there. */
FM_INLINE fm_vec fm_vec_tanh(fm_vec x) {
  static const float series[] = {62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
  const fm_vec magnitude = (fm_vec)fm_vec_magnitude(x);
  const fm_vec decay = fm_vec_exp2(magnitude * (-2 * FM_LOG2_E));
  const fm_vec far = (fm_vec)((fm_uvec)((1 - decay) / (1 + decay)) | ((fm_uvec)x & 0x80000000));
  fm_vec near = fm_vec_splat(series[0]);
  FM_UNROLL
  for (size_t i = 1; i < FM_COUNT(series); i++)
    near = fm_vec_fma(near, x * x, fm_vec_splat(series[i]));
  return fm_vec_select(magnitude < 0.25f, near * x, far);
}

FM_FORCE_INLINE fm_vec fm_score_of(bool capped, fm_vec x) {
  return capped ? fm_vec_tanh(x) : fm_saturate_score(x);
}

FM_INLINE fm_vec fm_mask_score(fm_vec score, fm_ivec position, fm_ivec begin, fm_ivec end) {
  return fm_vec_select((position >= begin) & (position < end), score, fm_vec_splat(-INFINITY));
}

/* What a tile gives a vector of rows. `unit` is its largest probability times its value's scale. */
typedef struct fm_tile_totals {
  fm_vec row_max, sum, unit;
} fm_tile_totals;

/* Takes those in, and returns the accumulators' rescale factor. */
FM_FORCE_INLINE fm_vec fm_advance_state(const fm_dense_problem *p, fm_panel_state *state,
                                        int64_t lane, fm_tile_totals totals) {
  const fm_vec carry = fm_softmax_advance(&state->softmax, lane, fm_score_unit(p) * FM_LOG2_E,
                                          totals.row_max, totals.sum);
  if (!p->kv_scales.data)
    return carry;
  const fm_vec earlier = fm_vec_load(state->unit + lane) * carry;
  const fm_vec unit = fm_vec_max(earlier, totals.unit);
  fm_vec_store(state->unit + lane, unit);
  return earlier / unit;
}

/* A vector of rows against the first `keys` of a tile. */
typedef struct fm_score_column {
  float *at; /* within a panel of `keys` rows */
  int64_t keys;
  bool masked;        /* whether any lane may miss any key */
  fm_ivec begin, end; /* what each lane sees */
} fm_score_column;

/* Turns dot products into scores, and returns the largest of them and `row_max`. */
FM_FORCE_INLINE fm_vec fm_score(bool capped, const fm_key_tile *tile, fm_score_column column,
                                fm_vec row_max) {
  for (int64_t i = 0; i < column.keys; i++) {
    float *at = column.at + i * FM_PANEL_WIDTH;
    fm_vec score = fm_score_of(capped, fm_vec_load(at) * tile->k_factors[i]);
    if (column.masked)
      score = fm_mask_score(score, fm_ivec_splat(tile->positions[i]), column.begin, column.end);
    fm_vec_store(at, score);
    row_max = fm_vec_max(score, row_max);
  }
  return row_max;
}

static inline void fm_probs_to_words(float *column, int64_t keys) {
  for (int64_t word = 0; word < fm_words_for(keys); word++) {
    fm_vec terms[FM_WORD_DEPTH];
    FM_UNROLL
    for (int j = 0; j < FM_WORD_DEPTH; j++) {
      const int64_t i = word * FM_WORD_DEPTH + j;
      terms[j] = i < keys ? fm_words_round(fm_vec_load(column + i * FM_PANEL_WIDTH)) : (fm_vec){0};
    }
    fm_vec_store(column + word * FM_PANEL_WIDTH, fm_words_join(terms));
  }
}

/* Turns the dot products of the rows at `lane` into probabilities times their values' scales, and
 * returns the accumulators' rescale factor. A lane that sees none of the keys keeps every bit of
 * its state. */
static inline fm_vec fm_find_probs(const fm_dense_problem *p, const fm_key_tile *tile,
                                   fm_score_column column, fm_panel_state *state, int64_t lane) {
  const fm_vec before = fm_vec_load(state->softmax.row_max + lane);
  const fm_vec row_max = p->soft_cap == 0 ? fm_score(false, tile, column, before)
                                          : fm_score(true, tile, column, before);
  const float to_log2 = fm_score_unit(p) * FM_LOG2_E;
  fm_vec tile_sum = {0};
  fm_vec unit = fm_vec_splat(FLT_MIN);
  for (int64_t i = 0; i < column.keys; i++) {
    float *at = column.at + i * FM_PANEL_WIDTH;
    const fm_vec probability = fm_vec_exp2((fm_vec_load(at) - row_max) * to_log2);
    const fm_vec scaled = probability * tile->v_scales[i];
    tile_sum += probability;
    unit = fm_vec_max(scaled, unit);
    fm_vec_store(at, scaled);
  }
  const fm_vec carry = fm_advance_state(p, state, lane, (fm_tile_totals){row_max, tile_sum, unit});
  if (!p->kv_scales.data)
    return carry;
  const fm_vec inverse = 1 / fm_vec_load(state->unit + lane);
  for (int64_t i = 0; i < column.keys * FM_PANEL_WIDTH; i += FM_PANEL_WIDTH)
    fm_vec_store(column.at + i, fm_vec_load(column.at + i) * inverse);
  return carry;
}

/* fm_score for one row, whose keys lie along the lanes. */
FM_FORCE_INLINE float fm_score_row(bool capped, const fm_key_tile *tile, float *row,
                                   fm_key_range seen, float row_max) {
  fm_vec largest = fm_vec_splat(row_max);
  for (int64_t i = 0, keys = tile->count; i < keys; i += FM_LANES) {
    const fm_vec x = fm_vec_load(row + i) * fm_vec_load(tile->k_factors + i);
    const fm_vec score = fm_mask_score(fm_score_of(capped, x), fm_ivec_load(tile->positions + i),
                                       fm_ivec_splat(seen.begin), fm_ivec_splat(seen.end));
    fm_vec_store(row + i, score);
    largest = fm_vec_max(score, largest);
  }
  return fm_vec_reduce_max(largest);
}

/* fm_find_probs for up to FM_LANES such rows, FM_KEY_TILE apart. */
static inline fm_vec fm_find_row_probs(const fm_dense_problem *p, const fm_key_tile *tile,
                                       float *scores, int64_t rows, const int32_t *begins,
                                       const int32_t *ends, fm_panel_state *state) {
  const float to_log2 = fm_score_unit(p) * FM_LOG2_E;
  const int64_t keys = tile->count;
  fm_tile_totals totals = {fm_vec_load(state->softmax.row_max), {0}, fm_vec_splat(FLT_MIN)};
  for (int64_t r = 0; r < rows; r++) {
    float *row = scores + r * FM_KEY_TILE;
    const fm_key_range seen = {begins[r], ends[r]};
    totals.row_max[r] = p->soft_cap == 0 ? fm_score_row(false, tile, row, seen, totals.row_max[r])
                                         : fm_score_row(true, tile, row, seen, totals.row_max[r]);
  }
  for (int64_t r = 0; r < rows; r++) {
    float *row = scores + r * FM_KEY_TILE;
    const float row_max = totals.row_max[r];
    fm_vec sum = {0};
    fm_vec unit = fm_vec_splat(FLT_MIN);
    for (int64_t i = 0; i < keys; i += FM_LANES) {
      const fm_vec probability = fm_vec_exp2((fm_vec_load(row + i) - row_max) * to_log2);
      const fm_vec scaled = probability * fm_vec_load(tile->v_scales + i);
      sum += probability;
      unit = fm_vec_max(scaled, unit);
      fm_vec_store(row + i, scaled);
    }
    totals.sum[r] = fm_vec_reduce_sum(sum);
    totals.unit[r] = fm_vec_reduce_max(unit);
  }
  const fm_vec carry = fm_advance_state(p, state, 0, totals);
  for (int64_t r = 0; p->kv_scales.data && r < rows; r++) {
    const float inverse = 1 / state->unit[r];
    for (int64_t i = r * FM_KEY_TILE; i < r * FM_KEY_TILE + keys; i += FM_LANES)
      fm_vec_store(scores + i, fm_vec_load(scores + i) * inverse);
  }
  return carry;
}

/* Adds the softmax of the same rows over other keys. */
static inline void fm_merge_states(const fm_dense_problem *p, fm_panel_state *into,
                                   const fm_panel_state *from, int64_t rows) {
  const float to_log2 = fm_score_unit(p) * FM_LOG2_E;
  for (int64_t lane = 0; lane < rows; lane += FM_LANES) {
    const fm_merge_factors factors =
        fm_softmax_merge(&into->softmax, &from->softmax, lane, to_log2);
    const fm_vec kept = factors.kept * fm_vec_load(into->unit + lane);
    const fm_vec added = factors.added * fm_vec_load(from->unit + lane);
    const fm_vec unit = fm_vec_max(kept, added);
    fm_vec_store(into->unit + lane, unit);
    fm_merge_vectors(into->acc + lane, from->acc + lane, p->value_dim,
                     (fm_merge_factors){kept / unit, added / unit});
  }
}

#endif
