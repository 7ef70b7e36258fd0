/* Making pairs of either 16-bit type, as tile operands hold them. */
#ifndef FM_GPU_PAIRS_CUH
#define FM_GPU_PAIRS_CUH

#include "gpu/numeric.cuh"

/* fm_pack_bf16, or its like for FM_F16. */
FM_DEVICE uint32_t fm_narrow_pair(fm_dtype dtype, float first, float second) {
  if (dtype == FM_BF16)
    return fm_pack_bf16(first, second);
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

/* fm_e4m3_pair_to_f16 for inner loops, since the toolkit's emulation of it branches. Moved into
 * f16's fields, a code stands for 2^-8 of its value; only NaN's carries into the top bit. */
FM_DEVICE uint32_t fm_widen_pair(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  return fm_e4m3_pair_to_f16(codes);
#else
  const uint32_t spread = __byte_perm(codes, 0, 0x1404);
  const uint32_t magnitudes = spread >> 1 & 0x3f803f80;
  uint32_t pair = (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x5c005c00), "r"(0x80008000));
  return pair;
#endif
}

#endif
