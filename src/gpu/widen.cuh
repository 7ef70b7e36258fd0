/* Eight FP8 or 4-bit codes as eight of bf16 or f16, either of which holds them exactly. */
#ifndef FM_GPU_WIDEN_CUH
#define FM_GPU_WIDEN_CUH

#include "gpu/numeric.cuh"
#include "gpu/packet.cuh"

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
