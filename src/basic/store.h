/* Storing one result on the host. */
#ifndef FM_BASIC_STORE_H
#define FM_BASIC_STORE_H

#include "cpu/half.h"

/* The inverse of fm_load_float, for f32, bf16 and f16. */
FM_INLINE void fm_store_float(void *data, fm_dtype dtype, int64_t offset, float x) {
  if (dtype == FM_F32)
    ((float *)data)[offset] = x;
  else
    ((uint16_t *)data)[offset] = dtype == FM_BF16 ? fm_float_to_bf16(x) : fm_float_to_f16(x);
}

#endif
