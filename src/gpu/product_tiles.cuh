/* A CTA's block of a matrix product on tensor cores, for the main loop in product.cuh. */
#ifndef FM_GPU_PRODUCT_TILES_CUH
#define FM_GPU_PRODUCT_TILES_CUH

#include "gpu/tile.cuh"
#include "gpu/vector.cuh"

/* DEPTH terms of each of SIZE rows or columns. Its lines run the way that the operand lies in
 * memory, and the tile loads transpose them if that is not ALONG_K. */
template <int SIZE_, int DEPTH_, bool ALONG_K> struct alignas(16) fm_tile_panel {
  static constexpr int SIZE = SIZE_, DEPTH = DEPTH_;
  static constexpr int PITCH = (ALONG_K ? DEPTH : SIZE) + FM_TILE_PADDING;
  static constexpr bool SCALED = false;

  uint16_t lines[ALONG_K ? SIZE : DEPTH][PITCH];

  __device__ __forceinline__ void put(int line, int place, const fm_packet<4, uint16_t> &run) {
    run.store<true>(&lines[line][place], 8);
  }

  __device__ __forceinline__ fm_mma_fragment as_left(int row, int k) const {
    return ALONG_K ? fm_tile_load_left(&lines[row][k], PITCH)
                   : fm_tile_load_left_transposed(&lines[k][row], PITCH);
  }

  __device__ __forceinline__ fm_mma_fragment as_right(int column, int k) const {
    return ALONG_K ? fm_tile_load_right(&lines[column][k], PITCH)
                   : fm_tile_load_right_transposed(&lines[k][column], PITCH);
  }
};

/* With a scale for each line, or for each half of one. */
template <int SIZE, int DEPTH> struct fm_scaled_panel : fm_tile_panel<SIZE, DEPTH, true> {
  static constexpr bool SCALED = true;

  float scales[2][SIZE];
};

/* The warps stand in WARPS_DOWN rows, and each has DOWN x ACROSS tiles of the block. */
template <fm_dtype TYPE, class Left, class Right, int WARPS_DOWN, int WARPS_ = 4>
struct fm_tile_block {
  static constexpr int WARPS = WARPS_, WARPS_ACROSS = WARPS / WARPS_DOWN;
  static constexpr int THREADS = WARPS * FM_WARP_SIZE;
  static constexpr int ROWS = Left::SIZE, COLUMNS = Right::SIZE, DEPTH = Left::DEPTH;
  static constexpr int HEIGHT = ROWS / WARPS_DOWN, WIDTH = COLUMNS / WARPS_ACROSS;
  static constexpr int DOWN = HEIGHT / FM_TILE, ACROSS = WIDTH / FM_TILE;

  struct stage {
    Left left;
    Right right;
  };

  /* The epilogue's staging buffer: a row of tiles for each warp, read back as runs of a row. */
  struct alignas(16) epilogue_smem {
    float strips[WARPS][FM_TILE][WIDTH + 8];
  };

  bool halves = false; /* whether the halves of a scaled line have scales of their own */
  fm_mma_accumulator acc[DOWN][ACROSS] = {};

  __device__ __forceinline__ void add(const stage &from) {
    if constexpr (!Left::SCALED) {
#pragma unroll
      for (int k = 0; k < DEPTH; k += FM_TILE)
        multiply<1>(from, k, acc, [](int) {});
    } else if (halves) {
      [[maybe_unused]] constexpr int TOGETHER = FM_SHORT_OF_REGISTERS ? 1 : 2;
#pragma unroll TOGETHER
      for (int half = 0; half < 2; half++)
        add_scaled<DEPTH / 2>(from, half);
    } else {
      add_scaled<DEPTH>(from, 0);
    }
  }

  /* Calls store(row, column, run) for every four neighbours in a row of the block. */
  template <class Store>
  __device__ __forceinline__ void drain(epilogue_smem &box, Store store) const {
    auto &strip = box.strips[fm_warp_index()];
#pragma unroll 1
    for (int i = 0; i < DOWN; i++) {
#pragma unroll
      for (int held = 0; held < DOWN; held++) /* registers have no run-time index */
        if (held == i)
          for_values([&](int j, int v) {
            strip[fm_tile_row(v)][j * FM_TILE + fm_tile_column(v)] = acc[held][j].value[v];
          });
      fm_warp_sync();
#pragma unroll 1
      for (int at = fm_lane() * 4; at < FM_TILE * WIDTH; at += FM_WARP_SIZE * 4)
        store(row_of(i) + at / WIDTH, column_of(0) + at % WIDTH,
              *(const float4 *)&strip[at / WIDTH][at % WIDTH]);
      fm_warp_sync();
    }
  }

private:
  /* Where the warp's tiles start. */
  FM_DEVICE int row_of(int i) { return fm_warp_index() / WARPS_ACROSS * HEIGHT + i * FM_TILE; }
  FM_DEVICE int column_of(int j) { return fm_warp_index() % WARPS_ACROSS * WIDTH + j * FM_TILE; }

  /* Calls visit(tile, value) for each of the lane's values in a row of tiles. */
  template <class Visit> FM_DEVICE void for_values(Visit visit) {
#pragma unroll
    for (int j = 0; j < ACROSS; j++)
#pragma unroll
      for (int v = 0; v < FM_TILE_VALUES; v++)
        visit(j, v);
  }

  /* Adds STEPS tiles' depth from k on to `into`, and calls done(i) after each row of tiles. */
  template <int STEPS, class Done>
  FM_DEVICE void multiply(const stage &from, int k, fm_mma_accumulator (&into)[DOWN][ACROSS],
                          Done done) {
    fm_mma_fragment right[STEPS][ACROSS];
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
      for (int j = 0; j < ACROSS; j++)
        right[step][j] = from.right.as_right(column_of(j), k + step * FM_TILE);
#pragma unroll
    for (int i = 0; i < DOWN; i++) {
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        const fm_mma_fragment left = from.left.as_left(row_of(i), k + step * FM_TILE);
#pragma unroll
        for (int j = 0; j < ACROSS; j++)
          fm_mma<TYPE>(into[i][j], left, right[step][j]);
      }
      done(i);
    }
  }

  /* Scales apply to fp32 sums of SPAN terms, so that no value leaves its type's range. */
  template <int SPAN> __device__ __forceinline__ void add_scaled(const stage &from, int span) {
    fm_mma_accumulator right_scales[ACROSS];
    for_values([&](int j, int v) {
      right_scales[j].value[v] = from.right.scales[span][column_of(j) + fm_tile_column(v)];
    });
    fm_mma_accumulator unscaled[DOWN][ACROSS] = {};
    multiply<SPAN / FM_TILE>(from, span * SPAN, unscaled, [&](int i) {
      for_values([&](int j, int v) {
        const float scale =
            from.left.scales[span][row_of(i) + fm_tile_row(v)] * right_scales[j].value[v];
        acc[i][j].value[v] = fmaf(unscaled[i][j].value[v], scale, acc[i][j].value[v]);
      });
    });
  }
};

#endif
