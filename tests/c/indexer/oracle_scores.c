/* Either indexer's scores against the formula in double. */
#include "oracle.h"

/* Fills in the scores of query t, and returns how large a typical one is. */
static double score_row(const score_formula *f, const double *weights, int64_t t, double *row,
                        int64_t columns) {
  const int64_t heads = f->weights.shape[1];
  const range seen = f->map.range(f->map.inputs, t);
  const int64_t end = min(seen.end, columns);
  double squares = 0;
  for (int64_t s = 0; s < columns; s++)
    row[s] = f->keep_outside && (s < seen.start || s >= end) ? poisoned_f32() : -INFINITY;
  for (int64_t s = seen.start; s < end; s++) {
    const int64_t slot = slot_in(f->map, t, s);
    if (slot < 0)
      continue;
    const double k_scale = get_or(&f->k_scale, slot, 1);
    double sum = 0;
    for (int64_t h = t * heads; h < (t + 1) * heads; h++) {
      const double z = dot(f->q + h * f->dim, f->k + slot * f->dim, f->dim);
      sum += weights[h] * (z < 0 ? 0 : z);
      const double term = k_scale * weights[h] * z;
      squares += isfinite(term) ? term * term : 0;
    }
    row[s] = sum * k_scale + 0.0;
  }
  return sqrt(squares / (double)max(end - seen.start, 1));
}

static truth true_scores(const score_formula *f, const fm_tensor *scores, double work) {
  const int64_t columns = scores->shape[1];
  const truth expected = truth_for(scores);
  double *weights = as_doubles(&f->weights);
  for (int64_t i = 0; i < element_count(&f->weights); i++)
    weights[i] *= get_or(&f->q_scale, i, 1);
#pragma omp parallel for schedule(dynamic) if (work > 1e7)
  for (int64_t t = 0; t < (columns ? scores->shape[0] : 0); t++)
    expected.typical[t] = score_row(f, weights, t, expected.values + t * columns, columns);
  return expected;
}

/* FP8 tensor cores sum with fewer bits than fp32 has. */
static double tolerance(fm_dtype dtype) {
  if (backend_is_gpu())
    return dtype == FM_BF16 ? 1e-5 : 3e-4;
  return backend_context().backend == FM_BACKEND_REFERENCE ? 2e-7 : 3e-6;
}

void check_formula(const score_formula *formula, score_call checked) {
  const truth expected = true_scores(formula, &checked.scores, checked.work);
  const fm_tensor rounded = tensor_copy(&checked.scores);
  for (int64_t i = 0; checked.exact && i < element_count(&rounded); i++)
    set(&rounded, i, expected.values[i]);

  FOR_EACH_BACKEND(checked.work) {
    if (!run(checked.op, checked.args, checked.layout))
      continue;
    if (checked.exact)
      expect_same_values("scores", &checked.scores, &rounded);
    else
      expect_close_rows("scores", &checked.scores, expected, tolerance(formula->q_dtype));
  }
}
