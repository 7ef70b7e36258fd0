/* A block of an f32 product by IEEE multiply-adds. Each of 8 x 16 threads has eight patches of
 * 4 x 4. Shared memory holds both slices as [k][row], so a patch's side is one load. */
#ifndef FM_BASIC_MATMUL_FMA_CUH
#define FM_BASIC_MATMUL_FMA_CUH

#include "basic/matmul_slice.cuh"

template <bool LEFT_ALONG_K, bool RIGHT_ALONG_K> struct fm_fma_block {
  static constexpr int THREADS = 128;
  static constexpr int DEPTH = 8;
  static constexpr int DOWN = 4, ACROSS = 2;        /* a thread's patches */
  static constexpr int PITCH = FM_MATMUL_BLOCK + 4; /* spreads a transposing store over the banks */
  using left_slice = fm_slice<uint32_t, THREADS, DEPTH, LEFT_ALONG_K>;
  using right_slice = fm_slice<uint32_t, THREADS, DEPTH, RIGHT_ALONG_K>;
  using run = fm_lane_floats<4>;

  struct alignas(16) stage {
    uint32_t left[DEPTH * PITCH], right[DEPTH * PITCH];
  };
  struct outbox {};

  run sums[4 * DOWN][ACROSS] = {};

  /* Where this thread's patches start. */
  FM_DEVICE int row_of(int i) { return (int)(threadIdx.x / 16) * 4 + i * (FM_MATMUL_BLOCK / DOWN); }
  FM_DEVICE int column_of(int j) {
    return (int)(threadIdx.x % 16) * 4 + j * (FM_MATMUL_BLOCK / ACROSS);
  }

  template <bool ALONG_K>
  FM_DEVICE void fill_operand(uint32_t *to,
                              const fm_slice<uint32_t, THREADS, DEPTH, ALONG_K> &from) {
    if constexpr (ALONG_K) {
#pragma unroll
      for (int i = 0; i < from.PACKETS; i++)
#pragma unroll
        for (int k = 0; k < 4; k++)
          to[(from.place() + k) * PITCH + from.line(i)] = from.packets[i].word[k];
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
      run left[DOWN], right[ACROSS];
#pragma unroll
      for (int i = 0; i < DOWN; i++)
        left[i] = run_at(from.left, k, row_of(i));
#pragma unroll
      for (int j = 0; j < ACROSS; j++)
        right[j] = run_at(from.right, k, column_of(j));
#pragma unroll
      for (int i = 0; i < 4 * DOWN; i++)
#pragma unroll
        for (int j = 0; j < 4 * ACROSS; j++) {
          float &sum = sums[i][j / 4].at[j % 4];
          sum = fmaf(left[i / 4].at[i % 4], right[j / 4].at[j % 4], sum);
        }
    }
  }

  /* `out` starts at the block's corner, and has that many rows and columns from there on. */
  __device__ __forceinline__ void write(outbox &, const fm_view &out, int rows, int columns) const {
#pragma unroll
    for (int i = 0; i < 4 * DOWN; i++)
#pragma unroll
      for (int j = 0; j < ACROSS; j++) {
        const int row = row_of(i / 4) + i % 4;
        const int column = column_of(j);
        fm_run_store<FM_F32>(out.data, row * out.stride[0] + column * out.stride[1], out.stride[1],
                             row < rows ? columns - column : 0, sums[i][j]);
      }
  }
};

#endif
