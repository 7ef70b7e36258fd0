#include "core/status.h"
#include "sm90/tma.cuh"

bool fm_tma_can_address(const fm_view &view, int outer_dims) {
  for (int d = 0; d < outer_dims; d++) {
    const int64_t pitch = view.stride[d] * view.element_size;
    if (pitch < 0 || pitch >= (int64_t)1 << 40)
      return false;
  }
  return fm_rows_aligned(&view, outer_dims, 16);
}

fm_status fm_make_tma_desc(const void *data, int count, const fm_tma_dim *axes, CUtensorMap *desc) {
  void *encode = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
  if (!encode)
    return fm_fail(FM_DEVICE_ERROR, "the CUDA driver has no cuTensorMapEncodeTiled");
  constexpr int MOST_AXES = 5;
  cuuint64_t shape[MOST_AXES];
  cuuint64_t pitch[MOST_AXES];
  cuuint32_t box[MOST_AXES];
  const cuuint32_t steps[MOST_AXES] = {1, 1, 1, 1, 1};
  for (int i = 0; i < count; i++) {
    shape[i] = axes[i].size;
    pitch[i] = axes[i].pitch;
    box[i] = axes[i].box;
  }
  const CUtensorMapSwizzle swizzle = box[0] == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                    : CU_TENSOR_MAP_SWIZZLE_32B;
  const CUresult result = ((decltype(&cuTensorMapEncodeTiled))encode)(
      desc, CU_TENSOR_MAP_DATA_TYPE_UINT8, count, (void *)data, shape, pitch + 1, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    return fm_fail(FM_DEVICE_ERROR, "cuTensorMapEncodeTiled failed with error %d", (int)result);
  return FM_OK;
}

fm_status fm_make_tma_desc_2d(const fm_view &matrix, int64_t rows, int64_t row_bytes, int box_rows,
                              int box_bytes, CUtensorMap *desc) {
  const fm_tma_dim axes[] = {{row_bytes, 1, box_bytes},
                             {rows, matrix.stride[0] * matrix.element_size, box_rows}};
  return fm_make_tma_desc(matrix.data, FM_COUNT(axes), axes, desc);
}
