/* What this family's GPU kernels share: a thread's run of 8 neighbouring elements.
 *
 * Each kernel is built twice, with the same arithmetic. The USUAL one is for whole, aligned runs of
 * bf16. It holds them as they are stored, so no load waits for an earlier one. The other takes any
 * dtype, length and alignment, and still moves 16 bytes at a time where it can.
 *
 * A call on a few tokens takes 2 us, and every instruction or line of arguments that it fetches
 * from a cold cache adds to that. So the models' own shapes have short kernels with few arguments.
 */
#ifndef FM_LAYER_RUNS_CUH
#define FM_LAYER_RUNS_CUH

#include "gpu/convert.cuh"
#include "gpu/launch.cuh"
#include "layer/vectors.h"

#include <stdlib.h>

constexpr int FM_RUN = 8;
using fm_run_floats = fm_lane_floats<FM_RUN>;

/* `count` is how many elements the vector has from `first` on. A run is zero past them. */
template <bool USUAL> struct fm_run;

template <> struct fm_run<true> {
  using codes = fm_lane_codes<FM_BF16, FM_RUN>;
  codes held;

  FM_DEVICE fm_run load(const void *vector, fm_dtype, int first, int count) {
    return {count > 0 ? codes::load<true>(vector, first, FM_RUN) : codes{}};
  }
  FM_DEVICE fm_run rounding(const fm_run_floats &x, fm_dtype) { return {{fm_narrow<FM_BF16>(x)}}; }
  __device__ __forceinline__ fm_run_floats widen() const { return held.widen(); }
  __device__ __forceinline__ void store(void *vector, fm_dtype, int first, int count) const {
    if (count > 0)
      held.codes.store<true>((uint16_t *)vector + first, FM_RUN);
  }
};

template <> struct fm_run<false> {
  fm_run_floats held;

  FM_DEVICE fm_run load(const void *vector, fm_dtype dtype, int first, int count) {
    return {count > 0 ? fm_load_floats<false, FM_RUN>(vector, dtype, first, count)
                      : fm_run_floats{}};
  }
  FM_DEVICE fm_run rounding(const fm_run_floats &x, fm_dtype dtype) {
    fm_run run;
    fm_with_dtype(dtype, [&](auto type) {
      constexpr fm_dtype TYPE = decltype(type)::value;
      run.held = fm_lane_codes<TYPE, FM_RUN>{fm_narrow<TYPE>(x)}.widen();
    });
    return run;
  }
  __device__ __forceinline__ fm_run_floats widen() const { return held; }
  __device__ __forceinline__ void store(void *vector, fm_dtype dtype, int first, int count) const {
    if (count > 0)
      fm_store_floats<false>(vector, dtype, first, count, held);
  }
};

template <bool USUAL> FM_DEVICE fm_run<USUAL> fm_filled_run(float x, fm_dtype dtype) {
  return fm_run<USUAL>::rounding({{x, x, x, x, x, x, x, x}}, dtype);
}

/* Of a vector with any stride. */
FM_DEVICE fm_run_floats fm_gather_run(const fm_view &vector, int first, int count) {
  fm_run_floats x;
  fm_with_dtype(vector.dtype, [&](auto type) {
    using codes = fm_lane_codes<decltype(type)::value, FM_RUN>;
    const auto *from = (const typename codes::element *)fm_at(&vector, first, 0);
    x = codes{fm_load_strided<sizeof(codes) / 4>(from, vector.stride[0], count)}.widen();
  });
  return x;
}

FM_DEVICE float fm_add_squares(float sum, const fm_run_floats &x) {
#pragma unroll
  for (const float term : x.at)
    sum = fmaf(term, term, sum);
  return sum;
}

template <int N> FM_DEVICE fm_lane_floats<N> fm_times(fm_lane_floats<N> x, float factor) {
#pragma unroll
  for (float &element : x.at)
    element = fm_rounded_product(element, factor);
  return x;
}

FM_DEVICE fm_run_floats fm_times(fm_run_floats x, const fm_run_floats &factors) {
#pragma unroll
  for (int i = 0; i < FM_RUN; i++)
    x.at[i] = fm_rounded_product(x.at[i], factors.at[i]);
  return x;
}

template <int N>
FM_DEVICE void fm_add_multiple(fm_lane_floats<N> &sum, float factor, const fm_lane_floats<N> &x) {
#pragma unroll
  for (int i = 0; i < N; i++)
    sum.at[i] = fmaf(factor, x.at[i], sum.at[i]);
}

/* Whether the USUAL kernels can take these tensors, or their absence. Each has vectors of `width`
 * elements under so many dimensions. */
static inline bool fm_are_usual(int32_t width, int dims,
                                std::initializer_list<const fm_view *> views) {
  bool usual = width % FM_RUN == 0;
  for (const fm_view *view : views)
    usual &=
        view->dtype == FM_DTYPE_NONE || ((view->dtype == FM_BF16 || view->dtype == FM_E4M3) &&
                                         fm_rows_aligned(view, dims, FM_RUN * view->element_size));
  return usual;
}

/* Whether int32 holds the strides of their first two dimensions, and any offset along the second.
 */
static inline bool fm_have_small_strides(int32_t second,
                                         std::initializer_list<const fm_view *> views) {
  bool small = true;
  for (const fm_view *view : views)
    small &= llabs(view->stride[0]) < FM_MAX_ROWS && llabs(view->stride[1]) < FM_MAX_ROWS / second;
  return small;
}

/* fm_store_output of a run, to e4m3. The whole warp calls it, with a block's runs in neighbouring
 * lanes. */
template <bool USUAL>
FM_DEVICE void fm_quantize_run(const fm_layer_output &output, fm_vector_index index, int first,
                               int count, const fm_run<USUAL> &run) {
  const int block = 1 << output.block_bits;
  const fm_run_floats x = run.widen();
  const float amax = fm_warp_reduce(x.largest_finite(), fm_maximum{}, block / FM_RUN);
  if (count <= 0)
    return;
  const float scale = fm_quantize_scale(amax, output.power_of_two);
  x.to_e4m3(1.0f / scale)
      .template store<USUAL>((uint8_t *)fm_vector_at(&output.values, index) + first, count);
  if ((first & (block - 1)) == 0)
    fm_store_block_scale(&output, index, first, scale);
}

/* The same to any output. */
template <bool USUAL>
FM_DEVICE void fm_store_run(const fm_layer_output &output, fm_dtype dtype, fm_vector_index index,
                            int first, int count, const fm_run<USUAL> &run) {
  if (output.block_bits)
    fm_quantize_run(output, index, first, count, run);
  else
    run.store(fm_vector_at(&output.values, index), dtype, first, count);
}

#endif
