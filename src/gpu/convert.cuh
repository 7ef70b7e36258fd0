/* Converting packets between fp32 and the other element types, and loading and storing them so. */
#ifndef FM_GPU_CONVERT_CUH
#define FM_GPU_CONVERT_CUH

#include "gpu/numeric.cuh"
#include "gpu/vector.cuh"

#include <type_traits>

/* A lane's N neighbouring elements, between a load and a store. */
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

template <fm_dtype TYPE, int N>
FM_DEVICE typename fm_lane_codes<TYPE, N>::packet fm_narrow(const fm_lane_floats<N> &x) {
  typename fm_lane_codes<TYPE, N>::packet codes;
#pragma unroll
  for (int i = 0; i < N; i += codes.PER_WORD)
    if constexpr (TYPE == FM_F32)
      codes.word[i] = fm_bits_of(x.at[i]);
    else
      codes.word[i / 2] = fm_narrow_pair(TYPE, x.at[i], x.at[i + 1]);
  return codes;
}

/* At most `count` neighbours from row[first] on, of any of the three dtypes. WHOLE promises that
 * all are there, and aligned. */
template <bool WHOLE, int N>
FM_DEVICE fm_lane_floats<N> fm_load_floats(const void *row, fm_dtype dtype, int first, int count) {
  fm_lane_floats<N> x;
  fm_with_dtype(dtype, [&](auto type) {
    x = fm_lane_codes<decltype(type)::value, N>::template load<WHOLE>(row, first, count).widen();
  });
  return x;
}

template <bool WHOLE, int N>
FM_DEVICE void fm_store_floats(void *row, fm_dtype dtype, int first, int count,
                               const fm_lane_floats<N> &x) {
  if (dtype == FM_F32)
    fm_narrow<FM_F32>(x).template store<WHOLE>((uint32_t *)row + first, count);
  else
    (dtype == FM_BF16 ? fm_narrow<FM_BF16>(x) : fm_narrow<FM_F16>(x))
        .template store<WHOLE>((uint16_t *)row + first, count);
}

/* At most `count` elements, `step` apart, from element `offset` of `data` on. */
template <fm_dtype TYPE, int N>
FM_DEVICE void fm_store_strided(void *data, int64_t offset, int64_t step, int count,
                                const fm_lane_floats<N> &x) {
  using element = typename fm_lane_codes<TYPE, N>::element;
  const auto codes = fm_narrow<TYPE>(x);
  element *to = (element *)data + offset;
  if (step == 1 && count >= N && (uintptr_t)to % alignof(decltype(codes)) == 0) {
    codes.template store<true>(to, N);
    count = 0;
  }
  if (count > 0)
#pragma unroll
    for (int i = 0; i < N; i++, to += step)
      if (i < count)
        *to = (element)(codes.word[i / codes.PER_WORD] >> i % codes.PER_WORD * 16);
}

/* Pair number `pair` of a row of f32 or bf16 that is aligned to pairs. */
FM_DEVICE void fm_store_pair(void *row, fm_dtype dtype, int pair, float2 x) {
  if (dtype == FM_F32)
    ((float2 *)row)[pair] = x;
  else
    ((uint32_t *)row)[pair] = fm_pack_bf16(x.x, x.y);
}

/* One element of f32, bf16 or f16, rounded by the GPU's own instruction. */
FM_DEVICE void fm_store_one(void *to, fm_dtype dtype, float x) {
  if (dtype == FM_F32)
    *(float *)to = x;
  else
    *(uint16_t *)to = (uint16_t)fm_narrow_pair(dtype, x, 0);
}

/* Of any type of fm_load_element. */
template <int N, int WORDS, class Element>
FM_DEVICE fm_lane_floats<N> fm_widen_elements(fm_dtype dtype,
                                              const fm_packet<WORDS, Element> &codes) {
  fm_lane_floats<N> x;
  if constexpr (sizeof(Element) == 4) {
    x = fm_lane_codes<FM_F32, N>{codes}.widen();
  } else if constexpr (sizeof(Element) == 2) {
    x = dtype == FM_BF16 ? fm_lane_codes<FM_BF16, N>{codes}.widen()
                         : fm_lane_codes<FM_F16, N>{codes}.widen();
  } else {
#pragma unroll
    for (int i = 0; i < N; i++) {
      const uint8_t code = (uint8_t)(codes.word[i / 4] >> i % 4 * 8);
      x.at[i] = dtype == FM_I8
                    ? (float)(int8_t)code
                    : fm_widen_f16((uint16_t)(dtype == FM_E5M2 ? code << 8 : fm_widen_pair(code)));
    }
  }
  return x;
}

/* Eight FP8 or 4-bit codes widen to eight of bf16 or f16, either of which holds them exactly. */
using fm_eight_wide = fm_packet<4, uint16_t>;

template <fm_dtype TYPE> FM_DEVICE fm_eight_wide fm_from_f16(fm_eight_wide wide) {
  if constexpr (TYPE == FM_BF16)
#pragma unroll
    for (uint32_t &pair : wide.word)
      pair = fm_pack_bf16(fm_widen_f16((uint16_t)pair), fm_widen_f16((uint16_t)(pair >> 16)));
  return wide;
}

template <fm_dtype TYPE> FM_DEVICE fm_eight_wide fm_widen_e4m3(uint32_t first, uint32_t second) {
  return fm_from_f16<TYPE>({{fm_widen_pair(first), fm_widen_upper_pair(first),
                             fm_widen_pair(second), fm_widen_upper_pair(second)}});
}

template <fm_dtype TYPE> FM_DEVICE fm_eight_wide fm_widen_e5m2(uint32_t first, uint32_t second) {
  return fm_from_f16<TYPE>({{fm_byte_perm(first, 0, 0x1404), fm_byte_perm(first, 0, 0x3424),
                             fm_byte_perm(second, 0, 0x1404), fm_byte_perm(second, 0, 0x3424)}});
}

/* A byte permutation looks four nibbles up in a table of eight bytes. */
template <fm_dtype TYPE> FM_DEVICE fm_eight_wide fm_widen_e2m1(uint32_t codes) {
  fm_eight_wide wide;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const uint32_t magnitudes = (codes & 0x77777777) >> 16 * half;
    const uint32_t signs = fm_byte_perm(0x8000, 0, (codes >> 3 & 0x11111111) >> 16 * half);
    const uint32_t high =
        signs | (TYPE == FM_F16 ? fm_byte_perm(0x3e3c3800, 0x46444240, magnitudes)
                                : fm_byte_perm(0x3f3f3f00, 0x40404040, magnitudes));
    const uint32_t low = TYPE == FM_F16 ? 0 : fm_byte_perm(0xc0800000, 0xc0804000, magnitudes);
    wide.word[2 * half] = fm_byte_perm(low, high, 0x5140);
    wide.word[2 * half + 1] = fm_byte_perm(low, high, 0x7362);
  }
  return wide;
}

template <fm_dtype TYPE> FM_DEVICE fm_eight_wide fm_widen_int4(uint32_t codes) {
  fm_eight_wide wide;
#pragma unroll
  for (int i = 0; i < 4; i++)
    wide.word[i] =
        fm_widen_int4_pair<TYPE>(fm_byte_perm(codes, codes >> 4, 0x400 + 0x101 * i) & 0x000f000f);
  return wide;
}

#endif
