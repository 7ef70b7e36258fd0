/* wgmma on f16 operands that were widened in registers. */
#ifndef FM_SM90_WGMMA_F16_CUH
#define FM_SM90_WGMMA_F16_CUH

#include "sm90/wgmma_widths.cuh"

/* acc[64 x N] += a[64 x 16] b[N x 16]^T for N of 16, 32 or 64. */
template <int VALUES>
FM_DEVICE void fm_wgmma_rs_f16(float (&acc)[VALUES], const fm_mma_fragment &a, uint64_t b) {
#define FM_ISSUE(n, values, operands)                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" FM_NAMES_##values \
               "}, " operands ", 1, 1, 1, 0;"                                               \
               : FM_ACC_##values("+f", 0)                                                   \
               : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b))
  if constexpr (VALUES == 8)
    FM_ISSUE(16, 8, "{%8, %9, %10, %11}, %12");
  else if constexpr (VALUES == 16)
    FM_ISSUE(32, 16, "{%16, %17, %18, %19}, %20");
  else
    FM_ISSUE(64, 32, "{%32, %33, %34, %35}, %36");
#undef FM_ISSUE
}

#endif
