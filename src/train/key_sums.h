/* The fp32 sums behind a gradient of keys, to which any query may add. */
#ifndef FM_TRAIN_KEY_SUMS_H
#define FM_TRAIN_KEY_SUMS_H

#include "core/arena.h"
#include "train/gradients.h"

FM_BEGIN_C

/* Queries that add to the sums between two carries into the totals, which bound the rounding
 * error. */
enum { FM_KEY_SUM_CHAIN = 8192 };

/* An f32 gradient is its own sums, with its own alignment. Those of a bf16 one are in the
 * workspace, in rows aligned to 16 bytes. */
typedef struct fm_key_sums {
  fm_view gradient; /* [keys, dim] */
  float *data;
  int64_t pitch; /* in floats */
  float *totals; /* [keys, dim], if the sums can be long */
  int32_t keys, dim;
} fm_key_sums;

FM_INLINE float *fm_sums_of_key(const fm_key_sums *sums, int64_t key) {
  return sums->data + key * sums->pitch;
}

fm_key_sums fm_plan_key_sums(const fm_gradients *p, fm_arena *arena);

/* With `accumulate`, the sums start from what an f32 gradient holds. */
fm_status fm_start_key_sums(const fm_key_sums *sums, bool accumulate, const fm_exec *exec);
fm_status fm_carry_key_sums(const fm_key_sums *sums, const fm_exec *exec);
/* For sums to which the queries from `first` to `end` have just added: carries if that is due. */
fm_status fm_carry_key_sums_if_due(const fm_key_sums *sums, int64_t first, int64_t end,
                                   const fm_exec *exec);
/* Writes the gradient. */
fm_status fm_finish_key_sums(const fm_key_sums *sums, const fm_exec *exec);

/* The passes over all elements that those are made of. */
typedef enum fm_key_sweep_kind {
  FM_CLEAR_SUMS,
  FM_ROUND_SUMS,
  FM_CLEAR_TOTALS,
  FM_CARRY_SUMS,
  FM_ADD_TOTALS
} fm_key_sweep_kind;

typedef struct fm_key_sweep {
  fm_key_sums sums;
  fm_key_sweep_kind kind;
} fm_key_sweep;

/* One element's part in a pass that concerns the totals. */
FM_INLINE void fm_sweep_total(const fm_key_sweep *sweep, int64_t key, int64_t d) {
  float *sum = fm_sums_of_key(&sweep->sums, key) + d;
  float *total = sweep->sums.totals + key * sweep->sums.dim + d;
  if (sweep->kind == FM_CLEAR_TOTALS)
    *total = 0;
  else if (sweep->kind == FM_CARRY_SUMS)
    fm_carry(total, sum);
  else
    *sum += *total;
}

extern const fm_kernel fm_sweep_key_sums_gpu;

FM_END_C

#endif
