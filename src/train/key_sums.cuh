/* Key sums on a GPU. A kernel starts them, adds to them by fm_accumulate or, when deterministic,
 * through fm_key_rows, and finishes them. */
#ifndef FM_TRAIN_KEY_SUMS_CUH
#define FM_TRAIN_KEY_SUMS_CUH

#include "gpu/accumulate.cuh"
#include "train/key_sums.h"

/* Room for the terms of some list entries. A kernel stores each entry's key, or -1 if it is
 * skipped, and the row of those that are not. Rows are aligned to 16 bytes, and so have room for
 * whole packets of four. */
struct fm_key_rows {
  float *data;
  int32_t *keys;
  int32_t pitch; /* in floats */

  __device__ __forceinline__ float *row(int64_t entry) const { return data + entry * pitch; }
};

int64_t fm_key_rows_that_fit(int64_t bytes, int32_t dim);
/* `entries` is at most 2^30, and `dim` at most 4096. */
fm_key_rows fm_plan_key_rows(int64_t entries, int32_t dim, fm_arena *arena);
/* Adds the first `entries` rows to their keys' sums, in the order of the entries. */
fm_status fm_add_key_rows(const fm_key_sums &sums, const fm_key_rows &rows, int64_t entries,
                          const fm_exec *exec);

#endif
