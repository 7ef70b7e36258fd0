#include "tensor.h"

#include "minifloat.h"
#include "random.h"
#include "scope.h"

#include <math.h>
#include <string.h>

enum { WORTH_THREADS = 1 << 16 };

fm_tensor tensor_new(fm_dtype dtype, int ndim, const int64_t *shape) {
  fm_tensor tensor = {.dtype = dtype, .ndim = ndim};
  memcpy(tensor.shape, shape, (size_t)ndim * sizeof *shape);
  tensor.data = scope_alloc(byte_count(&tensor));
  return tensor;
}

fm_tensor tensor_copy(const fm_tensor *tensor) {
  fm_tensor copy = *tensor;
  if (is_present(tensor))
    copy.data = scope_copy(tensor->data, byte_count(tensor));
  return copy;
}

fm_tensor tensor_take_rows(const fm_tensor *tensor, const int64_t *rows, int64_t count) {
  fm_tensor taken = *tensor;
  if (!is_present(tensor))
    return taken;
  taken.shape[0] = 1;
  const size_t row_bytes = byte_count(&taken);
  taken.shape[0] = count;
  taken.data = scope_alloc(byte_count(&taken));
  for (int64_t i = 0; i < count; i++)
    memcpy((char *)taken.data + i * row_bytes, (char *)tensor->data + rows[i] * row_bytes,
           row_bytes);
  return taken;
}

fm_tensor tensor_as(const fm_tensor *tensor, fm_dtype dtype) {
  const fm_tensor converted = tensor_new(dtype, tensor->ndim, tensor->shape);
  for (int64_t i = 0, count = element_count(tensor); i < count; i++)
    set(&converted, i, get(tensor, i));
  return converted;
}

void tensor_split_rows(fm_tensor *view, int64_t groups) {
  for (int d = view->ndim++; d > 0; d--) {
    view->shape[d] = view->shape[d - 1];
    view->strides[d] = view->strides[d - 1];
  }
  view->shape[0] = groups;
  view->shape[1] /= groups;
  view->strides[0] *= view->shape[1];
}

int64_t element_count(const fm_tensor *tensor) {
  int64_t count = is_present(tensor);
  for (int d = 0; d < tensor->ndim; d++)
    count *= tensor->shape[d];
  return count;
}

size_t byte_count(const fm_tensor *tensor) {
  return (size_t)element_count(tensor) * fm_dtype_size(tensor->dtype);
}

double get(const fm_tensor *tensor, int64_t index) {
  switch (tensor->dtype) {
  case FM_F32:
    return ((float *)tensor->data)[index];
  case FM_I32:
    return ((int32_t *)tensor->data)[index];
  case FM_I64:
    return (double)((int64_t *)tensor->data)[index];
  case FM_U8:
    return ((uint8_t *)tensor->data)[index];
  case FM_I8:
    return ((int8_t *)tensor->data)[index];
  case FM_BF16:
  case FM_F16:
    return minifloat_decode(tensor->dtype, ((uint16_t *)tensor->data)[index]);
  default:
    return minifloat_decode(tensor->dtype, ((uint8_t *)tensor->data)[index]);
  }
}

double get_or(const fm_tensor *tensor, int64_t index, double if_absent) {
  return is_present(tensor) ? get(tensor, index) : if_absent;
}

void set(const fm_tensor *tensor, int64_t index, double value) {
  if (tensor->dtype == FM_F32)
    ((float *)tensor->data)[index] = (float)value;
  else if (tensor->dtype == FM_I32)
    ((int32_t *)tensor->data)[index] = (int32_t)value;
  else if (tensor->dtype == FM_I64)
    ((int64_t *)tensor->data)[index] = (int64_t)value;
  else if (tensor->dtype == FM_I8)
    ((int8_t *)tensor->data)[index] = (int8_t)rint(fmin(fmax(value, INT8_MIN), INT8_MAX));
  else if (tensor->dtype == FM_U8)
    ((uint8_t *)tensor->data)[index] = (uint8_t)value;
  else if (tensor->dtype == FM_BF16 || tensor->dtype == FM_F16)
    ((uint16_t *)tensor->data)[index] = (uint16_t)minifloat_encode(tensor->dtype, value);
  else
    ((uint8_t *)tensor->data)[index] = (uint8_t)minifloat_encode(tensor->dtype, value);
}

void set_row(const fm_tensor *tensor, int64_t row, double value) {
  const int64_t width = element_count(tensor) / tensor->shape[0];
  for (int64_t i = 0; i < width; i++)
    set(tensor, row * width + i, value);
}

double *as_doubles(const fm_tensor *tensor) {
  const int64_t count = element_count(tensor);
  double *values = scope_alloc((size_t)count * sizeof *values);
#pragma omp parallel for if (count > WORTH_THREADS)
  for (int64_t i = 0; i < count; i++)
    values[i] = get(tensor, i);
  return values;
}

/* Sets each element to offset + spread * draw(random bits). */
static void fill_with(const fm_tensor *tensor, double (*draw)(uint64_t), double offset,
                      double spread, bool whole_numbers) {
  const int64_t count = element_count(tensor);
  const uint64_t seed = random_bits();
#pragma omp parallel for if (count > WORTH_THREADS)
  for (int64_t i = 0; i < count; i++) {
    const double value = offset + spread * draw(random_bits_at(seed, i));
    set(tensor, i, whole_numbers ? floor(value) : value);
  }
}

void fill(const fm_tensor *tensor, double value) {
  fill_with(tensor, uniform_from, value, 0, false);
}
void fill_normal(const fm_tensor *tensor) { fill_with(tensor, normal_from, 0, 1, false); }

void fill_uniform(const fm_tensor *tensor, double low, double high) {
  fill_with(tensor, uniform_from, low, high - low, false);
}

void fill_integers(const fm_tensor *tensor, int64_t least, int64_t most) {
  fill_with(tensor, uniform_from, (double)least, (double)(most - least + 1), true);
}

double dot(const double *a, const double *b, int64_t length) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < length; i++)
    sum += a[i] * b[i];
  return sum;
}
