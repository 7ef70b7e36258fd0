/* The consumer for 16-bit probabilities, where P V accumulates in the tensor cores. */
#ifndef FM_ATTENTION_DENSE_SM90_WIDE_CONSUMER_CUH
#define FM_ATTENTION_DENSE_SM90_WIDE_CONSUMER_CUH

#include "attention/dense/sm90/variants.cuh"
#include "attention/dense/sm90/wide_producer.cuh"

namespace fm_dense_sm90 {

/* Past this, the rounding of the largest logit could make its own probability overflow. */
constexpr float HUGE_LOGIT = 0x1p20f;
constexpr float LEAST_UNIT = 0x1p-120f;

FM_DEVICE void mask(float (&scores)[VALUES], const job &work, const task &own,
                    const tile_note &note) {
  const uint32_t words[] = {note.present.x, note.present.y, note.present.z, note.present.w};
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const fm_key_range seen = seen_by(work, own, r);
#pragma unroll
    for (int word = 0; word < KEYS / 32; word++) {
      const uint32_t bits =
          (words[word] & bits_within(seen, note.tile * KEYS + 32 * word)) >> fm_lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < 16; i++)
        if (i / 2 % 2 == r && !(bits >> column_of(i) & 1))
          scores[16 * word + i] = -INFINITY;
    }
  }
}

FM_DEVICE void apply_page_scales(float (&scores)[VALUES], const float *scales) {
#pragma unroll
  for (int i = 0; i < VALUES; i += 4) {
    const float2 scale = *(const float2 *)&scales[column_of(i) + fm_lane() % 4 * 2];
#pragma unroll
    for (int j = 0; j < 4; j++)
      scores[i + j] = fm_rounded_product(scores[i + j], j % 2 ? scale.y : scale.x);
  }
}

/* The soft cap's tanh. */
FM_DEVICE void cap(float (&scores)[VALUES], float factor) {
#pragma unroll
  for (float &score : scores)
    score = tanhf(score * factor);
}

/* A consumer's accumulators and softmax statistics. */
template <int VALUE_DIM> struct accumulators {
  static constexpr int FRONT = VALUE_DIM < 128 ? VALUE_DIM / 2 : 64; /* in V's first stage */
  fm_online_softmax<> softmax[2];
  float out[VALUE_DIM / 2] = {};
  float unit[2] = {1, 1}; /* that `out` counts in */
};

/* Updates row_max from the scores, whose logits in base 2 are `scale` times them, and finds the
 * accumulators' rescale factors. */
FM_DEVICE void advance(const float (&scores)[VALUES], float scale,
                       fm_online_softmax<> (&softmax)[2], float (&corrections)[2]) {
  float lane_max[2];
  find_lane_max(scores, lane_max);
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float logit = fm_rounded_product(lane_max[r], scale);
    corrections[r] = softmax[r].advance(fm_row_max(softmax[r].hide_if_minor(logit)));
  }
}

/* Then turns the scores into probabilities. */
FM_DEVICE void softmax_step(float (&scores)[VALUES], float scale,
                            fm_online_softmax<> (&softmax)[2]) {
  const bool huge[] = {fabsf(softmax[0].shift()) > HUGE_LOGIT,
                       fabsf(softmax[1].shift()) > HUGE_LOGIT};
  scale_rows(scores, {huge[0] ? scale : 1, huge[1] ? scale : 1});
#pragma unroll
  for (int i = 0; i < VALUES; i++) {
    fm_online_softmax<> &row = softmax[i / 2 % 2];
    scores[i] = fm_exp2(fmaf(scores[i], huge[i / 2 % 2] ? 1 : scale, -row.shift()));
    row.lane_sum += scores[i];
  }
}

/* Multiplies probabilities by their values' scales, in units of the row's largest such product so
 * far, which bf16 then holds exactly. Turns `corrections` into those for accumulators in the new
 * units. */
FM_DEVICE void fold_value_scales(float (&probs)[VALUES], const float *scales, float (&unit)[2],
                                 float (&corrections)[2]) {
  apply_page_scales(probs, scales);
  float lane_max[2];
  find_lane_max(probs, lane_max);
  float per_unit[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float before = unit[r] * corrections[r];
    unit[r] = fmaxf(fmaxf(before, fm_row_max(lane_max[r])), LEAST_UNIT);
    per_unit[r] = __fdividef(1, unit[r]);
    corrections[r] = before == unit[r] ? 1 : before * per_unit[r];
  }
#pragma unroll
  for (int i = 0; i < VALUES; i++)
    probs[i] *= per_unit[i / 2 % 2];
}

