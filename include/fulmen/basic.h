/* The basic dense operations: softmax, sums and matrix products. Results are rounded once to the
 * output's dtype, to nearest even, and one too large for it becomes an infinity. */
#ifndef FULMEN_BASIC_H
#define FULMEN_BASIC_H

#include "core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The softmax of each row's first lengths[r] elements, in fp32:
 *
 *   out[r, i] = exp(x[r, i]) / sum_j exp(x[r, j])      or its logarithm, if `log` is set
 *
 * A length is clamped to [0, N]. An element that is -inf, or lies past the length, is masked: it
 * adds nothing to the sum and its output is 0, or -inf as a logarithm, even if the whole row is
 * masked. A NaN or +inf within the length makes every output within the length NaN. A probability
 * under 2^-100 may come out as 0.
 *
 * On one back end a row's bits depend only on its elements, its length and N, not on the batch.
 *
 * The last dimension of x and of out has stride 1. Limits: R and N at most 2^30. */
typedef struct fm_softmax_args {
  size_t struct_size;
  fm_tensor x;       /* float [R, N] */
  fm_tensor lengths; /* optional int [R]; N if absent */
  fm_tensor out;     /* output, x's dtype or f32 [R, N] */
  int64_t log;       /* nonzero gives the log-softmax */
} fm_softmax_args;

FM_API fm_status fm_softmax(const fm_softmax_args *args, const fm_context *context);
FM_API fm_status fm_softmax_workspace(const fm_softmax_args *args, const fm_context *context,
                                      size_t *bytes);
FM_API fm_status fm_softmax_kernel(const fm_softmax_args *args, const fm_context *context,
                                   const char **name);

/* out = a + b, element by element. Every back end gives the IEEE sum, subnormals included, and none
 * needs a workspace. Only the bits of a NaN may differ.
 *
 * All three tensors have one shape, of 1 to 4 dimensions, and any strides. To broadcast an input,
 * give it strides of 0. */
typedef struct fm_add_args {
  size_t struct_size;
  fm_tensor a;   /* float */
  fm_tensor b;   /* a's dtype */
  fm_tensor out; /* output, a's dtype */
} fm_add_args;

FM_API fm_status fm_add(const fm_add_args *args, const fm_context *context);
FM_API fm_status fm_add_workspace(const fm_add_args *args, const fm_context *context,
                                  size_t *bytes);
FM_API fm_status fm_add_kernel(const fm_add_args *args, const fm_context *context,
                               const char **name);

/* The matrix product, with no scales:
 *
 *   out[i, j] = sum_k a[i, k] * b[k, j]      0 if K is 0
 *
 * No input is ever rounded to a narrower type, such as tf32, and sums are in fp32. f32 inputs take
 * IEEE multiply-adds. bf16 and f16 inputs take a GPU's tensor cores, whose sums may round toward
 * zero. The CPU back ends with bf16 instructions treat subnormal inputs and sums of a bf16 product
 * as zero.
 *
 * All three tensors may have any strides, so a transpose is a view. A call is fastest if a and b
 * each have contiguous rows or columns that start on 16-byte boundaries.
 * Limits: M, N and K at most 2^30.
 *
 * With FM_BACKEND_AUTO, an NVIDIA GPU runs "plain_matmul.cublaslt" if M * N * K is at least 2^22,
 * all three tensors have contiguous rows or columns that start and end on 16-byte boundaries,
 * K is at most 2^18 for an f32 out, 2^16 for bf16 or 2^14 for f16, `batch_invariant` is not set,
 * and the dynamic loader finds the libcublasLt of the CUDA version that Fulmen was built with. The
 * rules above hold, but the bits can change with cuBLASLt's version. Should it have no kernel for a
 * call, Fulmen's own runs.
 *
 * Such calls are the one exception to never allocating: the first, or its query, loads the library,
 * and the first on each GPU makes a cuBLASLt handle, whose host and device memory is kept for good.
 * That can take most of a second and may wait for the GPU, but a graph can capture the call.
 * Forcing FM_BACKEND_GPU avoids all of this. */
typedef struct fm_plain_matmul_args {
  size_t struct_size;
  fm_tensor a;   /* float [M, K] */
  fm_tensor b;   /* a's dtype [K, N] */
  fm_tensor out; /* output, a's dtype or f32 [M, N] */
  /* Nonzero makes an element's bits depend only on its row of a and its column of b, on one back
   * end. A GPU then splits K only by its length, and not to fill itself when M and N are small. */
  int64_t batch_invariant;
} fm_plain_matmul_args;

FM_API fm_status fm_plain_matmul(const fm_plain_matmul_args *args, const fm_context *context);
FM_API fm_status fm_plain_matmul_workspace(const fm_plain_matmul_args *args,
                                           const fm_context *context, size_t *bytes);
FM_API fm_status fm_plain_matmul_kernel(const fm_plain_matmul_args *args, const fm_context *context,
                                        const char **name);

#ifdef __cplusplus
}
#endif

#endif
