#include "core/status.h"
#include "sm90/copy.cuh"

bool fm_can_map_rows(const fm_view &matrix) {
  const int64_t pitch = matrix.stride[0] * matrix.element_size;
  return fm_rows_aligned(&matrix, 1, 16) && pitch >= 0 && pitch < (int64_t)1 << 40;
}

fm_status fm_map_rows(const fm_view &matrix, int64_t rows, int64_t row_bytes, int box_rows,
                      int box_bytes, CUtensorMap *map) {
  void *encode = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
  if (!encode)
    return fm_fail(FM_DEVICE_ERROR, "the CUDA driver has no cuTensorMapEncodeTiled");
  const cuuint64_t shape[] = {(cuuint64_t)row_bytes, (cuuint64_t)rows};
  const cuuint64_t pitch[] = {(cuuint64_t)(matrix.stride[0] * matrix.element_size)};
  const cuuint32_t box[] = {(cuuint32_t)box_bytes, (cuuint32_t)box_rows};
  const cuuint32_t steps[] = {1, 1};
  const CUtensorMapSwizzle swizzle = box_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUresult result = ((decltype(&cuTensorMapEncodeTiled))encode)(
      map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, matrix.data, shape, pitch, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    return fm_fail(FM_DEVICE_ERROR, "cuTensorMapEncodeTiled failed with error %d", (int)result);
  return FM_OK;
}
