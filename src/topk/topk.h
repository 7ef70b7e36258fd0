/* What the kernels of top-k, top-k with log-probabilities and argsort share. */
#ifndef FM_TOPK_TOPK_H
#define FM_TOPK_TOPK_H

#include "core/dispatch.h"
#include "core/pages.h"
#include "topk/rank.h"

FM_BEGIN_C

/* One struct serves all three. Argsort is a sorted top-k with k = N and no values. */
typedef struct fm_topk_problem {
  fm_view x, starts, ends, lengths, temperatures;
  fm_view values, indices, lse; /* `values` holds the log-probabilities, if those are wanted */
  fm_page_table table;          /* its page_size is 0 if there is none */
  int32_t first_query;          /* row 0's number in the table */
  int32_t rows, width, k;       /* R, N, k */
  int32_t longest;              /* range: N, or what the table holds if that is less */
  float temperature;
  bool sorted, smallest, logprobs, relative, slots;
} fm_topk_problem;

FM_INLINE int32_t fm_topk_sequence(const fm_topk_problem *p, int64_t row) {
  return p->table.page_size ? fm_sequence_of(&p->table, p->first_query + (int32_t)row) : 0;
}

/* Kernels select within a row's range, and count positions from its start. */
FM_INLINE int32_t fm_topk_start(const fm_topk_problem *p, int64_t row) {
  return (int32_t)fm_length_or(&p->starts, row, p->width, 0);
}

FM_INLINE int32_t fm_topk_length(const fm_topk_problem *p, int64_t row) {
  const int32_t length = (int32_t)fm_length_or(&p->lengths, row, p->longest, p->longest);
  const int32_t end = (int32_t)fm_length_or(&p->ends, row, p->width, p->width);
  return fm_topk_sequence(p, row) < 0 ? 0
                                      : (int32_t)fm_clamp(end - fm_topk_start(p, row), 0, length);
}

FM_INLINE void *fm_topk_range(const fm_topk_problem *p, int64_t row) {
  return (char *)fm_at(&p->x, row, 0) + (int64_t)fm_topk_start(p, row) * p->x.element_size;
}

/* What is added to a position that is not written as a slot. */
FM_INLINE int32_t fm_topk_origin(const fm_topk_problem *p, int64_t row) {
  return p->relative ? 0 : fm_topk_start(p, row);
}

FM_INLINE bool fm_usable_temperature(double temperature) {
  return temperature >= 0x1p-64 && temperature <= 0x1p64;
}

FM_INLINE float fm_topk_temperature(const fm_topk_problem *p, int64_t row) {
  const float own = fm_float_or(&p->temperatures, row, 0, 0);
  return fm_usable_temperature(own) ? own : p->temperature;
}

extern const fm_kernel fm_topk_reference, fm_topk_gpu, fm_topk_sm90, fm_topk_sm90_if_faster;
extern const fm_kernel fm_topk_logprobs_reference, fm_topk_logprobs_gpu;
extern const fm_kernel fm_argsort_reference, fm_argsort_gpu;
FM_DECLARE_CPU_KERNELS(fm_topk);
FM_DECLARE_CPU_KERNELS(fm_topk_logprobs);
FM_DECLARE_CPU_KERNELS(fm_argsort);

FM_END_C

#endif
