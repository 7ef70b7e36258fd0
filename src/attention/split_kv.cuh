/* Split-KV: the partials that CTAs leave of a row whose keys they share, and their combine. A
 * partial is the row's accumulators, unnormalized, with its statistics. Sparse and dense attention
 * each have their own planner, since the sparse one plans inside its kernel and spares a launch. */
#ifndef FM_ATTENTION_SPLIT_KV_CUH
#define FM_ATTENTION_SPLIT_KV_CUH

#include "attention/softmax.cuh"
#include "gpu/convert.cuh"

/* row_sum adds up exp(logit - shift), in the kernel's base. */
struct alignas(16) fm_row_stats {
  float true_max, shift, row_sum;
};

/* The CTAs that share a tile of rows. There are no partials if the two are equal. */
struct fm_cta_span {
  int32_t first, last;
};

/* A CTA has at most two partials: the rest of one tile, and the beginning of another. `heads` is
 * which set of heads it serves, of which each has `ctas`. */
FM_DEVICE int fm_partial_number(int heads, int ctas, int cta, bool begins) {
  return (heads * ctas + cta) * 2 + begins;
}

/* A lane's COLUMNS of a row, over the partials added so far, which are of TYPE. */
template <fm_dtype TYPE, int COLUMNS, fm_logit_base BASE> struct fm_combiner {
  using codes = fm_lane_codes<TYPE, COLUMNS>;
  struct partial {
    fm_row_stats stats;
    codes values;
  };

  fm_online_softmax<fm_quad_row, BASE> softmax;
  fm_lane_floats<COLUMNS> acc = {};

  /* Adds the span's partials, BATCH loads at a time, where `ways` lanes divide them and this one is
   * number `way`. load(cta, begins) returns one. The whole warp comes here together. */
  template <int BATCH, class Load>
  __device__ __forceinline__ void add(fm_cta_span span, int way, int ways, bool reads, Load load) {
#pragma unroll 1
    for (int first = span.first; first <= span.last; first += ways * BATCH) {
      partial batch[BATCH] = {};
      if (reads)
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
          const int cta = first + way + i * ways;
          batch[i] = load(min(cta, span.last), cta == span.first); /* clamped, to spare a branch */
        }
      fm_warp_sync();
      float true_max = -INFINITY;
#pragma unroll
      for (const partial &each : batch)
        true_max = fmaxf(true_max, each.stats.true_max);
      advance(true_max);
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        if (first + way + i * ways <= span.last)
          add_one(batch[i]);
    }
  }

  /* Adds what lane ^ mask has added. */
  __device__ __forceinline__ void add_lane_xor(int mask) {
    advance(fm_shuffle_xor(softmax.row_max, mask));
    softmax.lane_sum += fm_shuffle_xor(softmax.lane_sum, mask);
#pragma unroll
    for (float &value : acc.at)
      value += fm_shuffle_xor(value, mask);
  }

  __device__ __forceinline__ fm_row_stats stats() const {
    return {softmax.row_max, softmax.row_max, softmax.lane_sum};
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (float &value : acc.at)
      value *= factor;
  }

private:
  __device__ __forceinline__ void advance(float true_max) { scale(softmax.advance(true_max)); }

  __device__ __forceinline__ void add_one(const partial &other) {
    const fm_lane_floats<COLUMNS> values = other.values.widen();
    const float weight = fm_exp_in<BASE>(other.stats.shift - softmax.shift());
    softmax.lane_sum += weight * other.stats.row_sum;
#pragma unroll
    for (int i = 0; i < COLUMNS; i++)
      acc.at[i] += weight * values.at[i];
  }
};

#endif
