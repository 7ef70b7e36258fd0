/* The fp32 sums behind a gradient of keys, to which any query may add. */
#ifndef FM_TRAIN_KEY_SUMS_H
#define FM_TRAIN_KEY_SUMS_H

#include "core/arena.h"
#include "train/gradients.h"

FM_BEGIN_C

/* An f32 gradient is its own sums, with its own alignment. Those of a bf16 one are in the
 * workspace, in rows aligned to 16 bytes. */
typedef struct fm_key_sums {
  fm_view gradient; /* [keys, dim] */
  float *data;
  int64_t pitch; /* in floats */
  int32_t keys, dim;
} fm_key_sums;

FM_INLINE float *fm_sums_of_key(const fm_key_sums *sums, int64_t key) {
  return sums->data + key * sums->pitch;
}

fm_key_sums fm_plan_key_sums(const fm_gradients *p, fm_arena *arena);

/* On the CPU. The second rounds the sums into a bf16 gradient, and so does the kernel. */
void fm_zero_key_sums(const fm_key_sums *sums, const fm_exec *exec);
void fm_round_key_sums(const fm_key_sums *sums, const fm_exec *exec);
extern const fm_kernel fm_round_key_sums_gpu;

FM_END_C

#endif
