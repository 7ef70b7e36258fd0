/* Arithmetic in double on rows of bf16, for the definitions. */
#ifndef FM_TRAIN_ROWS_REF_H
#define FM_TRAIN_ROWS_REF_H

static inline double fm_row_dot(const uint16_t *a, const uint16_t *b, int32_t length) {
  double sum = 0;
  for (int32_t d = 0; d < length; d++)
    sum += (double)fm_bf16_to_float(a[d]) * fm_bf16_to_float(b[d]);
  return sum;
}

static inline void fm_add_row(double *sums, double factor, const uint16_t *row, int32_t length) {
  for (int32_t d = 0; d < length; d++)
    sums[d] += factor * fm_bf16_to_float(row[d]);
}

static inline void fm_store_row(void *row, fm_dtype dtype, const double *sums, int32_t length) {
  for (int32_t d = 0; d < length; d++)
    fm_store_float(row, dtype, d, (float)sums[d]);
}

static inline double fm_plain_relu(double z) { return z < 0 ? 0 : z; /* keeps a NaN */ }

#endif
