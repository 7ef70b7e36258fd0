#include "formats.h"

#include <string.h>

const char *format_name(format kind) {
  static const char *const names[] = {"FP8", "FP4", "bf16"};
  return names[kind];
}

vectors vectors_new(format kind, int64_t count, int64_t heads, int64_t dim) {
  const fm_dtype dtypes[] = {FM_E4M3, FM_U8, FM_BF16};
  const int last = heads ? 2 : 1;
  int64_t shape[] = {count, heads, 0};
  shape[last] = kind == FP4 ? dim / 2 : dim;
  vectors v = {.elements = tensor_new(dtypes[kind], last + 1, shape)};
  shape[last] = dim / FP4_BLOCK;
  if (kind != BF16)
    v.scales = kind == FP4 ? tensor_new(FM_U8, last + 1, shape) : tensor_new(FM_F32, last, shape);
  return v;
}

format format_of(const vectors *v) {
  return v->elements.dtype == FM_E4M3 ? FP8 : v->elements.dtype == FM_U8 ? FP4 : BF16;
}

int64_t dim_of(const vectors *v) {
  return v->elements.shape[v->elements.ndim - 1] * (format_of(v) == FP4 ? 2 : 1);
}

static void fill_fp4(const vectors *v, bool integers) {
  const uint8_t small_integers[] = {0x0, 0x2, 0x4, 0x8, 0xa, 0xc};
  uint8_t *codes = v->elements.data;
  fill_integers(&v->elements, 0, integers ? 35 : 255);
  for (int64_t i = 0, count = element_count(&v->elements); integers && i < count; i++)
    codes[i] = small_integers[codes[i] % 6] | small_integers[codes[i] / 6] << 4;
  fill_integers(&v->scales, UE8M0_ONE - (integers ? 0 : 2), UE8M0_ONE + 1);
}

void vectors_fill(const vectors *v, bool integers) {
  if (format_of(v) == FP4) {
    fill_fp4(v, integers);
  } else if (integers) {
    fill_integers(&v->elements, -2, 2);
    fill_integers(&v->scales, -2, 3);
  } else {
    fill_normal(&v->elements);
    fill_uniform(&v->scales, 0.5, 1.5);
  }
}

static size_t row_bytes(const fm_tensor *tensor) {
  fm_tensor row = *tensor;
  row.shape[0] = 1;
  return byte_count(&row);
}

static char *row_of(const fm_tensor *tensor, int64_t row) {
  return (char *)tensor->data + (size_t)row * row_bytes(tensor);
}

void vectors_fill_bytes(const vectors *v, int64_t row, int byte) {
  memset(row_of(&v->elements, row), byte, row_bytes(&v->elements));
  if (is_present(&v->scales))
    memset(row_of(&v->scales, row), byte, row_bytes(&v->scales));
}

double e2m1_value(int code) {
  static const double magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code & 8 ? -magnitudes[code & 7] : magnitudes[code & 7];
}

double unscaled_element(const vectors *v, int64_t index) {
  if (format_of(v) != FP4)
    return get(&v->elements, index);
  return e2m1_value((int)get(&v->elements, index / 2) >> index % 2 * 4);
}

double *vectors_as_doubles(const vectors *v) {
  if (format_of(v) != FP4)
    return as_doubles(&v->elements);
  const int64_t blocks = element_count(&v->scales);
  double *values = scope_alloc((size_t)blocks * sizeof(double[FP4_BLOCK]));
  for (int64_t block = 0; block < blocks; block++) {
    const int code = (int)get(&v->scales, block);
    const double scale = code == UE8M0_NAN ? NAN : ldexp(1, code - UE8M0_ONE);
    for (int64_t i = block * FP4_BLOCK; i < (block + 1) * FP4_BLOCK; i++)
      values[i] = unscaled_element(v, i) * scale;
  }
  return values;
}

fm_tensor cache_new(const vectors *keys, int64_t pages, int64_t page_size, int byte) {
  const int64_t key_bytes = (int64_t)(row_bytes(&keys->elements) + row_bytes(&keys->scales));
  const fm_tensor cache = format_of(keys) == BF16 ? TENSOR(FM_BF16, pages, page_size, dim_of(keys))
                                                  : TENSOR(FM_U8, pages, page_size, key_bytes);
  memset(cache.data, byte, byte_count(&cache));
  return cache;
}

void cache_put(const fm_tensor *cache, int64_t slot, const vectors *keys, int64_t row) {
  const size_t page_size = (size_t)cache->shape[1], number = (size_t)slot % page_size;
  const size_t element_bytes = row_bytes(&keys->elements), scale_bytes = row_bytes(&keys->scales);
  char *page = row_of(cache, slot / cache->shape[1]);
  memcpy(page + number * element_bytes, row_of(&keys->elements, row), element_bytes);
  if (is_present(&keys->scales))
    memcpy(page + page_size * element_bytes + number * scale_bytes, row_of(&keys->scales, row),
           scale_bytes);
}
