/* What the kernels that sum each token's rows share. */
#ifndef FM_MOE_UNPERMUTE_H
#define FM_MOE_UNPERMUTE_H

#include "core/dispatch.h"

FM_BEGIN_C

typedef struct fm_unpermute_problem {
  fm_view x, rows, weights, addend, out;
  int32_t tokens, choices; /* T, k */
  int32_t x_rows, width;   /* M, D */
} fm_unpermute_problem;

/* -1 if it is left out. */
FM_INLINE int32_t fm_unpermute_row(const fm_unpermute_problem *p, int64_t token, int64_t choice) {
  const int32_t row = fm_index_at(&p->rows, token, choice);
  return row >= 0 && row < p->x_rows ? row : -1;
}

extern const fm_kernel fm_moe_unpermute_reference, fm_moe_unpermute_gpu;
FM_DECLARE_CPU_KERNELS(fm_moe_unpermute);

FM_END_C

#endif
