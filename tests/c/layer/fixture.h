/* Inputs for RMSNorm, RoPE and mHC, and the checks that they share. */
#ifndef LAYER_FIXTURE_H
#define LAYER_FIXTURE_H

#include "kv_cache/rows/fixture.h"

extern const operation rms_norm_op, rope_op, rope_append_op, mhc_pre_op, mhc_mix_op, mhc_project_op;

/* bf16 twice, since a GPU has kernels of its own for it. */
extern const fm_dtype layer_dtypes[4];

/* All have normal inputs, and every optional one. */
fm_rms_norm_args rms_norm_args(fm_dtype dtype, int ndim, const int64_t *shape);
/* A few positions are outside the tables. */
fm_rope_args rope_args(fm_dtype dtype, int64_t tokens, int64_t heads, int64_t dim, int64_t turning);
/* And one slot is outside the cache. */
fm_rope_and_append_args rope_append_args(kv_shape shape, fm_dtype dtype, int64_t tokens,
                                         int64_t heads, int64_t turning);
fm_mhc_pre_args mhc_pre_args(fm_dtype dtype, int64_t tokens, int64_t streams, int64_t dim);
fm_mhc_mix_args mhc_mix_args(fm_dtype dtype, int64_t tokens, int64_t streams, int64_t targets,
                             int64_t dim);
fm_mhc_project_args mhc_project_args(fm_dtype dtype, int64_t tokens, int64_t n, int64_t k);

/* Makes `out` e4m3, and gives it scales. */
void quantize_output(fm_tensor *out, fm_tensor *scales, fm_dtype scale_dtype, int64_t block_size);

/* They must be what fm_quantize_operand makes of `plain`. */
void expect_quantized(const fm_tensor *plain, const fm_tensor *out, const fm_tensor *scales,
                      int64_t block_size, bool power_of_two);

/* A call whose outputs are the very inputs that `pairs` names before them, up to a NULL, must give
 * the outputs that are in `args`. */
void expect_same_in_place(const operation *op, const void *args, layout arrangement,
                          const char *const *pairs);

/* A call on only that row of every tensor with so many must give that row of the outputs that are
 * in `args`, although its layout is another. */
void expect_same_alone(const operation *op, const void *args, int64_t rows, int64_t row);

#endif
