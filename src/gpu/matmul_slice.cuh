/* The plain matrix product's loader for gpu/product.cuh. */
#ifndef FM_GPU_MATMUL_SLICE_CUH
#define FM_GPU_MATMUL_SLICE_CUH

#include "core/view.h"
#include "gpu/convert.cuh"

/* Rows and columns in a block of out. */
constexpr int FM_MATMUL_BLOCK = 128;

/* DEPTH terms of each of a block's rows, held by its threads as 16-byte packets. The slice is LINES
 * lines of WIDTH elements, and a line runs the way that the operand lies in memory. */
template <class Element, int THREADS, int DEPTH, bool ALONG_K> struct fm_slice {
  static constexpr int RUN = 16 / sizeof(Element);
  static constexpr int LINES = ALONG_K ? FM_MATMUL_BLOCK : DEPTH;
  static constexpr int WIDTH = ALONG_K ? DEPTH : FM_MATMUL_BLOCK;
  static constexpr int APART = THREADS * RUN / WIDTH; /* lines between a thread's packets */
  static constexpr int PACKETS = LINES / APART;
  using packet = fm_packet<4, Element>;

  /* Where packet i is in the slice. */
  FM_DEVICE int line(int i) { return (int)(threadIdx.x / (WIDTH / RUN)) + i * APART; }
  FM_DEVICE int place() { return (int)(threadIdx.x % (WIDTH / RUN)) * RUN; }

  const fm_view &view;
  int64_t offset; /* of this thread's first element of the next slice */
  int rows;       /* that the operand has from the block's first on */
  bool wide;      /* whether a packet with all its terms is one access, or none */
  packet packets[PACKETS];

  /* `row` and `k` are multiples of RUN. */
  __device__ __forceinline__ fm_slice(const fm_view &operand, int row, int all_rows, int k)
      : view(operand), offset((row + (ALONG_K ? line(0) : place())) * view.stride[0] +
                              (k + (ALONG_K ? place() : line(0))) * view.stride[1]),
        rows(all_rows - row), wide(view.stride[ALONG_K] == 1 && fm_rows_aligned(&view, 0, 16) &&
                                   view.stride[!ALONG_K] % RUN == 0 &&
                                   (ALONG_K || place() >= rows || place() + RUN <= rows)) {}

  /* Missing rows are zeros too. */
  __device__ __forceinline__ void fetch(int k, int end) {
    const int depth = end - k;
    const Element *next = (const Element *)view.data + offset;
    const int64_t apart = APART * view.stride[!ALONG_K];
    const int lines = ALONG_K ? rows : depth;
    const int count = (ALONG_K ? depth : rows) - place();
    if (wide && depth >= DEPTH) {
#pragma unroll
      for (int i = 0; i < PACKETS; i++) {
        packets[i] = {};
        if (ALONG_K ? line(i) < lines : count > 0)
          packets[i] = packet::template load<true>(next + i * apart, RUN);
      }
    } else {
#pragma unroll
      for (int i = 0; i < PACKETS; i++)
        packets[i] =
            fm_load_strided<4>(next + i * apart, view.stride[ALONG_K], line(i) < lines ? count : 0);
    }
    offset += DEPTH * view.stride[1];
  }

  template <class Panel> __device__ __forceinline__ void deposit(Panel &to) const {
#pragma unroll
    for (int i = 0; i < PACKETS; i++)
      to.put(line(i), place(), packets[i]);
  }
};

#endif
