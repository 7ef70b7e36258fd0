#include "core/base.h"

static const struct {
  const char *name;
  size_t size;
} dtypes[] = {
    [FM_DTYPE_NONE] = {"none", 0},
    [FM_F32] = {"f32", 4},
    [FM_BF16] = {"bf16", 2},
    [FM_F16] = {"f16", 2},
    [FM_E4M3] = {"e4m3", 1},
    [FM_I32] = {"i32", 4},
    [FM_U8] = {"u8", 1},
    [FM_E5M2] = {"e5m2", 1},
    [FM_E4M3_FNUZ] = {"e4m3fnuz", 1},
    [FM_E5M2_FNUZ] = {"e5m2fnuz", 1},
    [FM_I8] = {"i8", 1},
    [FM_I64] = {"i64", 8},
};

const char *fm_dtype_name(fm_dtype dtype) {
  return (size_t)dtype < FM_COUNT(dtypes) ? dtypes[dtype].name : NULL;
}

size_t fm_dtype_size(fm_dtype dtype) {
  return (size_t)dtype < FM_COUNT(dtypes) ? dtypes[dtype].size : 0;
}
