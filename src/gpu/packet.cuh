/* A few neighbouring elements in registers, moved by vector accesses where alignment allows. */
#ifndef FM_GPU_PACKET_CUH
#define FM_GPU_PACKET_CUH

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

#endif
