/* A few neighbouring elements in registers, moved by vector accesses where alignment allows. */
#ifndef FM_GPU_VECTOR_CUH
#define FM_GPU_VECTOR_CUH

#include "gpu/memory.cuh"

template <int WORDS, class Element> struct alignas(WORDS < 4 ? 4 * WORDS : 16) fm_packet {
  static constexpr int PER_WORD = 4 / sizeof(Element);
  uint32_t word[WORDS];

  /* Reads at most `count` elements; the rest are zero. WHOLE promises the count and the
   * alignment. */
  template <bool WHOLE = false> FM_DEVICE fm_packet load(const Element *from, int count) {
    if (WHOLE || (count >= WORDS * PER_WORD && (uintptr_t)from % alignof(fm_packet) == 0))
      return *(const fm_packet *)from;
    fm_packet packet = {};
    if (count > 0)
#pragma unroll
      for (int i = 0; i < WORDS * PER_WORD; i++)
        if (i < count)
          packet.word[i / PER_WORD] |= (uint32_t)from[i] << i % PER_WORD * (32 / PER_WORD);
    return packet;
  }

  /* Writes at most `count` elements. */
  template <bool WHOLE = false>
  __device__ __forceinline__ void store(Element *to, int count) const {
    if (WHOLE || (count >= WORDS * PER_WORD && (uintptr_t)to % alignof(fm_packet) == 0)) {
      *(fm_packet *)to = *this;
      count = 0;
    }
    if (count > 0)
#pragma unroll
      for (int i = 0; i < WORDS * PER_WORD; i++)
        if (i < count)
          to[i] = (Element)(word[i / PER_WORD] >> i % PER_WORD * (32 / PER_WORD));
  }
};

/* At most `count` elements of 16 or 32 bits that lie `step` apart; the rest are zero. */
template <int WORDS, class Element>
FM_DEVICE fm_packet<WORDS, Element> fm_load_strided(const Element *from, int64_t step, int count) {
  using packet = fm_packet<WORDS, Element>;
  constexpr int PER_WORD = packet::PER_WORD;
  if (step == 1 && count >= WORDS * PER_WORD && (uintptr_t)from % alignof(packet) == 0)
    return *(const packet *)from;
  packet gathered = {};
  if (count > 0)
#pragma unroll
    for (int i = 0; i < WORDS * PER_WORD; i++, from += step)
      if (i < count)
        gathered.word[i / PER_WORD] |= (uint32_t)*from << i % PER_WORD * 16;
  return gathered;
}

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

#endif
