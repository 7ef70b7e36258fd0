/* The consumer for 16-bit probabilities, where P V accumulates in the tensor cores. K and V
 * tiles alternate in one pipeline. */
#ifndef FM_ATTENTION_DENSE_SM90_WIDE_CONSUMER_CUH
#define FM_ATTENTION_DENSE_SM90_WIDE_CONSUMER_CUH

#include "attention/dense/sm90/variants.cuh"

namespace fm_dense_sm90 {

/* Past this, the rounding of the largest logit could make its own probability overflow. */
constexpr float HUGE_LOGIT = 0x1p20f;

/* The types in which keys and values are multiplied, and the head sizes. */
template <fm_dtype Q_, fm_dtype VALUE_, int DIM_, int VALUE_DIM_ = DIM_> struct wide_shape {
  static constexpr fm_dtype Q = Q_, VALUE = VALUE_;
  static constexpr int DIM = DIM_, VALUE_DIM = VALUE_DIM_;
  static constexpr int KEY_WIDTH = Q == FM_E4M3 ? WIDTH / 2 : WIDTH; /* of a swizzled panel */
  static constexpr int GROUPS = VALUE_DIM > 128 ? 2 : 3;
  /* A stage has room for up to 128 columns, so a wider tile takes two. */
  static constexpr int STAGE_PANELS = DIM == 64 ? 1 : 2;
  static constexpr int STAGES = DIM == 192 && GROUPS == 3 ? 4 : 10 / STAGE_PANELS;
  static constexpr int TILE_STAGES = (DIM + 127) / 128 + (VALUE_DIM + 127) / 128;
  using queue = task_queue<Q, DIM, GROUPS>;
};

template <class T> struct wide_layout {
  static constexpr int STAGES = T::STAGES;
  uint8_t tiles[STAGES][T::STAGE_PANELS][PANEL_BYTES];
  typename T::queue queue;
  tile_note notes[STAGES];
  fm_mbarrier full[STAGES], empty[STAGES];

  __device__ __forceinline__ void init_own_barriers() {}
};

/* A Softmax is made for each task. For each tile it is told to `expect` it while Q K^T is in
 * flight, then perhaps to `prescale` and to `mask` the scores, and to turn them `to_probs`, which
 * may rescale the accumulators. Each path through that ends by having them packed, given the lane's
 * sums, because ptxas spills if unpacked ones meet. */
template <class T, class Softmax> struct wide_consumer {
  static constexpr int FRONT = T::VALUE_DIM < 128 ? T::VALUE_DIM / 2 : 64; /* in V's first stage */
  const job &work;
  typename Softmax::layout &shared;
  fm_pipeline_state<T::STAGES> pipeline = {};
  uint32_t count = 0; /* of tiles */

  /* Also waits for the values. A sum is never negative, but ptxas cannot know, and so does not put
   * off the additions until the probabilities no longer fit in registers. */
  __device__ __forceinline__ void pack(const float (&probs)[VALUES], float2 sums,
                                       fm_mma_fragment (&packed)[KEYS / FM_TILE]) const {
    const uint32_t zero = (fm_bits_of(sums.x) | fm_bits_of(sums.y)) >> 31;
#pragma unroll
    for (int i = 0; i < VALUES; i += 2) {
      uint32_t &pair = packed[i / 8].pairs[i / 2 % 4];
      pair = fm_narrow_pair(T::VALUE, probs[i], probs[i + 1]);
      asm volatile("" : "+r"(pair));
    }
    await_tile({pipeline.stage, pipeline.parity + zero});
  }

  __device__ __forceinline__ void issue_pv(const fm_mma_fragment (&packed)[KEYS / FM_TILE],
                                           float (&acc)[T::VALUE_DIM / 2]) {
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
    multiply((float (&)[FRONT])acc);
    if constexpr (T::VALUE_DIM > 128) {
      pipeline.advance();
      await_tile(pipeline);
      multiply((float (&)[T::VALUE_DIM / 2 - FRONT]) acc[FRONT]);
    }
  }

  __device__ __forceinline__ void await_tile(fm_pipeline_state<T::STAGES> at) const {
    shared.full[at.stage].wait(at.parity);
    fm_fence_async_proxy();
  }

  __device__ __forceinline__ void skip_tile() {
    count++;
#pragma unroll 1
    for (int i = 0; i < T::TILE_STAGES; i++, pipeline.advance()) {
      shared.full[pipeline.stage].wait_long(pipeline.parity);
      shared.empty[pipeline.stage].arrive();
    }
  }

  __device__ __forceinline__ void attend(assignment given) {
    const task &own = given.own;
    Softmax softmax(work, shared, given);
    float acc[T::VALUE_DIM / 2] = {};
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
        constexpr int STAGE_BYTES = 2 * T::KEY_WIDTH; /* of a row */
        const int stage = byte < STAGE_BYTES ? front : pipeline.stage;
        return fm_smem_desc<T::KEY_WIDTH>(fm_shared_address(shared.tiles[stage]))
            .at(byte % STAGE_BYTES / T::KEY_WIDTH * KEYS * T::KEY_WIDTH + byte % T::KEY_WIDTH);
      });
      flags = shared.notes[front].flags();
      softmax.expect(count++);
      fm_wgmma_wait(scores);
      if (flags) {
        if (flags & IS_LAST)
          given.q_done.arrive();
        if (flags & NEEDS_PRESCALE)
          softmax.prescale(scores, flags);
        if (flags & IS_MASKED)
          Softmax::mask(scores, work, own, shared.notes[front]);
      }
      shared.empty[front].arrive();
      if (T::DIM > 128)
        shared.empty[pipeline.stage].arrive();
      pipeline.advance();

      fm_mma_fragment packed[KEYS / FM_TILE];
      softmax.to_probs(scores, acc, flags, [&](float first_sum, float second_sum) {
        pack(scores, {first_sum, second_sum}, packed);
      });

      const int first_stage = pipeline.stage;
      issue_pv(packed, acc);
      const int last_stage = pipeline.stage;
      pipeline.advance();
      if (!(flags & IS_LAST))
        await_tile(pipeline);
      fm_wgmma_wait(acc);
      shared.empty[first_stage].arrive();
      if (T::VALUE_DIM > 128)
        shared.empty[last_stage].arrive();
    } while (!(flags & IS_LAST));
    finish_task<false>(work, own, Softmax::out_type(work), acc,
                       [&](int r) { return softmax.end_of(r); });
  }
};

} // namespace fm_dense_sm90

#endif
