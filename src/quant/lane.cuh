/* A lane's 16 neighbouring elements on their way from a wide type to a narrow one. */
#ifndef FM_QUANT_LANE_CUH
#define FM_QUANT_LANE_CUH

#include "core/fp4.h"
#include "gpu/numeric.cuh"
#include "gpu/packet.cuh"

#include <type_traits>

constexpr int FM_LANE_ELEMENTS = 16;

struct fm_lane_floats {
  float at[FM_LANE_ELEMENTS];

  __device__ __forceinline__ float largest_finite() const {
    float amax = 0;
#pragma unroll
    for (const float x : at)
      amax = fmaxf(amax, fabsf(fm_finite_or_nan(x)));
    return amax;
  }

  __device__ __forceinline__ fm_packet<4, uint8_t> to_e4m3(float factor) const {
    fm_packet<4, uint8_t> codes = {};
#pragma unroll
    for (int i = 0; i < FM_LANE_ELEMENTS; i += 2)
      codes.word[i / 4] |=
          fm_pack_e4m3(fm_finite_or_nan(at[i]) * factor, fm_finite_or_nan(at[i + 1]) * factor)
          << i % 4 * 8;
    return codes;
  }

  /* `factor` is a power of two. */
  __device__ __forceinline__ fm_packet<2, uint8_t> to_e2m1(float factor) const {
    fm_packet<2, uint8_t> codes = {};
#pragma unroll
    for (int i = 0; i < FM_LANE_ELEMENTS; i++)
      codes.word[i / 8] += fm_float_to_e2m1(at[i] * factor) << i % 8 * 4;
    return codes;
  }

  __device__ __forceinline__ fm_packet<8, uint16_t> to_bf16() const {
    fm_packet<8, uint16_t> codes;
#pragma unroll
    for (int i = 0; i < FM_LANE_ELEMENTS; i += 2)
      codes.word[i / 2] = fm_pack_bf16(at[i], at[i + 1]);
    return codes;
  }
};

/* The elements as stored: f32, bf16 or f16. */
template <fm_dtype TYPE> struct fm_lane_codes {
  using element = std::conditional_t<TYPE == FM_F32, uint32_t, uint16_t>;
  using packet = fm_packet<FM_LANE_ELEMENTS * sizeof(element) / 4, element>;
  packet codes;

  /* At most `count` from row[first] on; the rest are zero. */
  FM_DEVICE fm_lane_codes load(const void *row, int first, int count) {
    return {packet::load((const element *)row + first, count)};
  }

  __device__ __forceinline__ fm_lane_floats widen() const {
    fm_lane_floats x;
#pragma unroll
    for (int i = 0; i < FM_LANE_ELEMENTS; i++)
      if constexpr (TYPE == FM_F32)
        x.at[i] = fm_float_of(codes.word[i]);
      else if constexpr (TYPE == FM_BF16)
        x.at[i] = fm_float_of(i % 2 ? codes.word[i / 2] & 0xffff0000 : codes.word[i / 2] << 16);
      else
        x.at[i] = fm_widen_f16((uint16_t)(codes.word[i / 2] >> i % 2 * 16));
    return x;
  }
};

#endif
