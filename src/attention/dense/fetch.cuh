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

/* Elements are FP8, which become f16, or else of 16 bits, which are kept. ALONE says that no other
 * CTA reads the rows. A row has `width` elements, and zeros fill it up to WIDTH. */
template <bool FP8, int THREADS, int ROWS, int WIDTH, bool ALONE = false> struct fm_fetched_rows {
  static constexpr int PITCH = WIDTH + FM_TILE_PADDING;
  static constexpr int PACKET = FP8 ? 16 : 8;              /* elements */
  static constexpr int LANES = WIDTH / PACKET % 8 ? 4 : 8; /* that share a row */
  static constexpr int ACROSS = WIDTH / PACKET / LANES;
  static constexpr int DOWN = ROWS * LANES / THREADS;
  static_assert(ACROSS * LANES * PACKET == WIDTH && DOWN * THREADS == ROWS * LANES);

  static constexpr bool HOLDS = !FM_SHORT_OF_REGISTERS && WIDTH <= 256;

  uint4 held[DOWN][ACROSS];

  /* Four lanes' widened FP8 falls on every other bank, so the next four take the next row. */
  FM_DEVICE unsigned seat() {
    const unsigned thread = threadIdx.x;
    return FP8 && LANES == 8 ? (thread & ~12u) | (thread & 4) << 1 | (thread & 8) >> 1 : thread;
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

  /* Fills to[ROWS][PITCH] with MMA operands. `dtype` tells the kinds of FP8 apart. */
  __device__ __forceinline__ void deposit(uint16_t *to, const char *const *rows, bool aligned,
                                          int width, fm_dtype dtype) const {
    if (!aligned)
      copy_elements(to, rows, width, dtype);
    else if (FP8 && __builtin_expect(dtype == FM_E5M2, 0))
      store_packets<true>(to, rows, width);
    else
      store_packets<false>(to, rows, width);
  }

private:
  template <bool E5M2>
  __device__ __forceinline__ void store_packets(uint16_t *to, const char *const *rows,
                                                int width) const {
#pragma unroll
    for (int down = 0; down < DOWN; down++)
#pragma unroll
      for (int across = 0; across < ACROSS; across++)
        store<E5M2>((uint4 *)&to[row(down) * PITCH + packet(across) * PACKET],
                    HOLDS ? held[down][across]
                    : !exists(across, width)
                        ? uint4{}
                        : fm_read_only((const uint4 *)rows[row(down)] + packet(across)));
  }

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

  template <bool E5M2> FM_DEVICE void store(uint4 *to, uint4 codes) {
    if constexpr (FP8) {
      const auto widen = [](uint32_t low, uint32_t high) {
        return E5M2 ? fm_widen_e5m2<FM_F16>(low, high) : fm_widen_e4m3<FM_F16>(low, high);
      };
      widen(codes.x, codes.y).template store<true>((uint16_t *)to, 8);
      widen(codes.z, codes.w).template store<true>((uint16_t *)(to + 1), 8);
    } else {
      *to = codes;
    }
  }

  FM_DEVICE void copy_elements(uint16_t *to, const char *const *rows, int width, fm_dtype dtype) {
    const auto widen = [&](uint8_t code) {
      return (uint16_t)(dtype == FM_E5M2 ? code << 8 : fm_widen_pair(code));
    };
#pragma unroll 1
    for (int at = (int)threadIdx.x; at < ROWS * WIDTH; at += THREADS) {
      const char *from = rows[at / WIDTH];
      to[at / WIDTH * PITCH + at % WIDTH] = at % WIDTH >= width ? 0
                                            : FP8 ? widen((uint8_t)from[at % WIDTH])
                                                  : ((const uint16_t *)from)[at % WIDTH];
    }
  }
};

#endif
