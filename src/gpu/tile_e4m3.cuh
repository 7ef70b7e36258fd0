/* The portable MMA on e4m3 codes. Two codes count as one 16-bit element, so that tile.cuh's
 * untransposed loads bring 16 lines of 32 terms. Which lane has which term is of no account, as it
 * is the same in both operands. */
#ifndef FM_GPU_TILE_E4M3_CUH
#define FM_GPU_TILE_E4M3_CUH

#include "gpu/tile.cuh"
#include "gpu/vector.cuh"

constexpr int FM_E4M3_TILE_DEPTH = 2 * FM_TILE;

/* Four codes as shared memory has to hold them. */
FM_DEVICE uint32_t fm_mma_codes(uint32_t codes);

/* acc += left * right by FP8 instructions, if FM_HAS_E4M3_MMA. Read the sums through
 * fm_e4m3_sum. Ada keeps 14 bits of them, so add them into fp32 every 128 terms. */
FM_DEVICE void fm_native_mma_e4m3(fm_mma_accumulator &acc, const fm_mma_fragment &left,
                                  const fm_mma_fragment &right);
FM_DEVICE float fm_e4m3_sum(float accumulated);

/* These define FM_HAS_E4M3_MMA for the target of this pass. Host code must not depend on it. */
#ifdef FM_WITH_HIP
#include "gpu/amd/tile_e4m3.cuh"
#else
#include "gpu/nvidia/tile_e4m3.cuh"
#endif

template <int WORDS> FM_DEVICE void fm_store_mma_codes(void *to, fm_packet<WORDS, uint8_t> codes) {
#pragma unroll
  for (uint32_t &word : codes.word)
    word = fm_mma_codes(word);
  codes.template store<true>((uint8_t *)to, sizeof codes);
}

/* An operand on any GPU: the codes, or without FP8 instructions their values in f16. */
struct fm_e4m3_fragment {
  fm_mma_fragment parts[FM_HAS_E4M3_MMA ? 1 : 2];
};

FM_DEVICE fm_e4m3_fragment fm_e4m3_operand(const fm_mma_fragment &codes) {
  fm_e4m3_fragment operand = {{codes}};
  if constexpr (!FM_HAS_E4M3_MMA)
#pragma unroll
    for (int i = 0; i < FM_TILE_VALUES / 2; i++) {
      operand.parts[0].pairs[i] = fm_widen_pair(codes.pairs[i]);
      operand.parts[FM_COUNT(operand.parts) - 1].pairs[i] = fm_widen_upper_pair(codes.pairs[i]);
    }
  return operand;
}

FM_DEVICE void fm_mma_e4m3(fm_mma_accumulator &acc, const fm_e4m3_fragment &left,
                           const fm_e4m3_fragment &right) {
#pragma unroll
  for (int i = 0; i < (int)FM_COUNT(left.parts); i++)
    if constexpr (FM_HAS_E4M3_MMA)
      fm_native_mma_e4m3(acc, left.parts[i], right.parts[i]);
    else
      fm_mma<FM_F16>(acc, left.parts[i], right.parts[i]);
}

#endif
