/* The GEMM that the portable training kernels are made of. A square is a CTA's tile, 64 x 64 with a
 * K step of 64. Its operands are gathered rows, prefetched into registers one step ahead, and each
 * warp holds FM_TILE rows of the accumulator. */
#ifndef FM_TRAIN_SQUARE_CUH
#define FM_TRAIN_SQUARE_CUH

#include "gpu/launch.cuh"
#include "gpu/tile.cuh"
#include "gpu/vector.cuh"
#include "train/keys.h"

constexpr int FM_SQUARE = 64;
constexpr int FM_SQUARE_TILES = FM_SQUARE / FM_TILE;
constexpr int FM_SQUARE_THREADS = FM_SQUARE_TILES * FM_WARP_SIZE;

struct fm_square_shared {
  static constexpr int PITCH = FM_SQUARE + FM_TILE_PADDING;
  union {
    alignas(16) uint16_t operands[2][FM_SQUARE * PITCH];
    float staging[FM_SQUARE * PITCH];
  };
  int32_t keys[FM_SQUARE];
};

/* A thread's share of an operand, on its way from global memory. */
struct fm_square_operand {
  static constexpr int PER_ROW = FM_SQUARE / 8;
  static constexpr int ROW_STEP = FM_SQUARE_THREADS / PER_ROW;
  using packet = fm_packet<4, uint16_t>;
  packet packets[FM_SQUARE / ROW_STEP];

  /* Elements `first` and on of each row_at(i), which has `width`. What lies past that, and a NULL
   * row, is zeros. */
  template <class RowAt>
  __device__ __forceinline__ fm_square_operand(RowAt row_at, int first, int width) {
    const int column = first + (int)threadIdx.x % PER_ROW * 8;
#pragma unroll
    for (int i = 0; i < FM_SQUARE / ROW_STEP; i++) {
      const uint16_t *row = (const uint16_t *)row_at((int)threadIdx.x / PER_ROW + i * ROW_STEP);
      packets[i] = packet::load(row + column, row ? width - column : 0);
    }
  }

  __device__ __forceinline__ void store_shared(uint16_t *to) const {
    to += threadIdx.x / PER_ROW * fm_square_shared::PITCH + threadIdx.x % PER_ROW * 8;
#pragma unroll
    for (int i = 0; i < FM_SQUARE / ROW_STEP; i++)
      *(packet *)&to[i * ROW_STEP * fm_square_shared::PITCH] = packets[i];
  }
};

/* A K-major operand has a row for each m or n, and an MN-major one a row for each k. */
enum fm_operand_major { FM_K_MAJOR, FM_MN_MAJOR };

struct fm_square {
  fm_mma_accumulator tiles[FM_SQUARE_TILES] = {};

  FM_DEVICE int row(int i) { return fm_warp_index() * FM_TILE + fm_tile_row(i); }
  FM_DEVICE int column(int tile, int i) { return tile * FM_TILE + fm_tile_column(i); }

  /* Adds left_at(k) * right_at(k), two fm_square_operand, in K steps from `first` to `end`. */
  template <fm_operand_major LEFT, fm_operand_major RIGHT, class Left, class Right>
  __device__ __forceinline__ void add(fm_square_shared &shared, int first, int end, Left left_at,
                                      Right right_at) {
    if (first >= end)
      return;
    fm_square_operand left = left_at(first);
    fm_square_operand right = right_at(first);
#pragma unroll 1
    for (int next = first + FM_SQUARE; next < end + FM_SQUARE; next += FM_SQUARE) {
      __syncthreads();
      left.store_shared(shared.operands[0]);
      right.store_shared(shared.operands[1]);
      __syncthreads();
      if (next < end) {
        left = left_at(next);
        right = right_at(next);
      }
      multiply<LEFT, RIGHT>(shared.operands[0], shared.operands[1]);
    }
  }

  /* Adds the dot products of rows left(i) and right(j), over `dim` elements. */
  template <class LeftRow, class RightRow>
  __device__ __forceinline__ void add_dots(fm_square_shared &shared, int dim, LeftRow left,
                                           RightRow right) {
    add<FM_K_MAJOR, FM_K_MAJOR>(
        shared, 0, dim, [&](int d) { return fm_square_operand(left, d, dim); },
        [&](int d) { return fm_square_operand(right, d, dim); });
  }

  /* Calls function(tile, i, value) for each of this lane's values. */
  template <class Function> __device__ __forceinline__ void for_each(Function function) {
#pragma unroll
    for (int tile = 0; tile < FM_SQUARE_TILES; tile++)
#pragma unroll
      for (int i = 0; i < FM_TILE_VALUES; i++)
        function(tile, i, tiles[tile].value[i]);
  }

  /* Calls store(row, column, values) for each four values of a row. They pass through shared
   * memory, so that the stores coalesce. */
  template <class Store>
  __device__ __forceinline__ void epilogue(fm_square_shared &shared, Store store) {
    __syncthreads();
    for_each([&](int tile, int i, float value) {
      shared.staging[row(i) * shared.PITCH + column(tile, i)] = value;
    });
    __syncthreads();
#pragma unroll 4
    for (int at = (int)threadIdx.x * 4; at < FM_SQUARE * FM_SQUARE; at += FM_SQUARE_THREADS * 4)
      store(at / FM_SQUARE, at % FM_SQUARE,
            *(const float4 *)&shared.staging[at / FM_SQUARE * shared.PITCH + at % FM_SQUARE]);
  }

private:
  template <fm_operand_major LEFT, fm_operand_major RIGHT>
  __device__ __forceinline__ void multiply(const uint16_t *left, const uint16_t *right) {
    constexpr int PITCH = fm_square_shared::PITCH;
    const int top = fm_warp_index() * FM_TILE;
#pragma unroll
    for (int k = 0; k < FM_SQUARE; k += FM_TILE) {
      const fm_mma_fragment a = LEFT == FM_K_MAJOR
                                    ? fm_tile_load_left(&left[top * PITCH + k], PITCH)
                                    : fm_tile_load_left_transposed(&left[k * PITCH + top], PITCH);
#pragma unroll
      for (int j = 0; j < FM_SQUARE; j += FM_TILE)
        fm_mma<FM_BF16>(tiles[j / FM_TILE], a,
                        RIGHT == FM_K_MAJOR
                            ? fm_tile_load_right(&right[j * PITCH + k], PITCH)
                            : fm_tile_load_right_transposed(&right[k * PITCH + j], PITCH));
    }
  }
};

/* Puts the keys of a square of columns in shared.keys, and says whether there are any. */
FM_DEVICE bool fm_share_keys(fm_square_shared &shared, const fm_key_lists &lists, int64_t t,
                             int first_column) {
  const int32_t key = threadIdx.x < FM_SQUARE
                          ? fm_key_in(&lists, fm_keys_of(&lists, t), first_column + threadIdx.x)
                          : -1;
  __syncthreads();
  if (threadIdx.x < FM_SQUARE)
    shared.keys[threadIdx.x] = key;
  return __syncthreads_or(key >= 0);
}

/* Row [i, j] of bf16, if it is wanted. */
FM_DEVICE const uint16_t *fm_row_if(bool wanted, const fm_view &x, int64_t i, int64_t j) {
  return wanted ? (const uint16_t *)x.data + i * x.stride[0] + j * x.stride[1] : nullptr;
}

#endif
