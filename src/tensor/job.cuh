/* A product as the GPU kernels take it. Both operands have the type of the products, stand alone,
 * and lie in aligned runs of FM_TERM_RUN along the depth, or if depthwise along the columns.
 * Without a window, the depth is one mode. The right operand's always steps as one. */
#ifndef FM_TENSOR_JOB_CUH
#define FM_TENSOR_JOB_CUH

#include "gpu/split_k.cuh"
#include "tensor/modes.cuh"
#include "tensor/product.h"

constexpr int FM_TERM_RUN = 8;
constexpr int FM_RESULT_RUN = 4; /* columns that a thread's epilogue takes together */

struct fm_product_job {
  fm_tensor_product p;
  fm_divided_modes modes;
  int32_t batch, rows, columns, depth;
  /* A bit for each of out and the epilogue's tensors: that it is given, and that it lies in aligned
   * runs of FM_RESULT_RUN. */
  uint32_t given, in_runs;
  bool is_plain;    /* out is the accumulators as p.type, in aligned runs of FM_TERM_RUN */
  fm_split_k split; /* only if the depth is long; its elements are [batch, rows, columns] */

  /* The grid for tiles of `height` x `width`. */
  dim3 ctas(int height, int width) const {
    return dim3((unsigned)(batch * fm_ceil_div(rows, height) * fm_ceil_div(columns, width)),
                split.parts);
  }

  __device__ __forceinline__ int64_t element_at(int64_t in_batch, int row, int column) const {
    return (in_batch * rows + row) * columns + column;
  }
};

using fm_product_launcher = fm_status(const fm_product_job &job, const fm_exec *exec);

/* The workspace of all those kernels, and a whole call around one: any copies of the operands, and
 * any rounds of split-K. */
size_t fm_product_job_workspace(const void *problem, const fm_exec *exec);
fm_status fm_run_product_job(const void *problem, const fm_exec *exec, fm_product_launcher *launch);

fm_product_launcher fm_run_depthwise;

#endif
