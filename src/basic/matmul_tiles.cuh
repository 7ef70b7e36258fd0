/* A block of a bf16 or f16 product on tensor cores. Each of four waves has a quarter, as 4 x 4
 * tiles. Slices keep their orientation in shared memory, and the tile loads transpose them. */
#ifndef FM_BASIC_MATMUL_TILES_CUH
#define FM_BASIC_MATMUL_TILES_CUH

#include "basic/matmul_slice.cuh"
#include "gpu/tile.cuh"

template <fm_dtype TYPE, bool LEFT_ALONG_K, bool RIGHT_ALONG_K> struct fm_tile_block {
  static constexpr int THREADS = 4 * FM_WAVE;
  static constexpr int DEPTH = 32;
  static constexpr int SIDE = FM_MATMUL_BLOCK / 2; /* of a wave's quarter */
  static constexpr int TILES = SIDE / FM_TILE;
  using left_slice = fm_slice<uint16_t, THREADS, DEPTH, LEFT_ALONG_K>;
  using right_slice = fm_slice<uint16_t, THREADS, DEPTH, RIGHT_ALONG_K>;
  static constexpr int LEFT_PITCH = left_slice::WIDTH + FM_TILE_PADDING;
  static constexpr int RIGHT_PITCH = right_slice::WIDTH + FM_TILE_PADDING;

  struct alignas(16) stage {
    uint16_t left[left_slice::LINES * LEFT_PITCH];
    uint16_t right[right_slice::LINES * RIGHT_PITCH];
  };

  /* A row of tiles for each wave, which turns them into runs of a row of out. */
  struct alignas(16) outbox {
    float strips[4][FM_TILE][SIDE + 8];
  };

  fm_tile_sum sums[TILES][TILES] = {};

  FM_DEVICE int wave_row() { return fm_wave_index() / 2 * SIDE; }
  FM_DEVICE int wave_column() { return fm_wave_index() % 2 * SIDE; }

  FM_DEVICE void fill(stage &to, const left_slice &left, const right_slice &right) {
    left.store(to.left, LEFT_PITCH);
    right.store(to.right, RIGHT_PITCH);
  }

  FM_DEVICE fm_tile_operand left_tile(const stage &from, int row, int k) {
    return LEFT_ALONG_K
               ? fm_tile_load_left(&from.left[row * LEFT_PITCH + k], LEFT_PITCH)
               : fm_tile_load_left_transposed(&from.left[k * LEFT_PITCH + row], LEFT_PITCH);
  }

  FM_DEVICE fm_tile_operand right_tile(const stage &from, int column, int k) {
    return RIGHT_ALONG_K
               ? fm_tile_load_right(&from.right[column * RIGHT_PITCH + k], RIGHT_PITCH)
               : fm_tile_load_right_transposed(&from.right[k * RIGHT_PITCH + column], RIGHT_PITCH);
  }

  __device__ __forceinline__ void add(const stage &from) {
#pragma unroll
    for (int k = 0; k < DEPTH; k += FM_TILE) {
      fm_tile_operand right[TILES];
#pragma unroll
      for (int j = 0; j < TILES; j++)
        right[j] = right_tile(from, wave_column() + j * FM_TILE, k);
#pragma unroll
      for (int i = 0; i < TILES; i++) {
        const fm_tile_operand left = left_tile(from, wave_row() + i * FM_TILE, k);
#pragma unroll
        for (int j = 0; j < TILES; j++)
          fm_tile_multiply<TYPE>(sums[i][j], left, right[j]);
      }
    }
  }

  /* `out` starts at the block's corner, and has that many rows and columns from there on. */
  __device__ __forceinline__ void write(outbox &box, const fm_view &out, int rows,
                                        int columns) const {
    auto &strip = box.strips[fm_wave_index()];
#pragma unroll
    for (int i = 0; i < TILES; i++) {
#pragma unroll
      for (int j = 0; j < TILES; j++)
#pragma unroll
        for (int v = 0; v < FM_TILE_VALUES; v++)
          strip[fm_tile_row(v)][j * FM_TILE + fm_tile_column(v)] = sums[i][j].value[v];
      fm_wave_sync();
#pragma unroll 1
      for (int at = fm_lane() * 4; at < FM_TILE * SIDE; at += FM_WAVE * 4) {
        const int row = wave_row() + i * FM_TILE + at / SIDE;
        const int column = wave_column() + at % SIDE;
        const auto run = fm_lane_codes<FM_F32, 4>::load<true>(strip[at / SIDE], at % SIDE, 4);
        const int64_t offset = row * out.stride[0] + column * out.stride[1];
        const int count = row < rows ? columns - column : 0;
        if (out.dtype == FM_F32)
          fm_run_store<FM_F32>(out.data, offset, out.stride[1], count, run.widen());
        else
          fm_run_store<TYPE>(out.data, offset, out.stride[1], count, run.widen());
      }
      fm_wave_sync();
    }
  }
};

#endif
