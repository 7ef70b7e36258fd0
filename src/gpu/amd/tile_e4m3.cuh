/* gpu/tile_e4m3.cuh by MFMA on gfx942 and gfx950, and by WMMA on gfx12. */
#ifndef FM_GPU_AMD_TILE_E4M3_CUH
#define FM_GPU_AMD_TILE_E4M3_CUH

#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
constexpr bool FM_HAS_E4M3_MMA = true;
#else
constexpr bool FM_HAS_E4M3_MMA = false;
#endif

#ifdef __gfx942__
/* gfx942 reads FNUZ, where the same code is exactly half the value, so sums come out a quarter. But
 * 0x80 is its NaN, and 0x7f and 0xff are numbers. So -0 becomes +0, and NaN 0x80. */
FM_DEVICE uint32_t fm_mma_codes(uint32_t codes) {
  const uint32_t magnitudes = codes & 0x7f7f7f7f;
  const uint32_t signs = codes & (magnitudes + 0x7f7f7f7f) & 0x80808080;
  const uint32_t nans = (magnitudes + 0x01010101) & 0x80808080;
  return (magnitudes + (nans >> 7)) | signs;
}
FM_DEVICE float fm_e4m3_sum(float accumulated) { return 4 * accumulated; }
#else
FM_DEVICE uint32_t fm_mma_codes(uint32_t codes) { return codes; }
FM_DEVICE float fm_e4m3_sum(float accumulated) { return accumulated; }
#endif

/* Transposed, as in tile.cuh. */
FM_DEVICE void fm_native_mma_e4m3(fm_mma_accumulator &acc,
                                  [[maybe_unused]] const fm_mma_fragment &left,
                                  [[maybe_unused]] const fm_mma_fragment &right) {
  auto sums = fm_amd::as_vector<float>(acc);
#if defined(__gfx942__) || defined(__gfx950__)
  sums = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(
      __builtin_bit_cast(int64_t, right), __builtin_bit_cast(int64_t, left), sums, 0, 0, 0);
#elif defined(__GFX12__)
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const auto eight = [i](const fm_mma_fragment &x) {
      return fm_amd::vector_of<int, 2>::type{(int)x.pairs[i], (int)x.pairs[i + 1]};
    };
    sums = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(eight(right), eight(left), sums);
  }
  __builtin_amdgcn_sched_barrier(0);
#endif
  acc = __builtin_bit_cast(fm_mma_accumulator, sums);
}

#endif
