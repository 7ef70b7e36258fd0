/* The online softmax of the GPU kernels, in base 2, for a row shared by four neighbouring lanes. */
#ifndef FM_ATTENTION_SOFTMAX_CUH
#define FM_ATTENTION_SOFTMAX_CUH

#include "attention/sparse.h"
#include "gpu/numeric.cuh"

constexpr int FM_SOFTMAX_LANES = 4;

struct fm_online_softmax {
  float largest = -INFINITY;
  float lane_total = 0;

  /* What to subtract from logits. Not -inf, so that a masked stretch gives 0 and not NaN. */
  __device__ __forceinline__ float shift() const { return largest == -INFINITY ? 0 : largest; }

  /* Takes in the largest of this lane's next logits; returns the factor for all earlier sums. */
  __device__ __forceinline__ float advance(float lane_largest) {
    const float before = largest;
    largest = fmaxf(largest, fm_wave_reduce(lane_largest, fm_larger{}, FM_SOFTMAX_LANES));
    const float correction = fm_exp2(before - shift());
    lane_total *= correction;
    return correction;
  }

  __device__ __forceinline__ float weigh(float logit) {
    const float weight = fm_exp2(logit - shift());
    lane_total += weight;
    return weight;
  }

  /* Writes lse, and returns the factor that turns the weighted sum into the output. */
  __device__ __forceinline__ float finish(const fm_sparse_problem &p, int query, int head) const {
    const float total = fm_wave_reduce(lane_total, fm_add{}, FM_SOFTMAX_LANES);
    const float lse = (largest + log2f(total)) * FM_LN_2;
    if (head >= p.heads)
      return 0;
    if (p.lse.data && fm_lane() % FM_SOFTMAX_LANES == 0)
      *(float *)fm_at(&p.lse, query, head) = lse;
    return total == 0 ? 0 : fm_sparse_sink_gate(&p, head, lse) / total;
  }
};

#endif
