/* A CTA's 128 x 128 block of an f32 product, by IEEE FMAs. Each of 8 x 16 threads has eight patches
 * of 4 x 4. Shared memory holds both slices as [k][row], so a patch's side is one load. */
#ifndef FM_GPU_MATMUL_FMA_CUH
#define FM_GPU_MATMUL_FMA_CUH

#include "gpu/matmul_slice.cuh"

template <int DEPTH, bool ALONG_K> struct alignas(16) fm_fma_panel {
  static constexpr int PITCH = FM_MATMUL_BLOCK + 4; /* spreads a transposing store over the banks */

  uint32_t terms[DEPTH][PITCH];

  __device__ __forceinline__ void put(int line, int place, const fm_packet<4, uint32_t> &run) {
    if constexpr (ALONG_K) {
#pragma unroll
      for (int k = 0; k < 4; k++)
        terms[place + k][line] = run.word[k];
    } else {
      run.store<true>(&terms[line][place], 4);
    }
  }

  __device__ __forceinline__ fm_lane_floats<4> run_at(int k, int first) const {
    return fm_lane_codes<FM_F32, 4>::load<true>(terms[k], first, 4).widen();
  }
};

template <bool LEFT_ALONG_K, bool RIGHT_ALONG_K> struct fm_fma_block {
  static constexpr int THREADS = 128;
  static constexpr int ROWS = FM_MATMUL_BLOCK, COLUMNS = FM_MATMUL_BLOCK, DEPTH = 8;
  static constexpr int DOWN = 4, ACROSS = 2; /* a thread's patches */
  using run = fm_lane_floats<4>;

  struct stage {
    fm_fma_panel<DEPTH, LEFT_ALONG_K> left;
    fm_fma_panel<DEPTH, RIGHT_ALONG_K> right;
  };
  struct epilogue_smem {};

  run acc[4 * DOWN][ACROSS] = {};

  /* Where this thread's patches start. */
  FM_DEVICE int row_of(int i) { return (int)(threadIdx.x / 16) * 4 + i * (FM_MATMUL_BLOCK / DOWN); }
  FM_DEVICE int column_of(int j) {
    return (int)(threadIdx.x % 16) * 4 + j * (FM_MATMUL_BLOCK / ACROSS);
  }

  __device__ __forceinline__ void add(const stage &from) {
#pragma unroll
    for (int k = 0; k < DEPTH; k++) {
      run left[DOWN], right[ACROSS];
#pragma unroll
      for (int i = 0; i < DOWN; i++)
        left[i] = from.left.run_at(k, row_of(i));
#pragma unroll
      for (int j = 0; j < ACROSS; j++)
        right[j] = from.right.run_at(k, column_of(j));
#pragma unroll
      for (int i = 0; i < 4 * DOWN; i++)
#pragma unroll
        for (int j = 0; j < 4 * ACROSS; j++) {
          float &sum = acc[i][j / 4].at[j % 4];
          sum = fmaf(left[i / 4].at[i % 4], right[j / 4].at[j % 4], sum);
        }
    }
  }

  template <class Store> __device__ __forceinline__ void drain(epilogue_smem &, Store store) const {
#pragma unroll
    for (int i = 0; i < 4 * DOWN; i++)
#pragma unroll
      for (int j = 0; j < ACROSS; j++) {
        const float *sum = acc[i][j].at;
        store(row_of(i / 4) + i % 4, column_of(j), float4{sum[0], sum[1], sum[2], sum[3]});
      }
  }
};

#endif