template <class T> struct wide_consumer {
  using acc_type = accumulators<T::VALUE_DIM>;
  const job &work;
  wide_layout<T> &shared;
  fm_pipeline_state<T::STAGES> pipeline = {};

  __device__ __forceinline__ void issue_pv(float (&probs)[VALUES], float (&corrections)[2],
                                           acc_type &acc) {
    /* A sum is never negative, but ptxas cannot know, and so does not put off the additions until
     * the probabilities no longer fit in registers. */
    const uint32_t zero =
        (fm_bits_of(acc.softmax[0].lane_sum) | fm_bits_of(acc.softmax[1].lane_sum)) >> 31;
    await_tile({pipeline.stage, pipeline.parity + zero});
    if (T::FP8_CACHE)
      fold_value_scales(probs, shared.scales[pipeline.stage], acc.unit, corrections);
    fm_mma_fragment packed[KEYS / FM_TILE];
#pragma unroll
    for (int i = 0; i < VALUES; i += 2) {
      uint32_t &pair = packed[i / 8].pairs[i / 2 % 4];
      pair = fm_narrow_pair(T::VALUE, probs[i], probs[i + 1]);
      asm volatile("" : "+r"(pair));
    }
    if (T::FP8_CACHE)
      scale_rows(acc.out, corrections);
    const auto multiply = [&](auto &out) {
      fm_fence_operand(out);
      const fm_smem_desc<WIDTH> values(fm_shared_address(shared.tiles[pipeline.stage][0]),
                                       PANEL_BYTES);
      fm_wgmma_fence();
#pragma unroll
      for (int i = 0; i < KEYS / FM_TILE; i++)
        fm_wgmma_transposed_right<T::VALUE>(out, packed[i], values.at(i * FM_TILE * WIDTH));
      fm_wgmma_commit();
    };
    multiply((float (&)[acc_type::FRONT])acc.out);
    if constexpr (T::VALUE_DIM > 128) {
      pipeline.advance();
      await_tile(pipeline);
      multiply((float (&)[T::VALUE_DIM / 2 - acc_type::FRONT]) acc.out[acc_type::FRONT]);
    }
  }

  __device__ __forceinline__ void await_tile(fm_pipeline_state<T::STAGES> at) const {
    shared.full[at.stage].wait(at.parity);
    fm_fence_async_proxy();
  }

  __device__ __forceinline__ void skip_tile() {
#pragma unroll 1
    for (int i = 0; i < T::TILE_STAGES; i++, pipeline.advance()) {
      shared.full[pipeline.stage].wait_long(pipeline.parity);
      shared.empty[pipeline.stage].arrive();
    }
  }

  __device__ __forceinline__ void attend(assignment given) {
    const task &own = given.own;
    const fm_dense_problem &p = work.p;
    const float to_logit = fm_float_of(fm_uniform((int)fm_bits_of(
        fmaxf(p.soft_cap != 0 ? p.soft_cap * FM_LOG2_E : shared.queue.factor, FLT_MIN))));
    acc_type acc;
    if (T::FP8_CACHE)
      acc.unit[0] = acc.unit[1] = LEAST_UNIT;
    await_tile(pipeline);
    uint32_t flags;
    do {
      float scores[VALUES];
      const int front = pipeline.stage;
      if (T::DIM > 128) {
        pipeline.advance();
        await_tile(pipeline);
      }
      issue_qk<typename T::queue>(scores, given.q_address, [&](int byte) {
        constexpr int STAGE_BYTES = T::Q == FM_E4M3 ? WIDTH : 2 * WIDTH; /* of a row */
        const int stage = byte < STAGE_BYTES ? front : pipeline.stage;
        return fm_smem_desc<WIDTH>(fm_shared_address(shared.tiles[stage]))
            .at(byte % STAGE_BYTES / WIDTH * PANEL_BYTES + byte % WIDTH);
      });
      flags = shared.notes[front].flags();
      fm_wgmma_wait(scores);
      if (T::FP8_CACHE)
        apply_page_scales(scores, shared.scales[front]);
      if (flags) {
        if (flags & IS_LAST)
          given.q_done.arrive();
        if (flags & NEEDS_PRESCALE)
          cap(scores, shared.queue.factor);
        if (flags & IS_MASKED)
          mask(scores, work, own, shared.notes[front]);
      }
      shared.empty[front].arrive();
      if (T::DIM > 128)
        shared.empty[pipeline.stage].arrive();
      pipeline.advance();

      float corrections[2];
      advance(scores, to_logit, acc.softmax, corrections);
      if (!T::FP8_CACHE)
        scale_rows(acc.out, corrections);
      softmax_step(scores, to_logit, acc.softmax);

      const int first_stage = pipeline.stage;
      issue_pv(scores, corrections, acc);
      const int last_stage = pipeline.stage;
      pipeline.advance();
      if (!(flags & IS_LAST))
        await_tile(pipeline);
      fm_wgmma_wait(acc.out);
      shared.empty[first_stage].arrive();
      if (T::VALUE_DIM > 128)
        shared.empty[last_stage].arrive();
    } while (!(flags & IS_LAST));
    finish_task<false>(work, own, T::Q == FM_E4M3 ? p.out.dtype : T::Q, acc.out, [&](int r) {
      return row_end{acc.softmax[r].row_max, acc.softmax[r].reduce_sum(), acc.unit[r]};
    });
  }
};

template <fm_dtype Q, bool FP8_CACHE, int DIM, int VALUE_DIM = DIM> variant wide() {
  using T = wide_shape<Q, FP8_CACHE, DIM, VALUE_DIM>;
  return variant_of<wide_layout<T>, wide_producer<T>, wide_consumer<T>>();
}

template <fm_dtype Q, bool FP8_CACHE> variant wide_by_dim(const fm_dense_problem &p) {
  const int dim = tiled_dim(p);
  if constexpr (!FP8_CACHE)
    if (dim == 192 && p.value_dim <= 128)
      return wide<Q, false, 192, 128>();
  return dim == 64    ? wide<Q, FP8_CACHE, 64>()
         : dim == 128 ? wide<Q, FP8_CACHE, 128>()
         : dim == 192 ? wide<Q, FP8_CACHE, 192>()
                      : wide<Q, FP8_CACHE, 256>();
}

} // namespace fm_dense_sm90

#endif
