/* The headers' formulas, in double. */
#include "fixture.h"

#include <string.h>

static int64_t last_size(const fm_tensor *tensor, int from_end) {
  return tensor->shape[tensor->ndim - from_end];
}

static int64_t matrix_count(const fm_operand *x) {
  return x->values.ndim == 3 ? x->values.shape[0] : 1;
}

int64_t operand_rows(const fm_operand *x) { return matrix_count(x) * last_size(&x->values, 2); }

static int64_t values_in_element(const fm_operand *x) {
  if (x->values.dtype == FM_I32)
    return 8;
  return x->values.dtype == FM_U8 ? 2 : 1;
}

int64_t operand_depth(const fm_operand *x) {
  return last_size(&x->values, 1) * values_in_element(x);
}

static double value_at(const fm_tensor *values, int64_t index) {
  static const double e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (values->dtype == FM_I32)
    return (double)(((uint32_t *)values->data)[index / 8] >> index % 8 * 4 & 15) - 8;
  if (values->dtype != FM_U8)
    return get(values, index);
  const int code = ((uint8_t *)values->data)[index / 2] >> index % 2 * 4;
  return code & 8 ? -e2m1[code & 7] : e2m1[code & 7];
}

static int64_t scale_index(const fm_operand *x, int64_t group, int64_t row, int64_t block) {
  const int64_t down = x->block_rows ? row / x->block_rows : 0;
  return (group * last_size(&x->scales, 2) + down) * last_size(&x->scales, 1) + block;
}

static double scale_at(const fm_operand *x, int64_t row, int64_t k) {
  if (!is_present(&x->scales))
    return 1;
  const int64_t rows = last_size(&x->values, 2);
  const double stored =
      get(&x->scales, scale_index(x, row / rows, row % rows, x->block_k ? k / x->block_k : 0));
  if (x->scales.dtype != FM_U8)
    return stored;
  return stored == 255 ? NAN : ldexp(1, (int)stored - 127);
}

static double global_scale_at(const fm_operand *x, const fm_tensor *scale, int64_t row) {
  const int64_t rows = last_size(&x->values, 2);
  const int64_t place[] = {x->values.ndim == 3 ? row / rows : row, row % rows};
  int64_t index = 0;
  for (int d = 0; d < scale->ndim; d++)
    index = index * scale->shape[d] + place[d] % scale->shape[d];
  return get_or(scale, index, 1);
}

/* Less 8, as value_at has int4. */
static double zero_at(const fm_operand *x, const fm_tensor *zero_points, int64_t row, int64_t k) {
  if (!zero_points || !is_present(zero_points))
    return 0;
  const int64_t rows = last_size(&x->values, 2), blocks = last_size(zero_points, 1);
  const int64_t down = row / rows * last_size(zero_points, 2) + row % rows / 8;
  return value_at(zero_points,
                  (down * blocks + (x->block_k ? k / x->block_k : 0)) * 8 + row % rows % 8);
}

double *elements_of(const fm_operand *x, const fm_tensor *global_scale,
                    const fm_tensor *zero_points) {
  const int64_t rows = operand_rows(x), depth = operand_depth(x);
  double *elements = scope_alloc((size_t)(rows * depth) * sizeof *elements);
  for (int64_t row = 0; row < rows; row++) {
    double scale = 1, zero = 0;
    for (int64_t k = 0; k < depth; k++) {
      scale = k % 16 ? scale : scale_at(x, row, k) * global_scale_at(x, global_scale, row);
      zero = k % 32 ? zero : zero_at(x, zero_points, row, k);
      elements[row * depth + k] = (value_at(&x->values, row * depth + k) - zero) * scale;
    }
  }
  return elements;
}

int64_t group_of_row(const fm_gemm_args *args, int64_t row) {
  const int64_t groups = matrix_count(&args->b), m = last_size(&args->out, 2);
  if (is_present(&args->row_groups)) {
    const int64_t id = (int64_t)get(&args->row_groups, row);
    return id >= 0 && id < groups ? id : -1;
  }
  if (is_present(&args->group_counts))
    return (double)(row % m) < get(&args->group_counts, row / m) ? row / m : -1;
  if (!is_present(&args->group_ends))
    return 0;
  for (int64_t group = 0; group < groups; group++)
    if ((double)row < get(&args->group_ends, group))
      return group;
  return -1;
}

