/* Staging rows of Q, K or V through registers into shared memory, so that the CTA can multiply
 * while the loads are in flight. */
#ifndef FM_ATTENTION_DENSE_FETCH_CUH
#define FM_ATTENTION_DENSE_FETCH_CUH

#include "attention/dense/dense.h"
#include "gpu/convert.cuh"
#include "gpu/tile.cuh"

/* Stands in for a row that is absent, which spares every load a test. */
FM_DEVICE const char *fm_zero_row() {
  alignas(16) static __device__ const char zeros[2 * FM_DENSE_MAX_DIM] = {};
  return zeros;
}

/* Elements are e4m3, which become f16, or else of 16 bits, which are kept. ALONE says that no other
 * CTA reads the rows. A row has `width` elements, and zeros fill it up to WIDTH. */
template <bool E4M3, int THREADS, int ROWS, int WIDTH, bool ALONE = false> struct fm_fetched_rows {
  static constexpr int PITCH = WIDTH + FM_TILE_PADDING;
  static constexpr int PACKET = E4M3 ? 16 : 8;             /* elements */
  static constexpr int LANES = WIDTH / PACKET % 8 ? 4 : 8; /* that share a row */
  static constexpr int ACROSS = WIDTH / PACKET / LANES;
  static constexpr int DOWN = ROWS * LANES / THREADS;
  static_assert(ACROSS * LANES * PACKET == WIDTH && DOWN * THREADS == ROWS * LANES);

  static constexpr bool HOLDS = !FM_SHORT_OF_REGISTERS && WIDTH <= 256;

  uint4 held[DOWN][ACROSS];

  /* Four lanes' widened e4m3 falls on every other bank, so the next four take the next row. */
  FM_DEVICE unsigned seat() {
    const unsigned thread = threadIdx.x;
    return E4M3 && LANES == 8 ? (thread & ~12u) | (thread & 4) << 1 | (thread & 8) >> 1 : thread;
  }
  FM_DEVICE int row(int down) { return (int)(seat() / LANES) + down * (THREADS / LANES); }
  FM_DEVICE int packet(int across) { return (int)(seat() % LANES) + across * LANES; }

  /* Unless it HOLDS them and all are `aligned` to 16 bytes at both ends, `deposit` has to read the
   * rows. L1 is of use if a load takes only half of a line. */
  __device__ __forceinline__ void fetch(const char *const *rows, bool aligned, int width) {
    if (HOLDS && aligned)
      hold(rows, width);
    else
      *this = {}; /* or the old values would hold their registers */
  }

  /* Fills to[ROWS][PITCH] with MMA operands. */
  __device__ __forceinline__ void deposit(uint16_t *to, const char *const *rows, bool aligned,
                                          int width) const {
    if (!aligned)
      return copy_elements(to, rows, width);
#pragma unroll
    for (int down = 0; down < DOWN; down++)
#pragma unroll
      for (int across = 0; across < ACROSS; across++)
        store((uint4 *)&to[row(down) * PITCH + packet(across) * PACKET],
              HOLDS ? held[down][across]
              : !exists(across, width)
                  ? uint4{}
                  : fm_read_only((const uint4 *)rows[row(down)] + packet(across)));
  }

private:
  __device__ __forceinline__ void hold(const char *const *rows, int width) {
#pragma unroll
    for (int down = 0; down < DOWN; down++) {
      const uint4 *from = (const uint4 *)rows[row(down)];
#pragma unroll
      for (int across = 0; across < ACROSS; across++)
        held[down][across] = !exists(across, width) ? uint4{}
                             : ALONE && LANES == 8  ? fm_read_once(from + packet(across))
                                                    : fm_read_only(from + packet(across));
    }
  }

  FM_DEVICE bool exists(int across, int width) {
    return width == WIDTH || packet(across) * PACKET < width;
  }

  FM_DEVICE void store(uint4 *to, uint4 codes) {
    if constexpr (E4M3) {
      fm_widen_e4m3<FM_F16>(codes.x, codes.y).store<true>((uint16_t *)to, 8);
      fm_widen_e4m3<FM_F16>(codes.z, codes.w).store<true>((uint16_t *)(to + 1), 8);
    } else {
      *to = codes;
    }
  }

  FM_DEVICE void copy_elements(uint16_t *to, const char *const *rows, int width) {
#pragma unroll 1
    for (int at = (int)threadIdx.x; at < ROWS * WIDTH; at += THREADS) {
      const char *from = rows[at / WIDTH];
      to[at / WIDTH * PITCH + at % WIDTH] = at % WIDTH >= width ? 0
                                            : E4M3
                                                ? (uint16_t)fm_widen_pair((uint8_t)from[at % WIDTH])
                                                : ((const uint16_t *)from)[at % WIDTH];
    }
  }
};

#endif
