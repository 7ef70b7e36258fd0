/* The tests' own tensors: row-major, on the host, and freed with the scope. An index counts
 * elements in that order, and a row is everything under one index of the first dimension. */
#ifndef TENSOR_H
#define TENSOR_H

#include <fulmen.h>
#include <stdbool.h>

/* Zeros. */
#define TENSOR(dtype, ...)                                                     \
  tensor_new(dtype, (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), \
             (int64_t[]){__VA_ARGS__})
fm_tensor tensor_new(fm_dtype dtype, int ndim, const int64_t *shape);

/* Both return an absent tensor for an absent one. */
fm_tensor tensor_copy(const fm_tensor *tensor);
fm_tensor tensor_take_rows(const fm_tensor *tensor, const int64_t *rows, int64_t count);

fm_tensor tensor_as(const fm_tensor *tensor, fm_dtype dtype);

/* Views the first dimension of a placed tensor as [groups, the rest]. */
void tensor_split_rows(fm_tensor *view, int64_t groups);

static inline bool is_present(const fm_tensor *tensor) { return tensor->dtype != FM_DTYPE_NONE; }
int64_t element_count(const fm_tensor *tensor);
size_t byte_count(const fm_tensor *tensor);

double get(const fm_tensor *tensor, int64_t index);
double get_or(const fm_tensor *tensor, int64_t index, double if_absent);
void set(const fm_tensor *tensor, int64_t index, double value);
void set_row(const fm_tensor *tensor, int64_t row, double value);

double *as_doubles(const fm_tensor *tensor);
double dot(const double *a, const double *b, int64_t length);

void fill(const fm_tensor *tensor, double value);
void fill_normal(const fm_tensor *tensor);
void fill_uniform(const fm_tensor *tensor, double low, double high);
void fill_integers(const fm_tensor *tensor, int64_t least, int64_t most);

#endif
