/* A lane's N neighbouring elements on their way from a wide type to a narrow one. */
#ifndef FM_GPU_LANE_CUH
#define FM_GPU_LANE_CUH

#include "core/convert.h"
#include "gpu/numeric.cuh"
#include "gpu/packet.cuh"

#include <type_traits>

template <int N> struct fm_lane_floats {
  float at[N];

  __device__ __forceinline__ float largest_finite() const {
    float amax = 0;
#pragma unroll
    for (const float x : at)
      amax = fmaxf(amax, fabsf(fm_finite_or_nan(x)));
    return amax;
  }

  __device__ __forceinline__ fm_packet<N / 4, uint8_t> to_e4m3(float factor) const {
    fm_packet<N / 4, uint8_t> codes = {};
#pragma unroll
    for (int i = 0; i < N; i += 2)
      codes.word[i / 4] |=
          fm_pack_e4m3(fm_finite_or_nan(at[i]) * factor, fm_finite_or_nan(at[i + 1]) * factor)
          << i % 4 * 8;
    return codes;
  }

  /* `factor` is a power of two. A code is the least of three lines, one for each of e2m1's step
   * sizes, and adding 2^23 rounds it. */
  __device__ __forceinline__ fm_packet<1, uint8_t> to_e2m1(float factor) const {
    static_assert(N == 8);
    uint32_t codes = 0;
    uint32_t tops = 0;
#pragma unroll
    for (int i = N - 1; i >= 0; i--) {
      const auto line = [&](float slope, float start) {
        return fm_bits_of(fmaf(fabsf(at[i]), slope * factor, 0x1p23f + start));
      };
      codes = codes * 16 + min(min(line(2, 0), line(1, 2)), line(0.5f, 4));
      tops = __funnelshift_l(fm_bits_of(at[i]), tops, 4);
    }
    return {{(codes - fm_bits_of(0x1p23f) * 0x11111111) | (tops & 0x88888888)}};
  }

  __device__ __forceinline__ fm_packet<N / 2, uint16_t> to_bf16() const {
    fm_packet<N / 2, uint16_t> codes;
#pragma unroll
    for (int i = 0; i < N; i += 2)
      codes.word[i / 2] = fm_pack_bf16(at[i], at[i + 1]);
    return codes;
  }
};

/* The elements as stored: f32, bf16 or f16. */
template <fm_dtype TYPE, int N> struct fm_lane_codes {
  using element = std::conditional_t<TYPE == FM_F32, uint32_t, uint16_t>;
  using packet = fm_packet<N * sizeof(element) / 4, element>;
  packet codes;

  /* At most `count` from row[first] on; the rest are zero. */
  template <bool WHOLE = false>
  FM_DEVICE fm_lane_codes load(const void *row, int first, int count) {
    return {packet::template load<WHOLE>((const element *)row + first, count)};
  }

  __device__ __forceinline__ fm_lane_floats<N> widen() const {
    fm_lane_floats<N> x;
#pragma unroll
    for (int i = 0; i < N; i++)
      if constexpr (TYPE == FM_F32)
        x.at[i] = fm_float_of(codes.word[i]);
      else if constexpr (TYPE == FM_BF16)
        x.at[i] = fm_float_of(i % 2 ? codes.word[i / 2] & 0xffff0000 : codes.word[i / 2] << 16);
      else
        x.at[i] = fm_widen_f16((uint16_t)(codes.word[i / 2] >> i % 2 * 16));
    return x;
  }
};

/* Calls `function` with a value whose type has the dtype as its constant `value`. */
template <class Function> FM_DEVICE void fm_with_dtype(fm_dtype dtype, Function function) {
  if (dtype == FM_F32)
    function(std::integral_constant<fm_dtype, FM_F32>{});
  else if (dtype == FM_BF16)
    function(std::integral_constant<fm_dtype, FM_BF16>{});
  else
    function(std::integral_constant<fm_dtype, FM_F16>{});
}

#endif
