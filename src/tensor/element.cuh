/* Runs of elements whose type is known only at run time. */
#ifndef FM_TENSOR_ELEMENT_CUH
#define FM_TENSOR_ELEMENT_CUH

#include "gpu/run.cuh"
#include "tensor/activation.h"

/* Calls function(element) with a value of an unsigned type as wide as the dtype. */
template <class Function> FM_DEVICE void fm_with_width(fm_dtype dtype, Function function) {
  if (dtype == FM_F32)
    function(uint32_t{});
  else if (dtype == FM_BF16 || dtype == FM_F16)
    function(uint16_t{});
  else
    function(uint8_t{});
}

template <class Element, int N>
using fm_element_packet = fm_packet<N * sizeof(Element) / 4, Element>;

/* Into a packet that began as zeros. */
template <int WORDS, class Element>
FM_DEVICE void fm_put_element(fm_packet<WORDS, Element> &codes, int i, Element code) {
  constexpr int PER_WORD = 4 / sizeof(Element);
  codes.word[i / PER_WORD] |= (uint32_t)code << i % PER_WORD * (32 / PER_WORD);
}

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

#endif
