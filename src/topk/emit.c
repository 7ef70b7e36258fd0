#include "topk/emit.h"

static void pad_indices(const fm_topk_problem *p, int64_t row, int64_t count) {
  for (int64_t slot = count; slot < p->k; slot++)
    ((int32_t *)fm_at(&p->indices, row, 0))[slot] = -1;
}

/* Copies bytes, so that a NaN keeps its bits. `size` is a constant in each caller. */
static inline void copy_values(const fm_topk_problem *p, int64_t row, int64_t count, size_t size,
                               const void *padding) {
  const int32_t *indices = fm_at(&p->indices, row, 0);
  const char *x = count ? fm_topk_range(p, row) : NULL;
  char *values = fm_at(&p->values, row, 0);
  for (int64_t slot = 0; slot < count; slot++)
    memcpy(values + slot * size, x + indices[slot] * size, size);
  for (int64_t slot = count; slot < p->k; slot++)
    memcpy(values + slot * size, padding, size);
}

static void emit_values(const fm_topk_problem *p, int64_t row, int64_t count) {
  if (p->x.dtype == FM_F32) {
    const float padding = p->smallest ? INFINITY : -INFINITY;
    copy_values(p, row, count, sizeof padding, &padding);
  } else {
    const uint16_t infinity = p->x.dtype == FM_BF16 ? 0x7f80 : 0x7c00;
    const uint16_t padding = p->smallest ? infinity : infinity | 0x8000;
    copy_values(p, row, count, sizeof padding, &padding);
  }
}

void fm_emit_selection(const fm_topk_problem *p, int64_t row, int64_t count) {
  pad_indices(p, row, count);
  if (p->values.data)
    emit_values(p, row, count);
  int32_t *indices = fm_at(&p->indices, row, 0);
  const int32_t sequence = fm_topk_sequence(p, row);
  const int32_t origin = fm_topk_origin(p, row);
  if (p->slots)
    for (int64_t i = 0; i < count; i++)
      indices[i] = fm_slot_of(&p->table, sequence, indices[i]);
  else if (origin)
    for (int64_t i = 0; i < count; i++)
      indices[i] += origin;
}

void fm_emit_logprobs(const fm_topk_problem *p, int64_t row, int64_t count,
                      fm_denominator denominator) {
  pad_indices(p, row, count);
  const double inv_temperature = 1.0 / fm_topk_temperature(p, row);
  const double log_sum = denominator.row_max == -INFINITY ? 0 : log(denominator.row_sum);
  if (p->lse.data)
    *(float *)fm_at(&p->lse, row, 0) = (float)(denominator.row_max * inv_temperature + log_sum);
  for (int64_t slot = 0; slot < p->k; slot++) {
    const int32_t index = ((const int32_t *)fm_at(&p->indices, row, 0))[slot];
    const float logit =
        index < 0 ? -INFINITY : fm_load_float(fm_at(&p->x, row, 0), p->x.dtype, index);
    ((float *)fm_at(&p->values, row, 0))[slot] =
        (float)(fm_shifted_logit(logit, denominator.row_max) * inv_temperature - log_sum);
  }
}
