/* The online softmax of the GPU kernels, in base 2, for a row shared by four neighbouring lanes. */
#ifndef FM_ATTENTION_SOFTMAX_CUH
#define FM_ATTENTION_SOFTMAX_CUH

#include "attention/sparse/schedule.cuh"
#include "gpu/numeric.cuh"

constexpr int FM_SOFTMAX_LANES = 4;

FM_DEVICE float fm_row_max(float lane_max) {
  return fm_warp_reduce(lane_max, fm_maximum{}, FM_SOFTMAX_LANES);
}

struct fm_online_softmax {
  float row_max = -INFINITY; /* of the logits passed to `advance` */
  float lane_sum = 0;
  float true_max = -INFINITY; /* with those that this lane hid from it */

  /* What to subtract from logits. Not -inf, so that a masked row gives 0 and not NaN. */
  __device__ __forceinline__ float shift() const { return row_max == -INFINITY ? 0 : row_max; }

  /* Folds in the maximum of the row's next logits; returns the accumulators' rescale factor. */
  __device__ __forceinline__ float advance(float new_max) {
    const float correction =
        new_max > row_max && row_max > -INFINITY ? fm_exp2(row_max - new_max) : 1;
    row_max = fmaxf(row_max, new_max);
    true_max = fmaxf(true_max, row_max);
    lane_sum *= correction;
    return correction;
  }

  /* Conditional rescaling: hides a lane's maximum from `advance`, which may spare a pass over the
   * accumulators, if its probability is small and at most the lane's sum so far, so that its
   * rounding cannot dominate. */
  __device__ __forceinline__ float hide_if_minor(float lane_max) {
    true_max = fmaxf(true_max, lane_max);
    return fm_exp2(lane_max - row_max) <= fminf(lane_sum, 16) ? -INFINITY : lane_max;
  }

  __device__ __forceinline__ float probability(float logit) {
    const float prob = fm_exp2(logit - shift());
    lane_sum += prob;
    return prob;
  }

  __device__ __forceinline__ float reduce_sum() const {
    return fm_warp_reduce(lane_sum, fm_plus{}, FM_SOFTMAX_LANES);
  }

  /* Stores the statistics if `stores`, and returns the factor from the accumulators to the
   * output. */
  FM_DEVICE float finalize(const fm_sparse_problem &p, int query, int head, fm_row_stats row,
                           bool stores) {
    const float lse = (row.shift + log2f(row.row_sum)) * FM_LN_2;
    if (p.lse.data && stores)
      *(float *)fm_at(&p.lse, query, head) = lse;
    if (p.max_logits.data && stores)
      *(float *)fm_at(&p.max_logits, query, head) = isnan(lse) ? lse : row.true_max * FM_LN_2;
    return row.row_sum == 0 ? 0 : fm_sink_gate(&p.sink, head, lse) / row.row_sum;
  }

  /* The same at the end of a piece, whole or not, for head `own_head` of the CTA's tile. */
  __device__ __forceinline__ float finish(const fm_sparse_problem &p, const fm_split_kv &split,
                                          int query, int partial, int own_head,
                                          float row_sum) const {
    const fm_row_stats row = {fm_row_max(true_max), row_max, row_sum};
    const int head = (int)blockIdx.y * split.tile_heads + own_head;
    const bool stores = fm_lane() % FM_SOFTMAX_LANES == 0;
    if (head >= p.heads)
      return 0;
    if (partial < 0)
      return finalize(p, query, head, row, stores);
    if (stores)
      split.stats[partial * split.tile_heads + own_head] = row;
    return 1;
  }
};

#endif
