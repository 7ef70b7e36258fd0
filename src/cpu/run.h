/* Moving a vector to and from a run of f32, bf16 or f16 elements that lie `step` elements apart.
 * `count` is how many the run has left, as in cpu/convert.h. */
#ifndef FM_CPU_RUN_H
#define FM_CPU_RUN_H

#include "cpu/convert.h"
#include "cpu/store_f16.h"

/* Loads from element `first` of the run. */
FM_FORCE_INLINE fm_vec fm_run_load(fm_dtype dtype, const void *run, int64_t step, int64_t first,
                                   int64_t count) {
  if (step == 1)
    return fm_vec_load_as(dtype, run, first, count);
  if (step == 0 && count >= FM_LANES)
    return fm_vec_splat(fm_load_float(run, dtype, 0));
  const int64_t size = fm_float_size(dtype);
  fm_spare spare = {0};
  for (int64_t i = 0; i < fm_min(count, FM_LANES); i++)
    memcpy(spare.u8 + i * size, (const char *)run + (first + i) * step * size, size);
  return fm_vec_load_as(dtype, &spare, 0, FM_LANES);
}

FM_FORCE_INLINE void fm_vec_store_whole(fm_dtype dtype, void *to, fm_vec x) {
  if (dtype == FM_F32)
    fm_vec_store(to, x);
  else if (dtype == FM_BF16)
    fm_vec_store_bf16(to, x, FM_LANES);
  else
    fm_vec_store_f16(to, x);
}

FM_FORCE_INLINE void fm_run_store(fm_dtype dtype, void *run, int64_t step, int64_t first,
                                  int64_t count, fm_vec x) {
  const int64_t size = fm_float_size(dtype);
  if (step == 1 && count >= FM_LANES) {
    fm_vec_store_whole(dtype, (char *)run + first * size, x);
    return;
  }
  fm_spare spare;
  fm_vec_store_whole(dtype, &spare, x);
  for (int64_t i = 0; i < fm_min(count, FM_LANES); i++)
    memcpy((char *)run + (first + i) * step * size, spare.u8 + i * size, size);
}

#endif
