/* Products of tensors. On one back end, an element's bits depend on its own operands alone. */
#ifndef FULMEN_CONTRACT_H
#define FULMEN_CONTRACT_H

#include "epilogue.h"
#include "reduce.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The sum of products that an equation such as "gmk,gnk->gmn" describes, as in einsum, then the
 * epilogue. A letter is a dimension, and stands once in each of two or three of the tensors: M if
 * in a and out, N if in b and out, K if in a and b, and the batch if in all. Each may be several
 * letters, or none, in any order. The operands are
 *
 *   (a + a_addend) * a_multiplier    and    (b + b_addend) * b_multiplier
 *
 * worked out in fp32 and rounded to the type of the products. Those four tensors are optional, and
 * are broadcast like the epilogue's.
 *
 * The workspace holds a copy of an operand that is not as the kernel reads it. A GPU reads one in
 * place if it stands alone, has the type of the products, and its K letters make one contiguous run
 * that is a multiple of 8 long, on 16-byte boundaries.
 *
 * Limits: 1 to 8 dimensions in a tensor; the batch, M, N and K each at most 2^30 elements, and out
 * at most 2^36. FM_BACKEND_SM90 takes all but products in fp32. */
typedef struct fm_contract_args {
  size_t struct_size;
  fm_tensor a;
  fm_tensor b;
  fm_tensor out; /* output */
  fm_tensor a_addend;
  fm_tensor a_multiplier;
  fm_tensor b_addend;
  fm_tensor b_multiplier;
  fm_epilogue epilogue;
  /* Over the last dimension of out as it is stored, which must then be f32, bf16 or f16. */
  fm_reductions rows;
  const char *equation; /* on the host: letters from a to z and A to Z, without spaces */
} fm_contract_args;

FM_API fm_status fm_contract(const fm_contract_args *args, const fm_context *context);
FM_API fm_status fm_contract_workspace(const fm_contract_args *args, const fm_context *context,
                                       size_t *bytes);
FM_API fm_status fm_contract_kernel(const fm_contract_args *args, const fm_context *context,
                                    const char **name);

/* out = epilogue(hidden_epilogue(a @ b) @ c), for each element of a batch. What lies between the
 * products has the shape [B, M, N], and is rounded to the type of a and b's products. It passes
 * through the workspace a piece at a time, so that the cache can keep it.
 *
 * Limits: as above, for both products. */
typedef struct fm_chained_matmul_args {
  size_t struct_size;
  fm_tensor a;   /* [B, M, K] */
  fm_tensor b;   /* [B, K, N] */
  fm_tensor c;   /* [B, N, O] */
  fm_tensor out; /* output, [B, M, O] */
  fm_epilogue hidden_epilogue;
  fm_epilogue epilogue;
} fm_chained_matmul_args;

FM_API fm_status fm_chained_matmul(const fm_chained_matmul_args *args, const fm_context *context);
FM_API fm_status fm_chained_matmul_workspace(const fm_chained_matmul_args *args,
                                             const fm_context *context, size_t *bytes);
FM_API fm_status fm_chained_matmul_kernel(const fm_chained_matmul_args *args,
                                          const fm_context *context, const char **name);

#ifdef __cplusplus
}
#endif

#endif
