/* What the kernels of top-k, top-k with log-probabilities and argsort share. */
#ifndef FM_TOPK_TOPK_H
#define FM_TOPK_TOPK_H

#include "core/dispatch.h"
#include "topk/rank.h"

FM_BEGIN_C

/* One struct serves all three. Argsort is a sorted top-k with k = N and no values. */
typedef struct fm_topk_problem {
  fm_view x, lengths, temperatures;
  fm_view values, indices, lse; /* `values` holds the log-probabilities, if those are wanted */
  int32_t rows, width, k;       /* R, N, k */
  float temperature;
  bool sorted, smallest, logprobs;
} fm_topk_problem;

FM_INLINE int32_t fm_topk_length(const fm_topk_problem *p, int64_t row) {
  return (int32_t)fm_length_or(&p->lengths, row, p->width, p->width);
}

FM_INLINE bool fm_usable_temperature(double temperature) {
  return temperature >= 0x1p-64 && temperature <= 0x1p64;
}

FM_INLINE float fm_topk_temperature(const fm_topk_problem *p, int64_t row) {
  const float own = fm_float_or(&p->temperatures, row, 0, 0);
  return fm_usable_temperature(own) ? own : p->temperature;
}

extern const fm_kernel fm_topk_reference, fm_topk_gpu;
extern const fm_kernel fm_topk_logprobs_reference, fm_topk_logprobs_gpu;
extern const fm_kernel fm_argsort_reference, fm_argsort_gpu;
FM_DECLARE_CPU_KERNELS(fm_topk);
FM_DECLARE_CPU_KERNELS(fm_topk_logprobs);
FM_DECLARE_CPU_KERNELS(fm_argsort);

FM_END_C

#endif
