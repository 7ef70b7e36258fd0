/* Hopper's dense attention over an FP8 cache, with 16-bit probabilities. */
#include "attention/dense/sm90/wide_consumer.cuh"

fm_dense_sm90::variant fm_dense_sm90::for_widened_cache(const fm_dense_problem &p) {
  return p.q.dtype == FM_E4M3  ? wide_by_dim<FM_E4M3, true>(p)
         : p.q.dtype == FM_F16 ? wide_by_dim<FM_F16, true>(p)
                               : wide_by_dim<FM_BF16, true>(p);
}
