/* Where a block of a product is, and where a thread's lines of an operand are. */
#ifndef FM_TENSOR_LINES_CUH
#define FM_TENSOR_LINES_CUH

#include "gpu/product.cuh"
#include "tensor/job.cuh"

template <int HEIGHT, int WIDTH> struct fm_product_block {
  static constexpr int ROWS = HEIGHT, COLUMNS = WIDTH;
  int batch, row, column;

  __device__ __forceinline__ explicit fm_product_block(const fm_product_job &job) {
    const unsigned down = (job.rows + ROWS - 1) / ROWS;
    const unsigned across = (job.columns + COLUMNS - 1) / COLUMNS;
    /* A convolution's groups share the lines of x and of out, so they run side by side. */
    const unsigned inner = job.p.window.exists ? job.batch : down * across;
    const unsigned fast = blockIdx.x % inner;
    const unsigned slow = blockIdx.x / inner;
    const fm_block_corner<fm_product_block> corner(job.p.window.exists ? slow : fast, down, across);
    batch = (int)(job.p.window.exists ? fast : slow);
    row = corner.row;
    column = corner.column;
  }
};

/* COUNT rows of the left operand or columns of the right one. Those past the last repeat it. */
template <class Element, int OPERAND, int COUNT> struct fm_lines {
  const Element *start[COUNT];
  int32_t corner[COUNT][3]; /* of the window */

  FM_DEVICE bool has_window(const fm_product_job &job) {
    return OPERAND == FM_LEFT && job.p.window.exists;
  }

  __device__ __forceinline__ fm_lines(const fm_product_job &job, int batch, int first, int apart) {
    const fm_strided &x = job.p.tensors[OPERAND];
    const fm_window &window = job.p.window;
    const Element *base = (const Element *)x.data + job.modes.offset(FM_BATCH, x, batch);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      int64_t line = min(first + i * apart, (OPERAND == FM_LEFT ? job.rows : job.columns) - 1);
      int64_t offset = 0;
      if (has_window(job)) {
#pragma unroll
        for (int d = 2; d >= 0; d--) {
          corner[i][d] =
              (int32_t)job.modes.size[FM_POSITION_MODE + d].split(line) * window.stride[d] -
              window.padding[d];
          offset += corner[i][d] * window.pitch[d];
        }
        offset += line * x.stride[FM_IMAGE_MODE];
      } else {
        offset = job.modes.offset(OPERAND == FM_LEFT ? FM_ROWS : FM_COLUMNS, x, line);
      }
      start[i] = base + offset;
    }
  }

  /* Calls use(i, address, is_inside) for each line's element `channel` under a filter tap. */
  template <class Use>
  __device__ __forceinline__ void at_tap(const fm_product_job &job, int64_t tap, int64_t channel,
                                         Use use) const {
    const fm_window &window = job.p.window;
    int32_t shift[3];
#pragma unroll
    for (int d = 2; d >= 0; d--) {
      shift[d] =
          (int32_t)(d ? job.modes.size[FM_TAP_MODE + d].split(tap) : tap) * window.dilation[d];
      channel += shift[d] * window.pitch[d];
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      bool inside = true;
#pragma unroll
      for (int d = 0; d < 3; d++)
        inside &= (uint32_t)(corner[i][d] + shift[d]) < (uint32_t)window.size[d];
      use(i, start[i] + channel, inside);
    }
  }

  /* The same for term k, which is outside if it is past the depth. */
  template <class Use>
  __device__ __forceinline__ void at_term(const fm_product_job &job, int k, Use use) const {
    if (has_window(job)) {
      int64_t tap = k;
      const int64_t channel = job.modes.size[FM_CHANNEL_MODE].split(tap);
      at_tap(job, tap, channel, [&](int i, const Element *from, bool inside) {
        use(i, from, inside && k < job.depth);
      });
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; i++)
        use(i, start[i] + k, k < job.depth);
    }
  }
};

#endif
