/* Hopper's dense attention with FP8 probabilities. */
#include "attention/dense/sm90/fp8_consumer.cuh"

namespace fm_dense_sm90 {

template <int DIM> static variant by_scales(const fm_dense_problem &p) {
  using T = fp8_shape<DIM>;
  return has_scales_by_run(p)
             ? variant_of<fp8_layout<T>, fp8_producer<T>, fp8_consumer<T, scales_by_run>>()
             : variant_of<fp8_layout<T>, fp8_producer<T>, fp8_consumer<T, scales_by_key>>();
}

variant for_fp8_probabilities(const fm_dense_problem &p) {
  const int dim = tiled_dim(p);
  return dim == 64    ? by_scales<64>(p)
         : dim == 128 ? by_scales<128>(p)
         : dim == 192 ? by_scales<192>(p)
                      : by_scales<256>(p);
}

} // namespace fm_dense_sm90
