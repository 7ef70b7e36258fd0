/* gpu/tile_e4m3.cuh by mma.sync. Only sm_89 and sm_120 have the instruction. ptxas widens to f16
 * for sm_90 and sm_100, at each use of an operand and not once for all. */
#ifndef FM_GPU_NVIDIA_TILE_E4M3_CUH
#define FM_GPU_NVIDIA_TILE_E4M3_CUH

#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ / 100 == 12
constexpr bool FM_HAS_E4M3_MMA = true;
#else
constexpr bool FM_HAS_E4M3_MMA = false;
#endif

FM_DEVICE uint32_t fm_mma_codes(uint32_t codes) { return codes; }
FM_DEVICE float fm_e4m3_sum(float accumulated) { return accumulated; }

FM_DEVICE void fm_native_mma_e4m3(fm_mma_accumulator &acc, const fm_mma_fragment &left,
                                  const fm_mma_fragment &right) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float *d = &acc.value[4 * half];
    const uint32_t *a = left.pairs;
    const uint32_t *b = &right.pairs[2 * half];
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

#endif
