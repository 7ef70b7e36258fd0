/* Attending with 16-bit probabilities, whose products add up in the tensor cores. */
#ifndef FM_ATTENTION_DENSE_SM90_WIDE_CONSUMER_CUH
#define FM_ATTENTION_DENSE_SM90_WIDE_CONSUMER_CUH

#include "attention/dense/sm90/consumer.cuh"
#include "attention/dense/sm90/wide_producer.cuh"

namespace {

/* Past this, the rounding of the largest logit could make its own weight overflow. */
constexpr float HUGE_LOGIT = 0x1p20f;
constexpr float LEAST_UNIT = 0x1p-120f;

FM_DEVICE void mask(float (&dots)[VALUES], const job &work, const task &own,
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
          dots[16 * word + i] = -INFINITY;
    }
  }
}

FM_DEVICE void apply_page_scales(float (&dots)[VALUES], const float *scales) {
#pragma unroll
  for (int i = 0; i < VALUES; i += 4) {
    const float2 scale = *(const float2 *)&scales[column_of(i) + fm_lane() % 4 * 2];
#pragma unroll
    for (int j = 0; j < 4; j++)
      dots[i + j] = fm_rounded_product(dots[i + j], j % 2 ? scale.y : scale.x);
  }
}

/* Makes each dot product the tanh of itself times `factor`. */
FM_DEVICE void cap(float (&dots)[VALUES], float factor) {
#pragma unroll
  for (float &dot : dots)
    dot = tanhf(dot * factor);
}

/* What a warpgroup has of its rows so far. */
template <int VALUE_DIM> struct row_sums {
  static constexpr int PARTS = (VALUE_DIM + 127) / 128; /* one for each slot of values */
  fm_online_softmax softmax[2];
  float out[PARTS][VALUE_DIM / PARTS / 2] = {};
  float unit[2] = {1, 1}; /* that `out` counts in */
};

/* Takes in dot products, whose logits in base 2 are `scale` times them, and finds the factors for
 * the earlier sums. */
FM_DEVICE void advance(const float (&dots)[VALUES], float scale, fm_online_softmax (&softmax)[2],
                       float (&corrections)[2]) {
  float largest[2];
  find_largest(dots, largest);
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float logit = fm_rounded_product(largest[r], scale);
    corrections[r] = softmax[r].advance(fm_row_largest(softmax[r].hide_if_minor(logit)));
  }
}

/* Then turns them into weights. */
FM_DEVICE void weigh(float (&dots)[VALUES], float scale, fm_online_softmax (&softmax)[2]) {
  const bool huge[] = {fabsf(softmax[0].shift()) > HUGE_LOGIT,
                       fabsf(softmax[1].shift()) > HUGE_LOGIT};
  scale_rows(dots, {huge[0] ? scale : 1, huge[1] ? scale : 1});
#pragma unroll
  for (int i = 0; i < VALUES; i++) {
    fm_online_softmax &row = softmax[i / 2 % 2];
    dots[i] = fm_exp2(fmaf(dots[i], huge[i / 2 % 2] ? 1 : scale, -row.shift()));
    row.lane_total += dots[i];
  }
}

/* Multiplies weights by their values' scales, in units of the row's largest such product so far,
 * which bf16 then holds exactly. Turns `corrections` into those for sums in the new units. */
FM_DEVICE void fold_value_scales(float (&weights)[VALUES], const float *scales, float (&unit)[2],
                                 float (&corrections)[2]) {
  apply_page_scales(weights, scales);
  float largest[2];
  find_largest(weights, largest);
  float per_unit[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const float before = unit[r] * corrections[r];
    unit[r] = fmaxf(fmaxf(before, fm_row_largest(largest[r])), LEAST_UNIT);
    per_unit[r] = __fdividef(1, unit[r]);
    corrections[r] = before == unit[r] ? 1 : before * per_unit[r];
  }
#pragma unroll
  for (int i = 0; i < VALUES; i++)
    weights[i] *= per_unit[i / 2 % 2];
}

