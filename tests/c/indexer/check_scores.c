/* The indexer's scores against the formula in double. */
#include "fixture.h"

static truth true_scores(const fm_indexer_scores_args *args) {
  const int64_t keys = args->k.shape[0], heads = args->q.shape[1], dim = args->q.shape[2];
  const truth expected = truth_for(&args->scores);
  const double *q = as_doubles(&args->q);
  const double *k = as_doubles(&args->k);
  double *weights = as_doubles(&args->weights);
  for (int64_t i = 0; i < element_count(&args->weights); i++)
    weights[i] *= get_or(&args->q_scale, i, 1);

#pragma omp parallel for schedule(dynamic) if (indexer_work(args) > 1e7)
  for (int64_t t = 0; t < (keys ? args->q.shape[0] : 0); t++) {
    const range seen = range_of(args, t);
    double *row = expected.values + t * keys;
    double squares = 0;
    for (int64_t s = 0; s < keys; s++)
      row[s] = args->keep_outside ? poisoned_f32() : -INFINITY;
    for (int64_t s = seen.start; s < seen.end; s++) {
      const double k_scale = get_or(&args->k_scale, s, 1);
      double sum = 0;
      for (int64_t h = t * heads; h < (t + 1) * heads; h++) {
        const double z = dot(q + h * dim, k + s * dim, dim);
        sum += weights[h] * (z < 0 ? 0 : z);
        const double term = k_scale * weights[h] * z;
        squares += isfinite(term) ? term * term : 0;
      }
      row[s] = sum * k_scale + 0.0;
    }
    expected.typical[t] = sqrt(squares / (double)max(seen.end - seen.start, 1));
  }
  return expected;
}

/* FP8 tensor cores sum with fewer bits than fp32 has. */
static double tolerance(fm_dtype dtype) {
  if (backend_is_gpu())
    return dtype == FM_E4M3 ? 3e-4 : 1e-5;
  return backend_context().backend == FM_BACKEND_REFERENCE ? 2e-7 : 3e-6;
}

static void check(const indexer_inputs *in, layout arrangement, bool exact) {
  const scope begun = scope_begin();
  const fm_indexer_scores_args args = scores_args(in);
  const truth expected = true_scores(&args);
  const fm_tensor rounded = tensor_copy(&args.scores);
  for (int64_t i = 0; exact && i < element_count(&rounded); i++)
    set(&rounded, i, expected.values[i]);

  describe_inputs(in, layout_name(arrangement));
  FOR_EACH_BACKEND(indexer_work(in)) {
    if (!run(&indexer_scores_op, &args, arrangement))
      continue;
    if (exact)
      expect_same_values("scores", &args.scores, &rounded);
    else
      expect_close_rows("scores", &args.scores, expected, tolerance(in->q.dtype));
  }
  scope_end(begun);
}

void check_scores(const indexer_inputs *in, layout arrangement) { check(in, arrangement, false); }

void check_exact_scores(const indexer_inputs *in, layout arrangement) {
  check(in, arrangement, true);
}
