/* Bringing rows of q, k or v to shared memory by way of registers, so that the block can
 * multiply while they are in flight. */
#ifndef FM_DENSE_FETCH_CUH
#define FM_DENSE_FETCH_CUH

#include "gpu/pairs.cuh"
#include "gpu/tile.cuh"

/* Elements are e4m3, which become f16, or else of 16 bits, which are kept. */
template <bool E4M3, int THREADS, int ROWS, int WIDTH> struct fm_fetched_rows {
  static constexpr int PITCH = WIDTH + FM_TILE_PADDING;
  static constexpr int PACKET = E4M3 ? 16 : 8;             /* elements */
  static constexpr int LANES = WIDTH / PACKET % 8 ? 4 : 8; /* that share a row */
  static constexpr int ACROSS = WIDTH / PACKET / LANES;
  static constexpr int DOWN = ROWS * LANES / THREADS;
  static_assert(ACROSS * LANES * PACKET == WIDTH && DOWN * THREADS == ROWS * LANES);

  uint4 held[DOWN][ACROSS];

  FM_DEVICE int row(int down) { return (int)threadIdx.x / LANES + down * (THREADS / LANES); }
  FM_DEVICE int packet(int across) { return (int)threadIdx.x % LANES + across * LANES; }

  /* A NULL row is all zeros. Unless all are 16-byte `aligned`, `deposit` has to read them. */
  __device__ __forceinline__ void fetch(const char *const *rows, bool aligned) {
#pragma unroll
    for (int down = 0; down < DOWN; down++) {
      const uint4 *from = (const uint4 *)rows[row(down)];
#pragma unroll
      for (int across = 0; across < ACROSS; across++) {
        held[down][across] = {};
        if (aligned && from)
          held[down][across] = __ldg(from + packet(across));
      }
    }
  }

  /* Fills to[ROWS][PITCH] with tile operands. */
  __device__ __forceinline__ void deposit(uint16_t *to, const char *const *rows,
                                          bool aligned) const {
    if (!aligned)
      return copy_elements(to, rows);
#pragma unroll
    for (int down = 0; down < DOWN; down++)
#pragma unroll
      for (int across = 0; across < ACROSS; across++)
        store((uint4 *)&to[row(down) * PITCH + packet(across) * PACKET], held[down][across]);
  }

private:
  FM_DEVICE uint4 widen(uint32_t first, uint32_t second) {
    return {fm_widen_pair(first), fm_widen_pair(first >> 16), fm_widen_pair(second),
            fm_widen_pair(second >> 16)};
  }

  FM_DEVICE void store(uint4 *to, uint4 codes) {
    if constexpr (E4M3) {
      /* Half of a row's lanes store their second half first, which keeps them on other banks. */
      const bool swaps = threadIdx.x % LANES >= 4;
      to[swaps] = widen(swaps ? codes.z : codes.x, swaps ? codes.w : codes.y);
      to[!swaps] = widen(swaps ? codes.x : codes.z, swaps ? codes.y : codes.w);
    } else {
      *to = codes;
    }
  }

  FM_DEVICE void copy_elements(uint16_t *to, const char *const *rows) {
#pragma unroll 1
    for (int at = (int)threadIdx.x; at < ROWS * WIDTH; at += THREADS) {
      const char *from = rows[at / WIDTH];
      uint16_t code = 0;
      if (from)
        code = E4M3 ? (uint16_t)fm_widen_pair((uint8_t)from[at % WIDTH])
                    : ((const uint16_t *)from)[at % WIDTH];
      to[at / WIDTH * PITCH + at % WIDTH] = code;
    }
  }
};

#endif
