#include "fixture.h"

#include <string.h>

const fm_dtype layer_dtypes[4] = {FM_BF16, FM_F32, FM_BF16, FM_F16};

static fm_tensor normal(fm_tensor tensor) {
  fill_normal(&tensor);
  return tensor;
}

static fm_tensor uniform(fm_tensor tensor, double low, double high) {
  fill_uniform(&tensor, low, high);
  return tensor;
}

fm_rms_norm_args rms_norm_args(fm_dtype dtype, int ndim, const int64_t *shape) {
  return (fm_rms_norm_args){.struct_size = sizeof(fm_rms_norm_args),
                            .x = normal(tensor_new(dtype, ndim, shape)),
                            .weight = normal(TENSOR(dtype, shape[ndim - 1])),
                            .residual = normal(tensor_new(dtype, ndim, shape)),
                            .out = tensor_new(dtype, ndim, shape),
                            .residual_out = tensor_new(dtype, ndim, shape)};
}

fm_rope_args rope_args(fm_dtype dtype, int64_t tokens, int64_t heads, int64_t dim,
                       int64_t turning) {
  const int64_t rows = tokens + 11;
  const fm_rope_args args = {.struct_size = sizeof args,
                             .x = normal(TENSOR(dtype, tokens, heads, dim)),
                             .cos = uniform(TENSOR(FM_F32, rows, turning / 2), -1, 1),
                             .sin = uniform(TENSOR(FM_F32, rows, turning / 2), -1, 1),
                             .positions = TENSOR(FM_I32, tokens),
                             .out = TENSOR(dtype, tokens, heads, dim)};
  fill_integers(&args.positions, 0, rows - 1);
  const double outside[] = {-1, (double)rows, INT32_MIN, INT32_MAX};
  for (int64_t i = 0; i < COUNT(outside) && 2 * i + 1 < tokens; i++)
    set(&args.positions, 2 * i + 1, outside[i]);
  return args;
}

fm_rope_and_append_args rope_append_args(kv_shape shape, fm_dtype dtype, int64_t tokens,
                                         int64_t heads, int64_t turning) {
  const fm_rope_args queries = rope_args(dtype, tokens, heads, shape.dim, turning);
  const fm_kv_append_args rows = append_args(shape, dtype, tokens, NO_TAIL);
  if (tokens > 4)
    set(&rows.slots, 4, -1);
  return (fm_rope_and_append_args){.struct_size = sizeof(fm_rope_and_append_args),
                                   .q = queries.x,
                                   .kv = rows.x,
                                   .kv_weight = uniform(TENSOR(dtype, shape.dim), 0.5, 2),
                                   .cos = queries.cos,
                                   .sin = queries.sin,
                                   .positions = queries.positions,
                                   .slots = rows.slots,
                                   .scale = rows.scale,
                                   .cache = rows.cache,
                                   .out = queries.out,
                                   .format = rows.format};
}

fm_mhc_pre_args mhc_pre_args(fm_dtype dtype, int64_t tokens, int64_t streams, int64_t dim) {
  const int64_t n = (2 + streams) * streams;
  const double bound = 2 / sqrt((double)(streams * dim));
  return (fm_mhc_pre_args){.struct_size = sizeof(fm_mhc_pre_args),
                           .streams = normal(TENSOR(dtype, tokens, streams, dim)),
                           .fn = uniform(TENSOR(FM_F32, n, streams * dim), -bound, bound),
                           .scale = uniform(TENSOR(FM_F32, 3), 0.5, 2),
                           .base = normal(TENSOR(FM_F32, n)),
                           .previous_pre = uniform(TENSOR(FM_F32, tokens, streams), 0, 1),
                           .out = TENSOR(dtype, tokens, dim),
                           .pre = TENSOR(FM_F32, tokens, streams),
                           .post = TENSOR(FM_F32, tokens, streams),
                           .comb = TENSOR(FM_F32, tokens, streams, streams)};
}

fm_mhc_mix_args mhc_mix_args(fm_dtype dtype, int64_t tokens, int64_t streams, int64_t targets,
                             int64_t dim) {
  return (fm_mhc_mix_args){.struct_size = sizeof(fm_mhc_mix_args),
                           .streams = normal(TENSOR(dtype, tokens, streams, dim)),
                           .comb = uniform(TENSOR(FM_F32, tokens, streams, targets), 0, 1),
                           .x = normal(TENSOR(dtype, tokens, dim)),
                           .post = uniform(TENSOR(FM_F32, tokens, targets), 0, 2),
                           .out = TENSOR(dtype, tokens, targets, dim)};
}

fm_mhc_project_args mhc_project_args(fm_dtype dtype, int64_t tokens, int64_t n, int64_t k) {
  return (fm_mhc_project_args){.struct_size = sizeof(fm_mhc_project_args),
                               .x = normal(TENSOR(dtype, tokens, k)),
                               .fn = normal(TENSOR(FM_F32, n, k)),
                               .out = TENSOR(FM_F32, tokens, n),
                               .squares = TENSOR(FM_F32, tokens)};
}

void quantize_output(fm_tensor *out, fm_tensor *scales, fm_dtype scale_dtype, int64_t block_size) {
  *out = tensor_new(FM_E4M3, out->ndim, out->shape);
  int64_t shape[FM_MAX_DIMS];
  memcpy(shape, out->shape, sizeof shape);
  shape[out->ndim - 1] = (shape[out->ndim - 1] + block_size - 1) / block_size;
  *scales = tensor_new(scale_dtype, out->ndim, shape);
}
