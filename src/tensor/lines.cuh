/* Where a CTA's tile of a product is, and where its operands' elements are. */
#ifndef FM_TENSOR_LINES_CUH
#define FM_TENSOR_LINES_CUH

#include "gpu/memory.cuh"
#include "gpu/product.cuh"
#include "tensor/job.cuh"

template <int HEIGHT, int WIDTH> struct fm_product_tile {
  static constexpr int ROWS = HEIGHT, COLUMNS = WIDTH;
  int batch, row, column;

  __device__ __forceinline__ explicit fm_product_tile(const fm_product_job &job) {
    const unsigned down = (job.rows + ROWS - 1) / ROWS;
    const unsigned across = (job.columns + COLUMNS - 1) / COLUMNS;
    /* A convolution's groups share the lines of x and of out, so they run side by side. */
    const unsigned inner = job.p.window.exists ? job.batch : down * across;
    const unsigned fast = blockIdx.x % inner;
    const unsigned slow = blockIdx.x / inner;
    const fm_tile_origin<fm_product_tile> corner(job.p.window.exists ? slow : fast, down, across);
    batch = (int)(job.p.window.exists ? fast : slow);
    row = corner.row;
    column = corner.column;
  }
};

/* An element is at the sum of two of these: its line's, which is a row of the left operand or a
 * column of the right one, and its term's. Without a window, x counts as one position. */
struct fm_coord {
  int64_t address; /* in bytes */
  uint32_t position[3];

  __device__ __forceinline__ bool is_inside(const fm_product_job &job, const fm_coord &term) const {
    bool inside = true;
#pragma unroll
    for (int d = 0; d < 3; d++)
      inside &= position[d] + term.position[d] < (uint32_t)job.p.window.size[d];
    return inside;
  }

  template <class T> __device__ __forceinline__ const T *plus(int64_t bytes) const {
    return (const T *)fm_global_pointer(address + bytes);
  }
};

/* Lines past the last repeat it. */
template <class Element>
FM_DEVICE fm_coord fm_line_coord(const fm_product_job &job, bool is_left, int batch, int line) {
  const fm_strided &x = job.p.tensors[is_left ? FM_LEFT : FM_RIGHT];
  const fm_window &window = job.p.window;
  line = min(line, (is_left ? job.rows : job.columns) - 1);
  int64_t offset = job.modes.offset(FM_BATCH, x, batch);
  fm_coord coord = {};
  if (is_left && window.exists) {
#pragma unroll
    for (int d = 2; d >= 0; d--) {
      const int32_t corner =
          job.modes.size[FM_POSITION_MODE + d].split(line) * window.stride[d] - window.padding[d];
      coord.position[d] = corner;
      offset += corner * window.pitch[d];
    }
    offset += line * x.stride[FM_IMAGE_MODE];
  } else {
    offset += job.modes.offset(is_left ? FM_ROWS : FM_COLUMNS, x, line);
  }
  coord.address = (int64_t)x.data + offset * (int64_t)sizeof(Element);
  return coord;
}

/* Of the left operand. A term past the depth is outside. */
template <class Element> FM_DEVICE fm_coord fm_term_coord(const fm_product_job &job, int k) {
  const fm_window &window = job.p.window;
  fm_coord coord = {k, {k < job.depth ? 0 : 1u << 31}};
  if (window.exists && k < job.depth) {
    coord.address = job.modes.size[FM_CHANNEL_MODE].split(k);
#pragma unroll
    for (int d = 2; d >= 0; d--) {
      const int32_t shift = (d ? job.modes.size[FM_TAP_MODE + d].split(k) : k) * window.dilation[d];
      coord.position[d] = shift;
      coord.address += shift * window.pitch[d];
    }
  }
  coord.address *= (int64_t)sizeof(Element);
  return coord;
}

#endif
