/* Widening the 8-bit types on a GPU. */
#ifndef FM_TENSOR_ELEMENT_CUH
#define FM_TENSOR_ELEMENT_CUH

#include "gpu/pairs.cuh"
#include "tensor/element.h"

FM_DEVICE float fm_widen_byte(fm_dtype dtype, uint8_t code) {
  if (dtype == FM_I8)
    return (int8_t)code;
  return fm_widen_f16((uint16_t)(dtype == FM_E5M2 ? code << 8 : fm_widen_pair(code)));
}

#endif
