/* The online softmax of the GPU's attention kernels. */
#ifndef FM_ATTENTION_SOFTMAX_CUH
#define FM_ATTENTION_SOFTMAX_CUH

#include "gpu/numeric.cuh"

/* A row that four neighbouring lanes share, as in wgmma's accumulators. */
struct fm_quad_row {
  static constexpr int LANES = 4;

  template <class Combine> FM_DEVICE float reduce(float value, Combine combine) {
    return fm_warp_reduce(value, combine, LANES);
  }
};

FM_DEVICE float fm_row_max(float lane_max) { return fm_quad_row::reduce(lane_max, fm_maximum{}); }

/* In base 2, log2(e) is folded into the logits' scale. In base e only their differences take it,
 * which costs a multiplication and keeps huge logits exact. */
enum fm_logit_base { FM_BASE_2, FM_BASE_E };

template <fm_logit_base BASE> FM_DEVICE float fm_exp_in(float x) {
  return fm_exp2(BASE == FM_BASE_E ? x * FM_LOG2_E : x);
}

/* A lane's state of one row. `Row` says which lanes share that row. */
template <class Row = fm_quad_row, fm_logit_base BASE = FM_BASE_2> struct fm_online_softmax {
  float row_max = -INFINITY; /* of the logits passed to `advance` */
  float lane_sum = 0;
  float true_max = -INFINITY; /* with those that this lane hid from it */

  /* What to subtract from logits. Not -inf, so that a masked row gives 0 and not NaN. */
  __device__ __forceinline__ float shift() const { return row_max == -INFINITY ? 0 : row_max; }

  /* Folds in the maximum of the row's next logits; returns the accumulators' rescale factor. */
  __device__ __forceinline__ float advance(float new_max) {
    const float correction =
        new_max > row_max && row_max > -INFINITY ? fm_exp_in<BASE>(row_max - new_max) : 1;
    row_max = fmaxf(row_max, new_max);
    true_max = fmaxf(true_max, row_max);
    /* If fused with the next addition, the bits would depend on the instantiation. */
    lane_sum = fm_rounded_product(lane_sum, correction);
    return correction;
  }

  /* Conditional rescaling: hides a lane's maximum from `advance`, which may spare a pass over the
   * accumulators, if its probability is small and at most the lane's sum so far, so that its
   * rounding cannot dominate. */
  __device__ __forceinline__ float hide_if_minor(float lane_max) {
    true_max = fmaxf(true_max, lane_max);
    return fm_exp_in<BASE>(lane_max - row_max) <= fminf(lane_sum, 16) ? -INFINITY : lane_max;
  }

  __device__ __forceinline__ float probability(float logit) {
    const float prob = fm_exp_in<BASE>(logit - shift());
    lane_sum += prob;
    return prob;
  }

  __device__ __forceinline__ float reduce_sum() const { return Row::reduce(lane_sum, fm_plus{}); }
};

#endif
