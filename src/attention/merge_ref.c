/* The definition of merging partial results. */
#include "attention/merge.h"

static void merge_head(const fm_merge_problem *p, int64_t t, int64_t h) {
  double row_max = -DBL_MAX;
  for (int64_t part = 0; part < p->part_count; part++, fm_checkpoint_at(part))
    row_max = fmax(row_max, fm_merge_part_lse(p, part, t, h));
  double row_sum = 0;
  for (int64_t part = 0; part < p->part_count; part++, fm_checkpoint_at(part))
    row_sum += exp(fm_merge_part_lse(p, part, t, h) - row_max);
  if (p->lse.data)
    *(float *)fm_at(&p->lse, t, h) = (float)(row_max + log(row_sum));

  const double divisor = row_sum + exp(fm_float_or(&p->sink, h, 0, -INFINITY) - row_max);
  void *out = fm_at(&p->out, t, h);
  for (int64_t d = 0; d < p->value_dim; d++) {
    double sum = 0;
    for (int64_t part = 0; part < p->part_count; part++, fm_checkpoint_at(part)) {
      const float lse = fm_merge_part_lse(p, part, t, h);
      if (lse != -INFINITY)
        sum += exp(lse - row_max) / divisor *
               fm_load_float(fm_merge_part(p, part, t, h), p->parts.dtype, d);
    }
    fm_store_float(out, p->out.dtype, d, (float)sum);
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_merge_problem *p = problem;
  for (int64_t t = 0; t < p->queries; t++)
    for (int64_t h = 0; h < p->heads; h++, fm_checkpoint())
      merge_head(p, t, h);
  return FM_OK;
}

const fm_kernel fm_merge_attention_reference = {
    .name = "merge_attention.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