template <class T> struct wide_attender {
  using sums_type = row_sums<T::VALUE_DIM>;
  const job &work;
  wide_layout<T> &shared;
  fm_pipeline_state<T::SLOTS> pipeline = {};

  __device__ __forceinline__ void start_values(float (&weights)[VALUES], float (&corrections)[2],
                                               sums_type &sums) {
    /* A total is never negative, but ptxas cannot know, and so does not put off the additions
     * until the weights no longer fit in registers. */
    const uint32_t zero =
        (fm_bits_of(sums.softmax[0].lane_total) | fm_bits_of(sums.softmax[1].lane_total)) >> 31;
    await_tile({pipeline.slot, pipeline.parity + zero});
    if (T::FP8_CACHE)
      fold_value_scales(weights, shared.scales[pipeline.slot], sums.unit, corrections);
    fm_mma_fragment packed[KEYS / FM_TILE];
#pragma unroll
    for (int i = 0; i < VALUES; i += 2) {
      uint32_t &pair = packed[i / 8].pairs[i / 2 % 4];
      pair = fm_narrow_pair(T::VALUE, weights[i], weights[i + 1]);
      asm volatile("" : "+r"(pair));
    }
    if (T::FP8_CACHE)
      scale_rows(sums.out[0], corrections);
#pragma unroll
    for (int part = 0; part < sums_type::PARTS; part++) {
      if (part > 0) {
        pipeline.advance();
        await_tile(pipeline);
      }
      fm_fence_operand(sums.out[part]);
      const fm_smem_desc<WIDTH> values(fm_shared_address(shared.tiles[pipeline.slot][0]),
                                       PANEL_BYTES);
      fm_wgmma_fence();
#pragma unroll
      for (int i = 0; i < KEYS / FM_TILE; i++)
        fm_wgmma_transposed_right<T::VALUE>(sums.out[part], packed[i],
                                            values.at(i * FM_TILE * WIDTH));
      fm_wgmma_commit();
    }
  }

  __device__ __forceinline__ void await_tile(fm_pipeline_state<T::SLOTS> at) const {
    shared.full[at.slot].wait(at.parity);
    fm_fence_async_proxy();
  }

  __device__ __forceinline__ void attend(assignment given) {
    const task &own = given.own;
    const fm_dense_problem &p = work.p;
    const float to_logit = fm_float_of(fm_uniform(
        (int)fm_bits_of(fmaxf(p.soft_cap != 0 ? p.soft_cap * FM_LOG2_E : own.factor, FLT_MIN))));
    sums_type sums;
    if (T::FP8_CACHE)
      sums.unit[0] = sums.unit[1] = LEAST_UNIT;
    await_tile(pipeline);
    uint32_t flags;
    do {
      float dots[VALUES];
      const int front = pipeline.slot;
      if (T::DIM > 128) {
        pipeline.advance();
        await_tile(pipeline);
      }
      start_dots<typename T::queue>(dots, given.q_address, shared.tiles[front][0],
                                    shared.tiles[pipeline.slot][0]);
      flags = shared.notes[front].flags();
      fm_wgmma_wait(dots);
      if (T::FP8_CACHE)
        apply_page_scales(dots, shared.scales[front]);
      if (flags) {
        if (flags & IS_LAST)
          given.q_done.arrive();
        if (flags & IS_IMMODEST)
          cap(dots, own.factor);
        if (flags & IS_MASKED)
          mask(dots, work, own, shared.notes[front]);
      }
      shared.empty[front].arrive();
      if (T::DIM > 128)
        shared.empty[pipeline.slot].arrive();
      pipeline.advance();

      float corrections[2];
      advance(dots, to_logit, sums.softmax, corrections);
      if (!T::FP8_CACHE)
#pragma unroll
        for (auto &part : sums.out)
          scale_rows(part, corrections);
      weigh(dots, to_logit, sums.softmax);

      const int first_slot = pipeline.slot;
      start_values(dots, corrections, sums);
      const int last_slot = pipeline.slot;
      pipeline.advance();
      if (!(flags & IS_LAST))
        await_tile(pipeline);
#pragma unroll
      for (auto &part : sums.out)
        fm_wgmma_wait(part);
      shared.empty[first_slot].arrive();
      if (sums_type::PARTS > 1)
        shared.empty[last_slot].arrive();
    } while (!(flags & IS_LAST));
    finish_task<false>(work, own, T::Q == FM_E4M3 ? p.out.dtype : T::Q,
                       (float (&)[T::VALUE_DIM / 2]) sums.out, [&](int r) {
                         return row_end{sums.softmax[r].largest, sums.softmax[r].row_total(),
                                        sums.unit[r]};
                       });
  }
};

} // namespace

#endif
