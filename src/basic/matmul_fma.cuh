/* A block of an f32 product by IEEE multiply-adds. Each of 16 x 16 threads has a 4 x 4 patch in
 * every quarter. Shared memory holds both slices as [k][row], so a patch's operands are one load.
 */
#ifndef FM_BASIC_MATMUL_FMA_CUH
#define FM_BASIC_MATMUL_FMA_CUH

#include "basic/matmul_slice.cuh"

template <bool LEFT_ALONG_K, bool RIGHT_ALONG_K> struct fm_fma_block {
  static constexpr int THREADS = 256;
  static constexpr int DEPTH = 8;
  static constexpr int HALF = FM_MATMUL_BLOCK / 2;
  static constexpr int PITCH = FM_MATMUL_BLOCK + 4; /* spreads a transposing store over the banks */
  using left_slice = fm_slice<uint32_t, THREADS, DEPTH, LEFT_ALONG_K>;
  using right_slice = fm_slice<uint32_t, THREADS, DEPTH, RIGHT_ALONG_K>;
  using run = fm_lane_floats<4>;

  struct alignas(16) stage {
    uint32_t left[DEPTH * PITCH], right[DEPTH * PITCH];
  };
  struct outbox {};

  run sums[8][2] = {};

  FM_DEVICE int first_row() { return (int)(threadIdx.x / 16) * 4; }
  FM_DEVICE int first_column() { return (int)(threadIdx.x % 16) * 4; }

  template <bool ALONG_K>
  FM_DEVICE void fill_operand(uint32_t *to,
                              const fm_slice<uint32_t, THREADS, DEPTH, ALONG_K> &from) {
    static_assert(FM_MATMUL_BLOCK * DEPTH == THREADS * 4, "a thread has one packet");
    if constexpr (ALONG_K) {
#pragma unroll
      for (int k = 0; k < 4; k++)
        to[(from.place() + k) * PITCH + from.line(0)] = from.packets[0].word[k];
    } else {
      from.store(to, PITCH);
    }
  }

  FM_DEVICE void fill(stage &to, const left_slice &left, const right_slice &right) {
    fill_operand(to.left, left);
    fill_operand(to.right, right);
  }

  FM_DEVICE run run_at(const uint32_t *from, int k, int first) {
    return fm_lane_codes<FM_F32, 4>::load<true>(from, k * PITCH + first, 4).widen();
  }

  __device__ __forceinline__ void add(const stage &from) {
#pragma unroll
    for (int k = 0; k < DEPTH; k++) {
      const run left[] = {run_at(from.left, k, first_row()),
                          run_at(from.left, k, first_row() + HALF)};
      const run right[] = {run_at(from.right, k, first_column()),
                           run_at(from.right, k, first_column() + HALF)};
#pragma unroll
      for (int i = 0; i < 8; i++)
#pragma unroll
        for (int j = 0; j < 8; j++) {
          float &sum = sums[i][j / 4].at[j % 4];
          sum = fmaf(left[i / 4].at[i % 4], right[j / 4].at[j % 4], sum);
        }
    }
  }

  /* `out` starts at the block's corner, and has that many rows and columns from there on. */
  __device__ __forceinline__ void write(outbox &, const fm_view &out, int rows, int columns) const {
#pragma unroll
    for (int i = 0; i < 8; i++)
#pragma unroll
      for (int j = 0; j < 2; j++) {
        const int row = first_row() + i / 4 * HALF + i % 4;
        const int column = first_column() + j * HALF;
        fm_run_store<FM_F32>(out.data, row * out.stride[0] + column * out.stride[1], out.stride[1],
                             row < rows ? columns - column : 0, sums[i][j]);
      }
  }
};

#endif