/* The size that a sum has when its terms' signs are random, or 0 if that is not finite. */
static double uncancelled(const double *a, const double *b, int64_t depth) {
  double squares = 0;
  for (int64_t k = 0; k < depth; k++)
    squares += a[k] * b[k] * a[k] * b[k];
  return isfinite(squares) ? sqrt(squares) : 0;
}

truth exact_gemm(const fm_gemm_args *args) {
  const int64_t rows = operand_rows(&args->a), depth = operand_depth(&args->a);
  const int64_t n = last_size(&args->out, 1);
  const double *a = elements_of(&args->a, &args->a_global_scale, NULL),
               *b = elements_of(&args->b, &args->b_global_scale, &args->b_zero_points);
  const truth result = truth_for(&args->out);
  const fm_tensor poison = TENSOR(args->out.dtype, 1);
  memset(poison.data, OUTPUT_POISON, byte_count(&poison));
#pragma omp parallel for if (rows * n * depth > 1 << 27)
  for (int64_t row = 0; row < rows; row++) {
    const int64_t group = group_of_row(args, row);
    for (int64_t j = 0; j < n; j++) {
      double *value = &result.values[row * n + j];
      if (args->accumulate)
        *value = get(&args->out, row * n + j);
      else if (group < 0)
        *value = args->zero_skipped ? 0 : get(&poison, 0);
      if (group >= 0)
        *value += get_or(&args->bias, group * n + j, 0) +
                  dot(a + row * depth, b + (group * n + j) * depth, depth);
    }
    if (group >= 0 && n)
      result.typical[row] = uncancelled(a + row * depth, b + group * n * depth, depth);
  }
  return result;
}

static fm_tensor tiles_like(const fm_tensor *plain, int64_t down, int64_t across, int64_t size) {
  return plain->ndim == 3 ? TENSOR(plain->dtype, plain->shape[0], down, across, size)
                          : TENSOR(plain->dtype, down, across, size);
}

static fm_tensor tiled_values(const fm_operand *x) {
  const int64_t size = (int64_t)fm_dtype_size(x->values.dtype);
  const int64_t n = last_size(&x->values, 2), bytes = last_size(&x->values, 1) * size;
  const int64_t down = (n + 63) / 64, across = (bytes + 127) / 128;
  const fm_tensor tiles = tiles_like(&x->values, down, across, 8192 / size);
  for (int64_t row = 0; row < operand_rows(x); row++)
    for (int64_t i = 0; i < bytes; i += 128) {
      const int64_t tile = (row / n * down + row % n / 64) * across + i / 128;
      memcpy((char *)tiles.data + tile * 8192 + row % n % 64 * 128,
             (char *)x->values.data + row * bytes + i, (size_t)min(bytes - i, 128));
    }
  return tiles;
}

static fm_tensor tiled_scales(const fm_operand *x) {
  const size_t size = fm_dtype_size(x->scales.dtype);
  const int64_t n = last_size(&x->values, 2), down = (n + 63) / 64;
  const int64_t blocks = operand_depth(x) ? last_size(&x->scales, 1) : 0;
  const int64_t tile_k = 128 / (int64_t)fm_dtype_size(x->values.dtype) * values_in_element(x);
  const int64_t r = x->block_rows % 64 ? 64 : 1;
  const int64_t c = x->block_k && tile_k % x->block_k == 0 ? tile_k / x->block_k : 1;
  const int64_t runs = (blocks + c - 1) / c;
  const fm_tensor tiles = tiles_like(&x->scales, down, runs, r * c);
  for (int64_t row = 0; row < operand_rows(x); row++)
    for (int64_t j = 0; j < blocks; j++) {
      const int64_t run = (row / n * down + row % n / 64) * runs + j / c;
      memcpy((char *)tiles.data + (size_t)(run * r * c + row % n % r * c + j % c) * size,
             (char *)x->scales.data + (size_t)scale_index(x, row / n, row % n, j) * size, size);
    }
  return tiles;
}

fm_operand tiled_copy(const fm_operand *x) {
  fm_operand tiled = *x;
  tiled.layout = FM_LAYOUT_TILES_1;
  tiled.values = tiled_values(x);
  if (is_present(&x->scales))
    tiled.scales = tiled_scales(x);
  return tiled;
}
