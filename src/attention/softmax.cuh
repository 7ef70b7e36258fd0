/* The online softmax of the GPU kernels, in base 2, for a row shared by four neighbouring lanes. */
#ifndef FM_ATTENTION_SOFTMAX_CUH
#define FM_ATTENTION_SOFTMAX_CUH

#include "attention/split.cuh"
#include "gpu/numeric.cuh"

constexpr int FM_SOFTMAX_LANES = 4;

FM_DEVICE float fm_row_largest(float lane_largest) {
  return fm_wave_reduce(lane_largest, fm_larger{}, FM_SOFTMAX_LANES);
}

struct fm_online_softmax {
  /* How far a logit may pass `largest` before that follows, which costs a pass over the sums. */
  static constexpr float SLACK = 4;

  float largest = -INFINITY;
  float lane_total = 0;
  float peak = -INFINITY; /* the true largest */

  /* What to subtract from logits. Not -inf, so that a masked stretch gives 0 and not NaN. */
  __device__ __forceinline__ float shift() const { return largest == -INFINITY ? 0 : largest; }

  /* Returns the factor for all earlier sums. */
  __device__ __forceinline__ float move_to(float now) {
    const float correction = now == largest ? 1 : fm_exp2(largest - now);
    largest = now;
    lane_total *= correction;
    return correction;
  }

  /* The same, given the largest of the row's next logits. */
  __device__ __forceinline__ float advance(float row_largest) {
    peak = fmaxf(peak, row_largest);
    return move_to(row_largest > largest + SLACK ? row_largest : largest);
  }

  __device__ __forceinline__ float weigh(float logit) {
    const float weight = fm_exp2(logit - shift());
    lane_total += weight;
    return weight;
  }

  __device__ __forceinline__ float row_total() const {
    return fm_wave_reduce(lane_total, fm_add{}, FM_SOFTMAX_LANES);
  }

  /* Stores the statistics if `stores`, and returns the factor that turns the weighted sum into the output. */
  __device__ __forceinline__ float conclude(const fm_sparse_problem &p, int query, int head,
                                            float total, bool stores) const {
    const float lse = (largest + log2f(total)) * FM_LN_2;
    if (p.lse.data && stores)
      *(float *)fm_at(&p.lse, query, head) = lse;
    if (p.max_logits.data && stores)
      *(float *)fm_at(&p.max_logits, query, head) = isnan(total) ? total : peak * FM_LN_2;
    return total == 0 ? 0 : fm_sink_gate(&p.sink, head, lse) / total;
  }

  /* The same at the end of a piece, whole or not, for head `own_head` of the block's tile. */
  __device__ __forceinline__ float finish(const fm_sparse_problem &p, const fm_split &split,
                                          int query, int part, int own_head, float total) const {
    const int head = (int)blockIdx.y * split.tile_heads + own_head;
    const bool stores = fm_lane() % FM_SOFTMAX_LANES == 0;
    if (head >= p.heads)
      return 0;
    if (part < 0)
      return conclude(p, query, head, total, stores);
    if (stores)
      split.stats[part * split.tile_heads + own_head] = {peak, largest, total};
    return 1;
  }
};

#endif
