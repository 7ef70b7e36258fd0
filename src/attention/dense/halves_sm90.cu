/* Hopper's dense attention over a cache of bf16 or f16. */
#include "attention/dense/sm90/wide_consumer.cuh"

fm_dense_sm90::variant fm_dense_sm90::for_16_bit_cache(const fm_dense_problem &p) {
  return p.q.dtype == FM_F16 ? wide_by_dim<FM_F16, false>(p) : wide_by_dim<FM_BF16, false>(p);
}
