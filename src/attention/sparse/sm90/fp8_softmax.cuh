/* The warpgroup that computes each step's scores and turns them into P. It starts the next step's
 * product before it hands P over. With few heads it has the registers to start it before it
 * computes P. */
#ifndef FM_ATTENTION_SPARSE_SM90_FP8_SOFTMAX_CUH
#define FM_ATTENTION_SPARSE_SM90_FP8_SOFTMAX_CUH

#include "attention/sparse/sm90/fp8_scores.cuh"

namespace {

constexpr float TOP_EXPONENT = 8;  /* of a step's largest probability, where the shift moves */
constexpr float F16_EXPONENT = 15; /* the most that f16 is given */
constexpr float MAX_DROP = 24;     /* of a step's shift below that for the row's largest logit */
/* Up to this, logits stay under 2^23, where their rounding cannot make a probability overflow. */
constexpr float MAX_FUSED_SCALE = 0.0625f;

/* Returns what still has to multiply the scores to make them logits, which is positive. Those of
 * absent keys become -inf. */
template <int HEADS>
FM_DEVICE float mask_scores(float (&scores)[HEADS][SCORES], float scale, uint64_t present) {
  if (!~present && scale > 0 && scale <= MAX_FUSED_SCALE)
    return scale;
  present >>= fm_lane() % 4 * 2;
#pragma unroll
  for (auto &head : scores)
#pragma unroll
    for (int i = 0; i < SCORES; i++)
      head[i] = present >> (i / 2 * 8 + i % 2) & 1 ? head[i] * scale : -INFINITY;
  return 1;
}

/* Over the four lanes of a head, in the latency of one shuffle where fm_row_max takes two. */
FM_DEVICE float max_of(const float (&scores)[SCORES]) {
  float maxima[4] = {scores[0], scores[1], scores[2], scores[3]};
  const auto largest = [&] {
    return fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3]));
  };
#pragma unroll
  for (int i = 4; i < SCORES; i++)
    maxima[i % 4] = fmaxf(maxima[i % 4], scores[i]);
  maxima[0] = largest();
#pragma unroll
  for (int mask = 1; mask < 4; mask++)
    maxima[mask] = fm_shuffle_xor(maxima[0], mask);
  return largest();
}

/* Folds in a step's largest logit, and returns the accumulators' rescale factor. `row_max` is only
 * the shift. For e4m3 it follows every step, down as well as up, so that a long tail of small
 * probabilities does not underflow. For f16 it moves only when they would overflow. */
template <bool ROUNDS> FM_DEVICE float move_shift(fm_online_softmax<> &row, float step_max) {
  row.true_max = fmaxf(row.true_max, step_max);
  const bool moves = ROUNDS ? step_max > -INFINITY : step_max - row.row_max > F16_EXPONENT;
  const float top = ROUNDS ? fmaxf(step_max, __fadd_ru(row.true_max, -MAX_DROP)) : step_max;
  const float shift = __fadd_ru(top, -TOP_EXPONENT);
  const float correction = fm_exp2(moves ? row.row_max - shift : 0);
  row.row_max = moves ? shift : row.row_max;
  return correction;
}

FM_DEVICE uint32_t pack_e4m3(const float *four) {
  uint32_t codes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
  return codes;
}

/* A lane's probabilities, packed. In e4m3 that permutes the keys, as P V does its values. */
template <class T> struct step_probs {
  static constexpr int RUN_BYTES = 64; /* of a row of P, in one stmatrix */
  static constexpr int RUNS = T::PROB_WIDTH / RUN_BYTES;
  fm_mma_fragment runs[T::LANE_HEADS][RUNS];
  float corrections[T::LANE_HEADS];

  __device__ __forceinline__ void compute(float (&scores)[T::LANE_HEADS][SCORES], float scale,
                                          fm_online_softmax<> (&rows)[T::LANE_HEADS]) {
#pragma unroll
    for (int r = 0; r < T::LANE_HEADS; r++)
      corrections[r] = move_shift<T::ROUNDS>(rows[r], fm_rounded_product(max_of(scores[r]), scale));
#pragma unroll
    for (int r = 0; r < T::LANE_HEADS; r++) {
      float (&probs)[SCORES] = scores[r];
      float sum = 0;
#pragma unroll
      for (int i = 0; i < SCORES; i++) {
        probs[i] = fm_exp2(fmaf(probs[i], scale, -rows[r].shift()));
        sum = i ? sum + probs[i] : probs[i];
      }
      rows[r].lane_sum = fmaf(rows[r].lane_sum, corrections[r], sum);
#pragma unroll
      for (int i = 0; i < 4 * RUNS; i++)
        runs[r][i / 4].pairs[i % 4] =
            T::ROUNDS ? pack_e4m3(&probs[4 * i]) : fm_pack_f16(probs[2 * i], probs[2 * i + 1]);
#pragma unroll
      for (fm_mma_fragment &run : runs[r])
        fence_fragment(run);
    }
  }

  FM_DEVICE uint32_t lane_offset() {
    return fm_swizzle<T::PROB_WIDTH>((warp_first_head<T>() + fm_lane() % 8) * T::PROB_WIDTH +
                                     fm_lane() / 8 * 16);
  }

  __device__ __forceinline__ void store(uint32_t lane_address) const {
#pragma unroll
    for (int r = 0; r < T::LANE_HEADS; r++)
#pragma unroll
      for (int i = 0; i < RUNS; i++)
        fm_stmatrix((lane_address ^ i * RUN_BYTES) + r * 8 * T::PROB_WIDTH, runs[r][i]);
  }
};

