/* Warpgroup matrix instructions. In an accumulator of N columns, thread t of the warpgroup holds as
 * value 4i + 2r + c the element at row 16 (t / 32) + t % 32 / 4 + 8r and column 8i + 2 (t % 4) +
 * c. */
#ifndef FM_SM90_WGMMA_CUH
#define FM_SM90_WGMMA_CUH

#include "gpu/tile.cuh"
#include "sm90/sync.cuh"

/* Where byte `offset` of a tile with rows of WIDTH bytes (32, 64 or 128) lies under the swizzle of
 * that width. The tile starts on a 1024-byte boundary. */
template <int WIDTH> FM_DEVICE uint32_t fm_swizzle(uint32_t offset) {
  return offset ^ (offset >> 3 & (WIDTH - 16));
}

/* The wgmma descriptor of such a tile in shared memory. For a transposed operand, `panel_bytes` is
 * the distance to the tile that holds its next WIDTH bytes of columns. */
template <int WIDTH> struct fm_smem_desc {
  uint32_t low;

  __device__ __forceinline__ explicit fm_smem_desc(uint32_t address, uint32_t panel_bytes = 16)
      : low(address >> 4 | panel_bytes << 12) {}

  /* The descriptor of the operand that starts `bytes` into the tile. */
  __device__ __forceinline__ uint64_t at(uint32_t bytes) const {
    constexpr uint64_t MODE = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : 3;
    return MODE << 62 | (uint64_t)(8 * WIDTH >> 4) << 32 | (low + (bytes >> 4));
  }
};

FM_DEVICE void fm_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FM_DEVICE void fm_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/* Waits for all committed work, after which `acc` may be read. */
template <int N> FM_DEVICE void fm_wgmma_wait(float (&acc)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  fm_fence_operand(acc);
}

#define FM_ACC_4(mode, i) mode(acc[i]), mode(acc[(i) + 1]), mode(acc[(i) + 2]), mode(acc[(i) + 3])
#define FM_ACC_16(mode, i) \
  FM_ACC_4(mode, i), FM_ACC_4(mode, (i) + 4), FM_ACC_4(mode, (i) + 8), FM_ACC_4(mode, (i) + 12)
#define FM_ACC_32(mode, i) FM_ACC_16(mode, i), FM_ACC_16(mode, (i) + 16)
#define FM_ACC_64(mode, i) FM_ACC_32(mode, i), FM_ACC_32(mode, (i) + 32)
#define FM_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FM_NAMES_32 \
  FM_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FM_NAMES_64                                                                                \
  FM_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
              "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FM_NAMES_128                                                                           \
  FM_NAMES_64                                                                                  \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "    \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, " \
  "%99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, "  \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

/* acc[64 x 128] (+)= a[64 x 32 bytes] b[128 x 32 bytes]^T, for FM_E4M3, FM_BF16 or FM_F16. */
template <fm_dtype TYPE>
FM_DEVICE void fm_wgmma_n128(float (&acc)[64], uint64_t a, uint64_t b, bool accumulate) {
#define FM_N128(shape, tail, mode, add)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned." shape " {" FM_NAMES_64 "}, %64, %65, " add tail ";" \
               : FM_ACC_64(mode, 0)                                                                \
               : "l"(a), "l"(b))
  if (TYPE == FM_E4M3 && accumulate)
    FM_N128("m64n128k32.f32.e4m3.e4m3", ", 1, 1", "+f", "1");
  else if (TYPE == FM_E4M3)
    FM_N128("m64n128k32.f32.e4m3.e4m3", ", 1, 1", "=f", "0");
  else if (TYPE == FM_F16 && accumulate)
    FM_N128("m64n128k16.f32.f16.f16", ", 1, 1, 0, 0", "+f", "1");
  else if (TYPE == FM_F16)
    FM_N128("m64n128k16.f32.f16.f16", ", 1, 1, 0, 0", "=f", "0");
  else if (accumulate)
    FM_N128("m64n128k16.f32.bf16.bf16", ", 1, 1, 0, 0", "+f", "1");
  else
    FM_N128("m64n128k16.f32.bf16.bf16", ", 1, 1, 0, 0", "=f", "0");
#undef FM_N128
}

/* acc[64 x N] (+)= a[64 x 32 bytes] b[N x 32 bytes]^T for N of 32, 64 or 128, with each warp's rows
 * of a in registers. */
template <fm_dtype TYPE, int VALUES>
FM_DEVICE void fm_wgmma_rs(float (&acc)[VALUES], const fm_mma_fragment &a, uint64_t b,
                           bool accumulate) {
#define FM_ISSUE(instruction, ...)                             \
  asm volatile("wgmma.mma_async.sync.aligned." instruction ";" \
               : __VA_ARGS__                                   \
               : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b))
#define FM_ANY_WIDTH(types, tail, mode)                                              \
  if constexpr (VALUES == 64)                                                        \
    FM_ISSUE("m64n128" types " {" FM_NAMES_64 "}, {%64, %65, %66, %67}, %68, " tail, \
             FM_ACC_64(mode, 0));                                                    \
  else if constexpr (VALUES == 32)                                                   \
    FM_ISSUE("m64n64" types " {" FM_NAMES_32 "}, {%32, %33, %34, %35}, %36, " tail,  \
             FM_ACC_32(mode, 0));                                                    \
  else                                                                               \
    FM_ISSUE("m64n32" types " {" FM_NAMES_16 "}, {%16, %17, %18, %19}, %20, " tail,  \
             FM_ACC_16(mode, 0))
  if (TYPE == FM_E4M3 && accumulate) {
    FM_ANY_WIDTH("k32.f32.e4m3.e4m3", "1, 1, 1", "+f");
  } else if (TYPE == FM_E4M3) {
    FM_ANY_WIDTH("k32.f32.e4m3.e4m3", "0, 1, 1", "=f");
  } else if (accumulate) {
    FM_ANY_WIDTH("k16.f32.bf16.bf16", "1, 1, 1, 0", "+f");
  } else {
    FM_ANY_WIDTH("k16.f32.bf16.bf16", "0, 1, 1, 0", "=f");
  }
