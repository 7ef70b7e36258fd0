/* The online softmax of the GPU kernels, in base 2, for a row shared by four neighbouring lanes. */
#ifndef FM_ATTENTION_SOFTMAX_CUH
#define FM_ATTENTION_SOFTMAX_CUH

#include "attention/sparse/schedule.cuh"
#include "gpu/numeric.cuh"

constexpr int FM_SOFTMAX_LANES = 4;

FM_DEVICE float fm_row_largest(float lane_largest) {
  return fm_warp_reduce(lane_largest, fm_maximum{}, FM_SOFTMAX_LANES);
}

struct fm_online_softmax {
  float largest = -INFINITY; /* of the logits that it was advanced by */
  float lane_total = 0;
  float peak = -INFINITY; /* of those, and of this lane's others */

  /* What to subtract from logits. Not -inf, so that a masked stretch gives 0 and not NaN. */
  __device__ __forceinline__ float shift() const { return largest == -INFINITY ? 0 : largest; }

  /* Takes in the largest of the row's next logits; returns the factor for all earlier sums. */
  __device__ __forceinline__ float advance(float row_largest) {
    const float correction =
        row_largest > largest && largest > -INFINITY ? fm_exp2(largest - row_largest) : 1;
    largest = fmaxf(largest, row_largest);
    peak = fmaxf(peak, largest);
    lane_total *= correction;
    return correction;
  }

  /* Hides a lane's largest logit from `advance` if that may spare a pass over the sums: if its
   * weight is small, and no more than those before it, so that its rounding cannot dominate. */
  __device__ __forceinline__ float hide_if_minor(float lane_largest) {
    peak = fmaxf(peak, lane_largest);
    return fm_exp2(lane_largest - largest) <= fminf(lane_total, 16) ? -INFINITY : lane_largest;
  }

  __device__ __forceinline__ float weigh(float logit) {
    const float weight = fm_exp2(logit - shift());
    lane_total += weight;
    return weight;
  }

  __device__ __forceinline__ float row_total() const {
    return fm_warp_reduce(lane_total, fm_plus{}, FM_SOFTMAX_LANES);
  }

  /* Stores the statistics if `stores`, and returns the factor from the weighted sum to the output.
   */
  FM_DEVICE float conclude(const fm_sparse_problem &p, int query, int head, fm_row_stats row,
                           bool stores) {
    const float lse = (row.shift + log2f(row.total)) * FM_LN_2;
    if (p.lse.data && stores)
      *(float *)fm_at(&p.lse, query, head) = lse;
    if (p.max_logits.data && stores)
      *(float *)fm_at(&p.max_logits, query, head) = isnan(lse) ? lse : row.peak * FM_LN_2;
    return row.total == 0 ? 0 : fm_sink_gate(&p.sink, head, lse) / row.total;
  }

  /* The same at the end of a piece, whole or not, for head `own_head` of the block's tile. */
  __device__ __forceinline__ float finish(const fm_sparse_problem &p, const fm_split_kv &split,
                                          int query, int part, int own_head, float total) const {
    const fm_row_stats row = {fm_row_largest(peak), largest, total};
    const int head = (int)blockIdx.y * split.tile_heads + own_head;
    const bool stores = fm_lane() % FM_SOFTMAX_LANES == 0;
    if (head >= p.heads)
      return 0;
    if (part < 0)
      return conclude(p, query, head, row, stores);
    if (stores)
      split.stats[part * split.tile_heads + own_head] = row;
    return 1;
  }
};

#endif
