/* acc[64 x N] (+)= a[64 x 32 bytes] b[N x 32 bytes]^T at every width N that the matrix product
 * uses. A thread holds N / 2 values. */
#ifndef FM_SM90_WGMMA_WIDTHS_CUH
#define FM_SM90_WGMMA_WIDTHS_CUH

#include "sm90/wgmma.cuh"

#define FM_ACC_8(mode, i) FM_ACC_4(mode, i), FM_ACC_4(mode, (i) + 4)
#define FM_ACC_24(mode, i) FM_ACC_16(mode, i), FM_ACC_8(mode, (i) + 16)
#define FM_ACC_40(mode, i) FM_ACC_32(mode, i), FM_ACC_8(mode, (i) + 32)
#define FM_ACC_48(mode, i) FM_ACC_32(mode, i), FM_ACC_16(mode, (i) + 32)
#define FM_ACC_56(mode, i) FM_ACC_48(mode, i), FM_ACC_8(mode, (i) + 48)
#define FM_ACC_72(mode, i) FM_ACC_64(mode, i), FM_ACC_8(mode, (i) + 64)
#define FM_ACC_80(mode, i) FM_ACC_64(mode, i), FM_ACC_16(mode, (i) + 64)
#define FM_ACC_88(mode, i) FM_ACC_80(mode, i), FM_ACC_8(mode, (i) + 80)
#define FM_ACC_96(mode, i) FM_ACC_64(mode, i), FM_ACC_32(mode, (i) + 64)
#define FM_ACC_104(mode, i) FM_ACC_96(mode, i), FM_ACC_8(mode, (i) + 96)
#define FM_ACC_112(mode, i) FM_ACC_104(mode, i), FM_ACC_8(mode, (i) + 104)
#define FM_ACC_120(mode, i) FM_ACC_112(mode, i), FM_ACC_8(mode, (i) + 112)
#define FM_ACC_128(mode, i) FM_ACC_120(mode, i), FM_ACC_8(mode, (i) + 120)
#define FM_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FM_NAMES_24 FM_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FM_NAMES_40 FM_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FM_NAMES_48 FM_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FM_NAMES_56 FM_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FM_NAMES_72 FM_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FM_NAMES_80 FM_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define FM_NAMES_88 FM_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define FM_NAMES_96 FM_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define FM_NAMES_104 FM_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FM_NAMES_112 FM_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define FM_NAMES_120 FM_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"

/* The statement for one width, in a function that has `acc`, VALUES and `accumulate`. */
#define FM_AT_WIDTH(n, values, types, flag, operands, tail, ...)                        \
  if constexpr (VALUES == (values))                                                     \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " flag                                   \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #n types " {" FM_NAMES_##values \
               "}, " operands ", p, " tail "; }"                                        \
               : FM_ACC_##values("+f", 0)                                               \
               : "r"((uint32_t)accumulate), __VA_ARGS__)

/* One of the two may be e5m2. */
template <fm_dtype A = FM_E4M3, fm_dtype B = FM_E4M3, int VALUES>
FM_DEVICE void fm_wgmma_e4m3(float (&acc)[VALUES], uint64_t a, uint64_t b, bool accumulate) {
#define FM_ISSUE(n, values, flag, operands)                                              \
  if constexpr (A == FM_E5M2) {                                                          \
    FM_AT_WIDTH(n, values, "k32.f32.e5m2.e4m3", flag, operands, "1, 1", "l"(a), "l"(b)); \
  } else if constexpr (B == FM_E5M2) {                                                   \
    FM_AT_WIDTH(n, values, "k32.f32.e4m3.e5m2", flag, operands, "1, 1", "l"(a), "l"(b)); \
  } else                                                                                 \
    FM_AT_WIDTH(n, values, "k32.f32.e4m3.e4m3", flag, operands, "1, 1", "l"(a), "l"(b))
  FM_ISSUE(16, 8, "%8", "%9, %10");
  FM_ISSUE(32, 16, "%16", "%17, %18");
  FM_ISSUE(48, 24, "%24", "%25, %26");
  FM_ISSUE(64, 32, "%32", "%33, %34");
  FM_ISSUE(80, 40, "%40", "%41, %42");
  FM_ISSUE(96, 48, "%48", "%49, %50");
  FM_ISSUE(112, 56, "%56", "%57, %58");
  FM_ISSUE(128, 64, "%64", "%65, %66");
  FM_ISSUE(160, 80, "%80", "%81, %82");
  FM_ISSUE(192, 96, "%96", "%97, %98");
#undef FM_ISSUE
}

/* With each warp's rows of a in registers, for FM_E4M3, FM_BF16 or FM_F16. */
template <fm_dtype TYPE, int VALUES>
FM_DEVICE void fm_wgmma_rs_any_width(float (&acc)[VALUES], const fm_mma_fragment &a, uint64_t b,
                                     bool accumulate) {
#define FM_INPUTS "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b)
#define FM_ISSUE(n, values, flag, operands)                                            \
  if constexpr (TYPE == FM_E4M3) {                                                     \
    FM_AT_WIDTH(n, values, "k32.f32.e4m3.e4m3", flag, operands, "1, 1", FM_INPUTS);    \
  } else if constexpr (TYPE == FM_F16) {                                               \
    FM_AT_WIDTH(n, values, "k16.f32.f16.f16", flag, operands, "1, 1, 0", FM_INPUTS);   \
  } else {                                                                             \
    FM_AT_WIDTH(n, values, "k16.f32.bf16.bf16", flag, operands, "1, 1, 0", FM_INPUTS); \
  }
  FM_ISSUE(16, 8, "%8", "{%9, %10, %11, %12}, %13")
  FM_ISSUE(32, 16, "%16", "{%17, %18, %19, %20}, %21")
  FM_ISSUE(64, 32, "%32", "{%33, %34, %35, %36}, %37")
  FM_ISSUE(96, 48, "%48", "{%49, %50, %51, %52}, %53")
  FM_ISSUE(128, 64, "%64", "{%65, %66, %67, %68}, %69")
  FM_ISSUE(144, 72, "%72", "{%73, %74, %75, %76}, %77")
  FM_ISSUE(160, 80, "%80", "{%81, %82, %83, %84}, %85")
  FM_ISSUE(176, 88, "%88", "{%89, %90, %91, %92}, %93")
  FM_ISSUE(192, 96, "%96", "{%97, %98, %99, %100}, %101")
  FM_ISSUE(208, 104, "%104", "{%105, %106, %107, %108}, %109")
  FM_ISSUE(224, 112, "%112", "{%113, %114, %115, %116}, %117")
  FM_ISSUE(240, 120, "%120", "{%121, %122, %123, %124}, %125")
  FM_ISSUE(256, 128, "%128", "{%129, %130, %131, %132}, %133")
#undef FM_ISSUE
#undef FM_INPUTS
}

#undef FM_AT_WIDTH

/* Waits for all committed groups but the latest. */
FM_DEVICE void fm_wgmma_wait_for_older() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

/* The same, after which `acc`, which is not part of that one, may be read. */
template <int N> FM_DEVICE void fm_wgmma_wait_for_older(float (&acc)[N]) {
  fm_wgmma_wait_for_older();
  fm_fence_operand(acc);
}

#endif