#undef FM_ANY_WIDTH
#undef FM_ISSUE
}

/* acc[64 x N] += a[64 x 16] b[16 x N] in FM_BF16 or FM_F16, for N of 64 or 128, with a in
 * registers. */
template <fm_dtype TYPE, int VALUES>
FM_DEVICE void fm_wgmma_transposed_right(float (&acc)[VALUES], const fm_mma_fragment &a,
                                         uint64_t b) {
#define FM_ISSUE(n, type, operands, ...)                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" n "k16.f32." type "." type " {" operands \
               ", 1, 1, 1, 1;"                                                              \
               : __VA_ARGS__                                                                \
               : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b))
#define FM_ANY_WIDTH(type)                                                                \
  if constexpr (VALUES == 32)                                                             \
    FM_ISSUE("64", type, FM_NAMES_32 "}, {%32, %33, %34, %35}, %36", FM_ACC_32("+f", 0)); \
  else                                                                                    \
    FM_ISSUE("128", type, FM_NAMES_64 "}, {%64, %65, %66, %67}, %68", FM_ACC_64("+f", 0))
  if constexpr (TYPE == FM_BF16) {
    FM_ANY_WIDTH("bf16");
  } else {
    FM_ANY_WIDTH("f16");
  }
#undef FM_ANY_WIDTH
#undef FM_ISSUE
}

/* acc[64 x 64] (+)= a b in FM_BF16 or FM_F16. A transposed a is stored [16 x 64], and so is a
 * transposed b. */
template <bool TRANSPOSED_A, bool TRANSPOSED_B, fm_dtype TYPE = FM_BF16>
FM_DEVICE void fm_wgmma_n64(float (&acc)[32], uint64_t a, uint64_t b, bool accumulate) {
#define FM_ISSUE(type, mode, add)                                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" FM_NAMES_32 \
               "}, %32, %33, " add ", 1, 1, %34, %35;"                                      \
               : FM_ACC_32(mode, 0)                                                         \
               : "l"(a), "l"(b), "n"((int)TRANSPOSED_A), "n"((int)TRANSPOSED_B))
  if (TYPE == FM_BF16 && accumulate)
    FM_ISSUE("bf16", "+f", "1");
  else if (TYPE == FM_BF16)
    FM_ISSUE("bf16", "=f", "0");
  else if (accumulate)
    FM_ISSUE("f16", "+f", "1");
  else
    FM_ISSUE("f16", "=f", "0");
#undef FM_ISSUE
}

/* acc[64 x 256] += a[64 x 16] b[16 x 256] in bf16. */
FM_DEVICE void fm_wgmma_n256_transposed(float (&acc)[128], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" FM_NAMES_128
               "}, %128, %129, 1, 1, 1, 0, 1;"
               : FM_ACC_64("+f", 0), FM_ACC_64("+f", 64)
               : "l"(a), "l"(b));
}

/* acc[64 x N] += a[16 x 64]^T b[N x 16]^T in bf16, for N of 8, 16 or 32. */
template <int VALUES>
FM_DEVICE void fm_wgmma_transposed_left(float (&acc)[VALUES], uint64_t a, uint64_t b) {
#define FM_ISSUE(n, operands, ...)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" n "k16.f32.bf16.bf16 " operands \
               ", 1, 1, 1, 1, 0;"                                                  \
               : __VA_ARGS__                                                       \
               : "l"(a), "l"(b))
  if constexpr (VALUES == 4)
    FM_ISSUE("8", "{%0, %1, %2, %3}, %4, %5", FM_ACC_4("+f", 0));
  else if constexpr (VALUES == 8)
    FM_ISSUE("16", "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9", FM_ACC_4("+f", 0),
             FM_ACC_4("+f", 4));
  else
    FM_ISSUE("32", "{" FM_NAMES_16 "}, %16, %17", FM_ACC_16("+f", 0));
#undef FM_ISSUE
}

/* Stores a warp's 16 x 16 fragment. Lane l gives the address of row l % 16, column 8 (l / 16). */
FM_DEVICE void fm_stmatrix(uint32_t lane_address, const fm_mma_fragment &m) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(lane_address),
      "r"(m.pairs[0]), "r"(m.pairs[1]), "r"(m.pairs[2]), "r"(m.pairs[3])
      : "memory");
}

/* Stores its transpose. Lane l gives the address of row l % 8 + 8 (l / 16), column 8 (l / 8 % 2).
 */
FM_DEVICE void fm_stmatrix_transposed(uint32_t lane_address, const fm_mma_fragment &m) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(lane_address),
      "r"(m.pairs[0]), "r"(m.pairs[1]), "r"(m.pairs[2]), "r"(m.pairs[3])
      : "memory");
}

/* Transposes a warp's 8 x 8 matrix, in which lane l holds a pair of row l / 4. */
FM_DEVICE uint32_t fm_movmatrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/* Rounds a 16 x 16 fragment of an accumulator, values[0 : 8], to bf16. */
FM_DEVICE fm_mma_fragment fm_pack_fragment(const float *values) {
  return {{fm_pack_bf16(values[0], values[1]), fm_pack_bf16(values[2], values[3]),
           fm_pack_bf16(values[4], values[5]), fm_pack_bf16(values[6], values[7])}};
}

#endif
