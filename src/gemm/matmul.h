/* What the kernels of the plain matrix product share. */
#ifndef FM_GEMM_MATMUL_H
#define FM_GEMM_MATMUL_H

#include "core/dispatch.h"

FM_BEGIN_C

/* out[i, j] = sum_k left[i, k] * right[j, k]. They are a and the transpose of b, or the other way
 * round with out transposed, so that out's elements lie closest together along its rows. */
typedef struct fm_matmul_problem {
  fm_view left, right, out;
  int32_t rows, columns, depth;
  bool batch_invariant;
} fm_matmul_problem;

/* cuBLASLt is no back end of ours, so a context that forces one leaves it out. */
static inline bool fm_forces_backend(const fm_context *context) {
  return context && context->struct_size >= FM_SIZE_THROUGH(fm_context, backend) &&
         context->backend != FM_BACKEND_AUTO;
}

/* For what fm_plain_matmul_cublaslt can implement. The scratch memory is the workspace. */
fm_status fm_try_cublaslt(const fm_matmul_problem *p, size_t scratch_bytes, const fm_exec *exec,
                          bool *has_kernel);

extern const fm_kernel fm_plain_matmul_reference, fm_plain_matmul_gpu, fm_plain_matmul_cublaslt;
FM_DECLARE_CPU_KERNELS(fm_plain_matmul);

FM_END_C

#endif