/* Keeps ptxas from computing a value again at each use. */
FM_DEVICE uint32_t kept(uint32_t value) { return fm_shuffle(value, fm_lane()); }

template <class T> struct softmax_role {
  static constexpr int LAST = T::LANE_HEADS - 1;
  const job &work;
  shared_layout<T> &shared;
  stage_cursor<T> at = {};
  fm_pipeline_state<PROB_SLOTS> slot = {};
  query_tile<T> q = {fm_shared_address(shared.buffers)};
  fm_online_softmax<> rows[T::LANE_HEADS] = {};
  piece_note next = {}; /* of the product that starts next; `steps` counts those still to start */
  uint32_t keys = fm_shared_address(shared.buffers);
  uint64_t present = 0;
  const uint32_t probs_offset = kept(step_probs<T>::lane_offset());
  const uint32_t factor_place = kept(head_factors::place_of(spoken_head()));

  /* Of the four lanes that share some heads, each speaks for one of them. */
  FM_DEVICE bool speaks_for_last() { return fm_lane() & LAST; }
  FM_DEVICE int spoken_head() {
    return warp_first_head<T>() + fm_lane() / 4 + 8 * speaks_for_last();
  }

  __device__ __forceinline__ void take_piece() {
    shared.full[at.stage].wait(at.parity);
    const piece_note note = shared.pieces[at.stage];
    next = {fm_uniform(note.steps), fm_uniform(note.query), fm_uniform(note.partial)};
    if (next.steps) {
      q.take(shared, at.buffer(shared));
      shared.empty[at.stage].arrive();
      at.advance(true);
    }
  }

  /* After the CTA's last step its keys stay, since ptxas serializes a conditional product. */
  __device__ __forceinline__ void take_keys() {
    if (next.steps == 0)
      take_piece();
    if (next.steps) {
      keys = at.buffer(shared);
      shared.full[at.stage].wait(at.parity);
    }
    fm_fence_async_proxy();
  }

  /* The stage is not refilled before P V has read it too, which is after the product. */
  __device__ __forceinline__ void leave_stage() {
    if (next.steps) {
      present = *(const uint64_t *)shared.present[at.stage];
      shared.empty[at.stage].arrive();
      at.advance(false);
    }
  }

  /* The readers issue the proxy fence, since they have time to spare. */
  __device__ __forceinline__ void hand_over(const step_probs<T> &probs, bool slot_is_free) {
    if (!slot_is_free)
      shared.probs_empty[slot.stage].wait(slot.parity ^ 1);
    probs.store(fm_shared_address(shared.probs[slot.stage]) + probs_offset);
    const float correction = speaks_for_last() ? probs.corrections[LAST] : probs.corrections[0];
    shared.factors[slot.stage].values[factor_place] = correction;
    if constexpr (!T::ROUNDS)
      if (const bool any = fm_warp_any(correction != 1); fm_lane() == 0)
        shared.rescales[slot.stage][own_warp()] = any;
    shared.probs_full[slot.stage].arrive();
    slot.advance();
  }

  __device__ __forceinline__ void finish_piece(piece_note piece, float value_scale) {
    fm_row_stats row = {};
#pragma unroll
    for (int r = 0; r <= LAST; r++) {
      if (const float sum = rows[r].reduce_sum(); r == 0 || speaks_for_last())
        row = {rows[r].true_max, rows[r].row_max, sum};
      rows[r] = {};
    }
    const int head = fm_unhoisted(spoken_head());
    const bool stores = fm_lane() % 4 <= LAST;
    const float factor =
        fm_finish_piece(work.p, work.split, piece.query, piece.partial, head, row, stores);
    shared.probs_empty[slot.stage].wait(slot.parity ^ 1);
    shared.factors[slot.stage].values[factor_place] = factor * value_scale;
    shared.probs_full[slot.stage].arrive();
    slot.advance();
  }

  __device__ __forceinline__ void run() {
    const float logit_scale = fm_sparse_logit_scale(&work.p) * FM_LOG2_E;
    const float value_scale = fm_sparse_value_scale(&work.p);
    float scores[T::LANE_HEADS][SCORES] = {};
#pragma unroll 1
    for (bool has_scores = false;; has_scores = true) {
      const piece_note piece = next;
      const float scale = mask_scores(scores, logit_scale, present);
      step_probs<T> probs;
      if (!T::NARROW)
        probs.compute(scores, scale, rows);
      take_keys();
      const bool slot_is_free = shared.probs_empty[slot.stage].test(slot.parity ^ 1);
      pending_scores<T> product;
      product.start(q, keys);
      if (T::NARROW)
        probs.compute(scores, scale, rows);
      if (has_scores)
        hand_over(probs, slot_is_free);
      leave_stage();
      product.finish(q, keys, scores);
      if (has_scores && piece.steps == 0)
        finish_piece(piece, value_scale);
      if (next.steps-- == 0)
        return;
    }
  }
};

} // namespace

#endif
